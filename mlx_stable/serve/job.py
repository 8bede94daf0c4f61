"""One request on its way through the model, and the text that it gives off."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlx_stable.data.reasoning import MARKUP
from mlx_stable.serve.refusal import Refusal
from mlx_stable.serve.served import Checked, Served
from mlx_stable.session.answering import Request
from mlx_stable.session.generation import Completion
from mlx_stable.tasks.base import Answer


class Token(NamedTuple):
    id: int
    log_probability: float
    alternatives: dict[int, float]


@dataclass(frozen=True)
class Growth:
    """What an answer has gained since the last event."""

    text: str
    tokens: Sequence[Token]


@dataclass(frozen=True)
class Ending(Growth):
    answer: Answer
    is_cut: bool


Event = Growth | Refusal
"""A job's last event is an `Ending` or a `Refusal`."""


@dataclass(eq=False)
class Job:
    served: Served
    checked: Checked
    request: Request
    emit: Callable[[Event], None]
    """Called on the model's thread."""
    stops: Sequence[str] = ()
    alternative_count: int = 0
    streams: bool = False
    is_abandoned: bool = False
    turn: int = 0
    """How many turns had begun when the job came."""
    runs_alone: bool = False
    """Set after a failure, which is then either mended or shown to be this job's own."""
    overflowed: Answer | None = None
    """The answer that went non-finite, for the check of precision."""
    _sent_text: str = ""
    _sent_tokens: int = 0

    def watch(self, row: Completion) -> None:
        """See the row after each token. It is dismissed at a stop string."""
        if not (self.streams or self.stops):
            return
        text = self.served.tokenizer.answer_text(row.token_ids)
        if self._stop_in(text) is not None:
            row.is_dismissed = True
        elif self.streams and self._is_settled(text) and len(text) > len(self._sent_text):
            self.emit(self._growth(text, row, len(row.token_ids)))

    def finish(self, row: Completion, answer: Answer) -> None:
        text, count = answer.answer, len(row.token_ids)
        if (end := self._stop_in(text)) is not None:
            text = text[:end]
            while count and len(self.served.tokenizer.answer_text(row.token_ids[: count - 1])) >= end:
                count -= 1
        if self.runs_alone and not text.startswith(self._sent_text):
            self.emit(Refusal(500, "The answer had to start again, and came out differently. Ask again."))
            return
        rest = self._growth(text, row, count)
        self.emit(Ending(rest.text, rest.tokens, answer, answer.is_cut and end is None))

    def _stop_in(self, text: str) -> int | None:
        return min((text.find(stop) for stop in self.stops if stop in text), default=None)

    def _is_settled(self, text: str) -> bool:
        """False while the end may be half a character, the start of a stop string, or a tag to remove."""
        if text.endswith("\ufffd") or not text.startswith(self._sent_text):
            return False
        if self.served.tokenizer.opens_thought and any(closing.startswith(text) for _, closing in MARKUP):
            return False
        return not any(text.endswith(stop[:size]) for stop in self.stops for size in range(1, len(stop)))

    def _growth(self, text: str, row: Completion, count: int) -> Growth:
        tokens = [
            Token(row.token_ids[at], row.log_probs[at], row.alternatives[at] if row.alternatives else {})
            for at in range(self._sent_tokens, count)
        ]
        growth = Growth(text[len(self._sent_text) :], tokens)
        self._sent_text, self._sent_tokens = text, count
        return growth
