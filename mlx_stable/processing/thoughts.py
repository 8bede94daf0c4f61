"""How a model's template writes reasoning, and how it prompts when reasoning is off."""

import re
from contextlib import suppress
from dataclasses import replace

from mlx_stable.core.errors import BadRow
from mlx_stable.data.example import Turn
from mlx_stable.data.reasoning import FRAMES, MARKUP
from mlx_stable.processing.chat_format import MARK, ChatFormat

_EMPTY = re.compile("(" + "|".join(rf"{re.escape(a)}\s*{re.escape(b)}" for a, b in MARKUP) + r")\s*\Z")
_QUESTION, _THOUGHT = Turn("user", ("\ue000question\ue001",)), "\ue000thought\ue001"
_ANSWER = Turn("assistant", (MARK,))


def empty_thought_before(text: str, position: int) -> str:
    found = _EMPTY.search(text, max(position - 50, 0), position)
    return found[0] if found else ""


class Thoughts:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        opening = chat.render([_QUESTION, _ANSWER]).partition(MARK)[0]
        opening = opening.removesuffix(empty_thought_before(opening, len(opening)))
        self.header = opening.rpartition(_QUESTION.text)[2]
        """The template's text between a question and its answer, apart from any thought."""
        self.opening, self.closing = self._find_frame()
        self.prompted = self._find_prompted()
        """What a generation prompt adds to the header, with thinking turned off where it can be."""
        self.rest_of_prompted = self.closing if self.prompted.strip() == self.opening.strip() else ""
        """The closing think tag, which starts the answer if the prompt opens a thought anyway."""
        self._rewritten = [
            re.compile(rf"\s*{re.escape(opening)}(.*?){re.escape(closing)}\s*(.*)", re.S)
            for opening, closing in MARKUP
            if closing in chat.template and not self._keeps(f"{opening}{_THOUGHT}{closing}{MARK}")
        ]
        self.are_forgotten = bool(self._rewritten)
        """Whether the template drops an answer's reasoning once another question follows."""

    def parted(self, turn: Turn) -> Turn:
        """The turn with its reasoning moved out of the text, if the template would rewrite or drop it."""
        for pattern in self._rewritten if turn.role == "assistant" else ():
            if found := pattern.fullmatch(turn.text):
                reasoning = "\n".join(filter(None, dict.fromkeys([turn.reasoning, found[1].strip()])))
                return replace(turn, parts=(found[2],) if found[2] else (), reasoning=reasoning)
        return turn

    def _keeps(self, answer: str) -> bool:
        turn = Turn("assistant", (answer,))
        with suppress(BadRow):
            return self._chat.render([_QUESTION, turn] * 2).count(answer) == 2
        return True

    def _find_frame(self) -> tuple[str, str]:
        chat = self._chat.render([_QUESTION, replace(_ANSWER, reasoning=_THOUGHT)], enable_thinking=True)
        own = re.search(f"{_QUESTION.text}{re.escape(self.header)}(.*){_THOUGHT}(.*){MARK}", chat, re.S)
        known = (frame for frame in FRAMES if frame[1].strip() in self._chat.template)
        return (own[1], own[2]) if own else next(known, FRAMES[-1])

    def _find_prompted(self) -> str:
        prompt = self._chat.render([_QUESTION], add_generation_prompt=True, enable_thinking=False)
        tail = prompt.rpartition(_QUESTION.text)[2]
        return tail[len(self.header) :] if tail.startswith(self.header) else ""
