"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from mlx_stable.data.boxes import Box, Size
from mlx_stable.data.example import Example
from mlx_stable.data.label_case import variants
from mlx_stable.data.reasoning import final_answer
from mlx_stable.tasks import text_scores

Scores = dict[str, Any]
Tally = tuple[float, float]
"""A row's part of a score: the points that it earned, and those that it could have."""


@dataclass(frozen=True)
class Scene:
    size: Size
    resized: Size
    """As the model gets the photo."""
    boxes: Sequence[Box] | None = None
    """The right ones, as fractions of the upright photo."""


@dataclass(frozen=True)
class Answer:
    """A model's answer to a row, beside the one that the row holds."""

    index: int = 0
    file: str = ""
    row: int | None = None
    question: str = ""
    expected: str | None = None
    answer: str = ""
    accepted: Sequence[str] = ()
    """Other answers that are as right as the expected one."""
    probabilities: Mapping[str, float] = field(default_factory=dict)
    """Of the task's `choices`."""
    scene: Scene | None = None
    token_ids: Sequence[int] = ()
    """Of the answer, with the token that ended it, if one did."""
    error: str = ""
    """Why the row could not be answered."""
    log_probability: float = 0.0
    """Of the whole answer."""
    is_cut: bool = False
    """Whether it reached the limit on tokens before it ended."""

    @property
    def right_answers(self) -> list[str]:
        return [] if self.expected is None else [self.expected, *self.accepted]

    @property
    def has_boxes(self) -> bool:
        return self.scene is not None and self.scene.boxes is not None


@dataclass(frozen=True)
class TrainingAnswers:
    sample: Sequence[Answer]
    """Evenly spaced rows."""
    counts: Mapping[str, int]
    """Of each distinct answer in all the rows. Empty if there are too many for them to be labels."""
    box_style: str
    box_classes: Sequence[str]
    declared: Sequence[Collection[str]] = ()
    """Lists of classes that the user made: the data's own categories, and --classes."""


@dataclass(frozen=True)
class Task(ABC):
    name: ClassVar[str]
    headline: ClassVar[str]
    """The score that says whether it learned: the sum of the rows' tallies."""
    advice: ClassVar[str]
    """What else to try, for an adapter that did not."""

    classes: tuple[str, ...]
    constant: str
    """The one answer that does best on the training rows."""

    @classmethod
    @abstractmethod
    def recognises(cls, answers: TrainingAnswers) -> bool: ...

    @classmethod
    @abstractmethod
    def fit(cls, answers: TrainingAnswers) -> Self: ...

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(tuple(map(str, record["classes"])), str(record["constant"]))

    def to_record(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def can_score(self, row: Answer) -> bool:
        """Whether the row's right answer is of this kind."""

    @abstractmethod
    def tally(self, row: Answer) -> Tally: ...

    @abstractmethod
    def own_scores(self, rows: Sequence[Answer]) -> Scores: ...

    @property
    def choices(self) -> tuple[str, ...]:
        """Answers whose probability the model is asked for."""
        return ()

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that `predict` adds."""
        return ()

    @property
    def defaults(self) -> Mapping[str, Any]:
        """Options whose usual defaults do not suit this task."""
        return {}

    def cells(self, row: Answer) -> dict[str, Any]:
        """The answer, taken apart into `columns`."""
        return {}

    def show(self, row: Answer) -> str:
        """The answer that is scored, for people."""
        return row.answer

    def key(self, text: str) -> str:
        """Equal for texts that are the same answer. Case counts only where it tells two classes apart."""
        text = text_scores.trimmed(text)
        return text if text.casefold() in self._cased else text.casefold()

    @cached_property
    def _cased(self) -> set[str]:
        return {spellings[0].casefold() for spellings in variants(map(text_scores.trimmed, self.classes))}

    def classes_in(self, example: Example) -> set[str]:
        """The classes that a row has, which validation should cover."""
        return set()

    def gist(self, row: Answer) -> Hashable:
        """Equal for answers that say the same."""
        return self.key(self.show(row))

    def boxes(self, row: Answer) -> Sequence[Box]:
        """Those of the answer, to draw."""
        return ()

    def warnings(self, answers: TrainingAnswers) -> list[str]:
        return []

    def is_right(self, row: Answer) -> bool:
        return text_scores.matches(self.show(row), *row.right_answers, key=self.key)

    def is_well_formed(self, row: Answer) -> bool:
        """Whether the answer is of this kind, right or not."""
        return bool(final_answer(row.answer).strip())

    def reward(self, row: Answer) -> float:
        """The row's own score, from 0 to 1."""
        earned, possible = self.tally(row)
        return earned / possible if possible else float(self.is_well_formed(row))

    def by_constant(self, row: Answer) -> Answer:
        return replace(row, answer=self.constant, probabilities={}, is_cut=False)

    def scores(self, rows: Sequence[Answer]) -> Scores:
        """Every task has the scores of plain text too. Each is None if no row has a right answer."""
        rows = [row for row in rows if row.expected is not None]
        own = self.own_scores(rows)
        pairs = [(row.answer, text_scores.closest(row.answer, row.right_answers, self.key)) for row in rows]
        scores = own | {
            name: value for name, value in text_scores.score(pairs, self.key).items() if name not in own
        }
        return scores if rows else dict.fromkeys(scores)

    def overall(self, rows: Sequence[Answer]) -> float:
        tallies = list(map(self.tally, rows))
        return share(sum(earned for earned, _ in tallies), sum(possible for _, possible in tallies))


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def retrieval_scores(right: int, given: int, expected: int) -> dict[str, float]:
    return {
        "precision": share(right, given),
        "recall": share(right, expected),
        "f1": share(2 * right, given + expected),
    }
