"""Says how far an answer can be trusted, in the same columns for `predict` and for `eval`."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlx_stable.tasks.base import Answer, Doubt, Task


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
class Reviewer:
    task: Task

    @property
    def columns(self) -> list[str]:
        """The columns of figures, which follow `review`."""
        return [f"confidence.{name}" for name in self.task.fields]

    def review(self, row: Answer) -> Review:
        known = self.task.confidences(row)
        figures = {f"confidence.{name}": rounded(value) for name, value in known.items()}
        return Review(self.task.doubts(row), {name: figures.get(name) for name in self.columns})


def rounded(probability: float) -> float:
    return float(f"{probability:.4g}")
