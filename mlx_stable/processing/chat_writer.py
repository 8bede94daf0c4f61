"""Writes a chat as the model meets it at inference, and finds what is to be learned in that text."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.data.example import Turn
from mlx_stable.processing.chat_format import MARK, ChatFormat, Tools
from mlx_stable.processing.control_tokens import ControlTokens
from mlx_stable.processing.thoughts import Thoughts, empty_thought_before

Span = tuple[int, int]
Render = Callable[[Sequence[Turn]], str]

_NO_TOOLS = "the model's chat template does not write {}. Choose a model that can use tools."
_KEPT_THOUGHT = (
    "the reasoning of an earlier answer is learned, so later answers see it. At inference this model's "
    "template drops it. To match that, give each answer a row, with weight 0 on the answers before it."
)
_DROPPED_THOUGHT = (
    "the reasoning of an answer that is not learned is left out, as this model's template does."
)


@dataclass(frozen=True)
class WrittenChat:
    text: str
    answers: list[Span]
    """The learned spans. A stop token follows each span."""
    prompts_stand_alone: bool = False
    """Whether to tokenize a prompt apart from its answer, since the two could share a token."""
    remarks: tuple[str, ...] = ()


class ChatWriter:
    def __init__(self, chat: ChatFormat, controls: ControlTokens) -> None:
        self._chat, self._controls = chat, controls
        self._thoughts = Thoughts(chat)
        question = Turn("user", ("?",))
        prompt = chat.render([question], add_generation_prompt=True)
        exchange = chat.render([question, Turn("assistant", (MARK,))])
        spaces = re.match(re.escape(prompt) + "( *)" + MARK, exchange)
        self._lead_in = spaces[1] if spaces else ""
        """White space between the generation prompt and an answer. The model must learn to write it."""
        self.forced_closing = self._thoughts.rest_of_prompted.strip()

    def write(self, turns: Sequence[Turn], tools: Tools = ()) -> WrittenChat:
        if self._is_formatted(turns):
            return self._as_it_stands(turns[0].text, turns[1].text)
        structures = [*tools, *([call.name, call.arguments] for turn in turns for call in turn.calls)]
        for text in (*(turn.reasoning + turn.text for turn in turns), *map(str, structures)):
            self._controls.require_none(text, is_formatted=False)
        turns, remarks = self._with_reasoning_apart(turns)
        thinking: dict[str, Any] = {"enable_thinking": True} if any(turn.reasoning for turn in turns) else {}
        render: Render = partial(self._chat.render, tools=tools, **thinking)
        bare = [replace(turn, reasoning="") for turn in turns] if thinking else turns
        text = render(bare)
        if tools and text == self._chat.render(bare, **thinking):
            raise BadRow(_NO_TOOLS.format("the row's tools"))
        calling = (place for place, turn in enumerate(bare) if turn.role == "assistant" and turn.calls)
        spans = {place: self._locate_calls(text, bare, place, render) for place in calling}
        _require_all_text(text, bare)
        spans |= self._locate_answers(text, bare, render)
        text, answers = self._complete(text, [(turns[place], spans[place]) for place in sorted(spans)])
        stand_alone = self._chat.is_plain or bool(self._thoughts.rest_of_prompted)
        return WrittenChat(text, answers, stand_alone, remarks)

    def _is_formatted(self, turns: Sequence[Turn]) -> bool:
        """Whether the row is one exchange, whose prompt has been through the template already."""
        header = self._thoughts.header.strip()
        if not header or [turn.role for turn in turns] != ["user", "assistant"] or len(turns[0].parts) > 1:
            return False
        prompt = turns[0].text.removesuffix(self._thoughts.prompted).rstrip()
        return prompt.endswith(header) and not (turns[1].reasoning or turns[1].calls)

    def _as_it_stands(self, prompt: str, answer: str) -> WrittenChat:
        self._controls.require_none(prompt, is_formatted=True)
        if (stop := self._controls.stop.search(answer)) and not answer[stop.end() :].strip():
            answer = answer[: stop.start()]
        self._controls.require_none(answer, is_formatted=False)
        text = prompt + answer
        return WrittenChat(text + self._controls.closing, [(len(prompt), len(text))], True)

    def _with_reasoning_apart(self, turns: Sequence[Turn]) -> tuple[Sequence[Turn], tuple[str, ...]]:
        if not self._thoughts.are_forgotten:
            return turns, ()
        parted, remarks = [self._thoughts.parted(turn) for turn in turns], {}
        if any(turn.role == "assistant" and not (turn.text.strip() or turn.calls) for turn in parted):
            raise BadRow("the answer holds reasoning, and nothing after it. Add the answer.")
        last_question = max(place for place, turn in enumerate(turns) if turn.role == "user")
        for place, turn in enumerate(parted[:last_question]):
            if turn.reasoning:
                remarks[_KEPT_THOUGHT if turn.is_learned else _DROPPED_THOUGHT] = True
                parted[place] = turn if turn.is_learned else replace(turn, reasoning="")
        return parted, tuple(remarks)

    def _locate_answers(self, text: str, turns: Sequence[Turn], render: Render) -> dict[int, Span]:
        """Finds each answer's span, from a second rendering with a mark in place of each answer.

        Going by position works even if the prompt quotes an answer or the template trims it.
        """
        places = [place for place, turn in enumerate(turns) if turn.role == "assistant" and not turn.calls]
        if (spans := _locate(text, turns, places, render)) is not None:
            return spans
        # A template may frame the last answer differently, depending on its text.
        if (spans := _locate(text, turns, places[:-1], render)) is None or places[-1] != len(turns) - 1:
            raise BadRow("the model's chat template rewrites an answer. Remove any markup from the answers.")
        start = text.rindex(answer := turns[-1].text.strip())
        return spans | {places[-1]: (start, start + len(answer))}

    def _locate_calls(self, text: str, turns: Sequence[Turn], place: int, render: Render) -> Span:
        """The span of a turn's tool calls: from where a plain answer would differ, to the next stop."""
        turn, plain = turns[place], [*turns[:place], Turn("assistant", (MARK,))]
        try:
            other = render([*plain, *turns[place + 1 :]])
        except BadRow:  # Mistral's template takes only one plain answer to a question.
            other = render([*plain, *dropwhile(lambda later: later.role != "user", turns[place + 1 :])])
        start = len(os.path.commonprefix([text, other]))  # noqa: RUF071
        stop = self._controls.stop.search(text, start)
        written = text[start : (end := stop.start() if stop else len(text.rstrip()))]
        renamed = replace(turn, calls=tuple(replace(call, name=MARK) for call in turn.calls))
        if render([*turns[:place], renamed, *turns[place + 1 :]]).count(MARK) < len(turn.calls):
            raise BadRow(_NO_TOOLS.format("tool calls"))
        if turn.text.strip() not in written:
            raise BadRow("the model's chat template has no place for text beside a tool call. Remove it.")
        if place + 1 < len(turns):
            reply = replace(turns[place + 1], parts=(MARK,))
            other = render([*turns[: place + 1], reply, *turns[place + 2 :]])
            if 0 <= other.find(MARK) < end:
                raise BadRow(_NO_TOOLS.format("a token that ends a tool call"))
        return start, end

    def _complete(self, text: str, answers: list[tuple[Turn, Span]]) -> tuple[str, list[Span]]:
        """Add what the template leaves out: reasoning, the end of the generation prompt, and a stop."""
        thoughts, spans = self._thoughts, []
        written, position = "", 0
        last = max(start for turn, (start, _) in answers if turn.is_learned)
        for turn, (start, end) in answers:
            before, thought = text[position:start], ""
            header = before.removesuffix(empty_thought_before(before, len(before)))
            if turn.reasoning:
                before, thought = header, thoughts.opening + turn.reasoning + thoughts.closing
            elif start == last and thoughts.prompted and header.endswith(thoughts.header):
                before, thought = header + thoughts.prompted, thoughts.rest_of_prompted
                if text.startswith(thoughts.opening.strip(), start):  # The answer opens its own thought.
                    before, thought = header, ""
            written += before
            first = len(written) - (len(self._lead_in) if before.endswith(self._lead_in) else 0)
            written, position = written + thought + text[start:end], end
            if turn.is_learned:
                spans.append((first, len(written)))
                written += "" if self._controls.is_closed(text, end) else self._controls.closing
        return written + text[position:], spans


def _require_all_text(text: str, turns: Sequence[Turn]) -> None:
    for turn in turns:
        for part in (part.strip() for part in turn.parts if isinstance(part, str)):
            is_reply = turn.role == "tool"  # Llama's template writes a tool's reply as a JSON string.
            if part not in text and not (is_reply and json.dumps(part, ensure_ascii=False)[1:-1] in text):
                raise BadRow(
                    f"the model's chat template rewrites or drops the {turn.role}'s text. "
                    "Remove its markup, or move it to another turn."
                )


def _locate(text: str, turns: Sequence[Turn], places: list[int], render: Render) -> dict[int, Span] | None:
    marked = [Turn("assistant", (MARK,)) if place in places else turn for place, turn in enumerate(turns)]
    opening, *gaps = render(marked).split(MARK)
    if len(gaps) != len(places) or not text.startswith(opening):
        return None
    spans, position = {}, len(opening)
    for place, gap in zip(places, gaps, strict=True):
        answer = turns[place].text
        forms = (answer, answer.strip(), answer.lstrip(), answer.rstrip())
        if (written := next((form for form in forms if text.startswith(form + gap, position)), None)) is None:
            return None
        spans[place] = position, position + len(written)
        position += len(written) + len(gap)
    return spans
