"""The columns that `predict` adds to a row, and an answer as their cells."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mlx_stable.data.predictions.written import RESULT_COLUMNS, task_column
from mlx_stable.evaluation.review import Review, rounded
from mlx_stable.predict import inputs
from mlx_stable.predict.inputs import REVIEW
from mlx_stable.tasks.base import Answer, Doubt, Task


@dataclass(frozen=True)
class Outcome:
    """An answer or an error, as it is written."""

    cells: dict[str, Any]
    is_cut: bool = False
    doubtful: Collection[str] = ()
    """The columns whose cells deserve a look."""


@dataclass(frozen=True)
class Layout:
    task: Task
    figures: Sequence[str]
    """The reviewer's names for its figures."""
    taken: Collection[str]
    """The user's columns, whose names ours must leave to them."""
    fixed: Mapping[str, str] = field(default_factory=dict)
    """The columns that a file already has for `review` and for figures, by their usual names."""

    @cached_property
    def results(self) -> list[str]:
        """The columns that hold the answer. To change one of these cells is to correct the row."""
        return [*RESULT_COLUMNS, *map(task_column, self.task.columns)]

    @cached_property
    def bookkeeping(self) -> dict[str, str]:
        """The columns of `review` and of the figures, by their usual names."""
        fixed = {name: column for name, column in self.fixed.items() if column not in self.results}
        return inputs.review_columns([REVIEW, *self.figures], {*self.taken, *self.results}, fixed)

    @property
    def review(self) -> str:
        return self.bookkeeping[REVIEW]

    @property
    def columns(self) -> list[str]:
        return [*self.results, *self.bookkeeping.values()]

    def of_error(self, error: str) -> Outcome:
        return Outcome(dict.fromkeys(self.columns) | {"error": error})

    def of_answer(self, answer: Answer, review: Review) -> Outcome:
        parsed = self.task.cells(answer)
        cells = {
            "answer": answer.answer,
            "confidence": rounded(math.exp(answer.log_probability)),
            "error": None,
            **{task_column(name): parsed.get(name) for name in self.task.columns},
            self.review: review.words,
            **{self.bookkeeping[name]: review.figures.get(name) for name in self.figures},
        }
        doubtful = {column for doubt in review.doubts for column in self._columns_of(doubt, parsed)}
        return Outcome(cells, answer.is_cut, doubtful)

    def _columns_of(self, doubt: Doubt, parsed: Mapping[str, Any]) -> list[str]:
        """A doubt about a part of a field, such as `items.price`, goes to that field."""
        holders = (
            name for name in self.task.columns if f"{doubt.field}.".startswith((f"{name}.", f"{name}["))
        )
        name = max(holders, key=len, default=None) if doubt.field else None
        if name is None or (name in self.task.item_fields and not parsed.get(name)):  # No item can show it.
            return [self.review, "answer"]
        return [task_column(name)]
