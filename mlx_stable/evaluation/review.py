"""Says how far an answer can be trusted, in the same columns for `predict` and for `eval`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlx_stable.core.wording import plural
from mlx_stable.evaluation.calibration import Calibration, log_odds, rows_needed
from mlx_stable.evaluation.familiarity import Familiarity
from mlx_stable.tasks.base import Answer, Doubt, Task
from mlx_stable.tasks.form import AnswerForm
from mlx_stable.tasks.label import Label

CALIBRATED_COLUMN = "calibrated_confidence"
UNSURE = Doubt("unsure")
UNFAMILIAR = Doubt("unfamiliar")


@dataclass(frozen=True)
class Review:
    doubts: Sequence[Doubt]
    figures: dict[str, float | None]
    """A value for each of the reviewer's `columns`."""

    @property
    def words(self) -> str | None:
        """The text of the `review` column."""
        return ", ".join(map(str, self.doubts)) or None


@dataclass(frozen=True)
class ValidationRows:
    """A calibration, with what is known of the rows that it was fitted on."""

    calibration: Calibration
    groups: np.ndarray
    """A hash of each row's photos."""
    question: str | None
    """The question that all the rows asked, or None if they differ."""
    unscored: int
    """How many more validation rows the run had, which it did not answer."""

    def shortfall(self, precision: float) -> str:
        """Why no answer can be promised this precision, and what would help."""
        count, needed = len(self.groups), rows_needed(precision)
        if count >= needed:
            cause = f"even the surest of the {count:,} validation rows had too many mistakes to show it"
            fix = "Train a better adapter, or validate on more rows."
        else:
            cause = f"that needs at least {needed:,} validation rows, all right, and the run scored {count:,}"
            fix = "Train with more validation rows."
        if self.unscored and count + self.unscored >= needed:
            fix = (
                f"The run has {plural(self.unscored, 'more validation row')}, which mlx-stable lora --resume "
                "scores if given a larger --score-rows."
            )
        return f"No answer can be promised {percent(precision)} precision: {cause}. {fix}"


@dataclass(frozen=True)
class Reviewer:
    task: Task
    validated: ValidationRows | None = None
    form: AnswerForm | None = None
    """The adapter's form, which knows the prompts of training."""
    familiarity: Familiarity | None = None
    least_odds: float | None = None
    """The odds under which an answer is unsure, or None if no precision was asked for."""

    @property
    def columns(self) -> list[str]:
        """The columns of figures, which follow `review`."""
        calibrated = [CALIBRATED_COLUMN] if self.validated else []
        return [*(f"confidence.{name}" for name in self.task.fields), *calibrated]

    @property
    def settings(self) -> list[float]:
        """What all the rows of one answer file must share. Empty unless a precision was asked for."""
        return [] if self.least_odds is None else [self.least_odds]

    def review(self, row: Answer) -> Review:
        known = self.task.confidences(row)
        figures = {f"confidence.{name}": rounded(value) for name, value in known.items()}
        if self.validated and (odds := self.odds(row)) is not None:
            figures[CALIBRATED_COLUMN] = rounded(self.validated.calibration.confidence(odds))
        doubts = self.task.doubts(row)
        if self.least_odds is not None and not self.reaches(row, self.least_odds):
            doubts = [*doubts, UNSURE]
        if self.is_unfamiliar(row):
            doubts = [*doubts, UNFAMILIAR]
        return Review(doubts, {name: figures.get(name) for name in self.columns})

    def odds(self, row: Answer) -> float | None:
        """The label's log-odds, or None if the calibration says nothing about this row."""
        if not (self.validated and isinstance(self.task, Label) and row.probabilities):
            return None
        return None if self.asks_another_question(row) else log_odds(self.task, row)

    def asks_another_question(self, row: Answer) -> bool:
        if self.validated is None:
            return False
        if self.validated.question is not None:
            return row.question.strip() != self.validated.question
        return self.form is not None and not self.form.applies_to(row.question)

    def reaches(self, row: Answer, least_odds: float) -> bool:
        odds = self.odds(row)
        return odds is not None and odds >= least_odds

    def is_unfamiliar(self, row: Answer) -> bool:
        if self.familiarity is None or row.features is None:
            return False
        return self.familiarity.is_unfamiliar(row.features)


def rounded(probability: float) -> float:
    return float(f"{probability:.4g}")


def percent(share: float) -> str:
    return f"{100 * share:.6g}%"
