"""Renders turns with the model's chat template, and finds where the answers landed."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cache
from typing import Any

import jinja2

from mlx_stable.data.example import Turn
from mlx_stable.errors import BadRow

# Private-use characters, which pass through any template filter.
_MARK = "\ue000answer\ue001"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")

Span = tuple[int, int]


class ChatFormat:
    def __init__(self, tokenizer: Any, today: date) -> None:
        """`today` is what templates that print the date get, so that rows do not change at midnight."""
        self.template = _CLOCK.sub(
            lambda call: json.dumps(today.strftime(call[2])), tokenizer.get_chat_template()
        )
        self._variables = tokenizer.special_tokens_map | {"tools": None, "documents": None}
        self._wants_parts = {role: self._takes_parts(role) for role in ("system", "user", "assistant")}
        self._lead_in = self._find_lead_in()

    def render(self, turns: Sequence[Turn], add_generation_prompt: bool = False) -> str:
        messages = [
            _message(
                turn, self._wants_parts[turn.role] or not all(isinstance(part, str) for part in turn.parts)
            )
            for turn in turns
        ]
        return self._apply(messages, add_generation_prompt)

    def _takes_parts(self, role: str) -> bool:
        """Whether the template reads this role's content as a list of parts. Text models want a string."""
        roles = ["system", "user", "assistant"] if role == "system" else ["user", "assistant"]
        for others in (True, False):
            turns = [Turn(each, (_MARK if each == role else "?",)) for each in roles]
            with suppress(BadRow):
                text = self._apply([_message(turn, turn.role == role or others) for turn in turns], False)
                return _MARK in text  # A list that is printed whole has the mark escaped.
        return False

    def _apply(self, messages: list[dict[str, Any]], add_generation_prompt: bool) -> str:
        try:
            return _compiled(self.template).render(
                self._variables, messages=messages, add_generation_prompt=add_generation_prompt
            )
        except (jinja2.TemplateError, TypeError, AttributeError) as error:
            raise BadRow(
                f"the model's chat template refuses the row ({error}). Change the turns to suit it."
            ) from error

    def render_with_answers(self, turns: Sequence[Turn]) -> tuple[str, list[Span]]:
        """The text, and each answer's span in it.

        A second rendering, with a mark for each answer, shows what the template puts between them. So an
        answer is found by position, even if the prompt quotes it or the template trims it.
        """
        text = self.render(turns)
        answers = [turn.text for turn in turns if turn.role == "assistant"]
        for turn in turns:
            if any(isinstance(part, str) and part.strip() not in text for part in turn.parts):
                raise BadRow(
                    f"the model's chat template rewrites or drops the {turn.role}'s text. "
                    "Remove its markup, or move it to another turn."
                )
        if (spans := self._locate(text, turns, len(answers))) is not None:
            return text, spans
        # A template may frame the last answer by what it says, as Qwen's does with reasoning.
        if (spans := self._locate(text, turns, len(answers) - 1)) is None or turns[-1].role != "assistant":
            raise BadRow("the model's chat template rewrites an answer. Remove any markup from the answers.")
        start = text.rindex(answers[-1].strip())
        return text, [*spans, (start, start + len(answers[-1].strip()))]

    def _locate(self, text: str, turns: Sequence[Turn], count: int) -> list[Span] | None:
        """The spans of the first `count` answers."""
        places = [place for place, turn in enumerate(turns) if turn.role == "assistant"][:count]
        marked = [
            Turn("assistant", (_MARK,)) if place in places else turn for place, turn in enumerate(turns)
        ]
        opening, *gaps = self.render(marked).split(_MARK)
        if len(gaps) != count or not text.startswith(opening):
            return None
        spans, position = [], len(opening)
        for answer, gap in zip((turns[place].text for place in places), gaps, strict=True):
            forms = (answer, answer.strip(), answer.lstrip(), answer.rstrip())
            if (
                written := next((form for form in forms if text.startswith(form + gap, position)), None)
            ) is None:
                return None
            lead_in = len(self._lead_in) if text.endswith(self._lead_in, 0, position) else 0
            spans.append((position - lead_in, position + len(written)))
            position += len(written) + len(gap)
        return spans

    def _find_lead_in(self) -> str:
        """White space between the generation prompt and an answer. The model must learn to write it."""
        question = Turn("user", ("?",))
        prompt = self.render([question], add_generation_prompt=True)
        chat = self.render([question, Turn("assistant", (_MARK,))])
        match = re.match(re.escape(prompt) + r"( *)" + _MARK, chat)
        return match[1] if match else ""


@cache
def _compiled(template: str) -> jinja2.Template:
    """In transformers' sandbox. Its `apply_chat_template` takes longer to copy a chat than to render it."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(template)


def _message(turn: Turn, as_parts: bool) -> dict[str, Any]:
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in turn.parts
    ]
    return {"role": turn.role, "content": parts if as_parts else turn.text}
