"""The rows that a report shows, each with its answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlx_stable.data.boxes import Box
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.tasks.base import Answer, Task
from mlx_stable.tasks.text_scores import matches

_MOST_CARDS = 48
_LABELS = {"base": "Before", "adapter": "After"}


@dataclass(frozen=True)
class Card:
    row: Answer
    answers: dict[str, tuple[str, bool | None]]
    """The text of each answer and whether it is right, under "Before" or "After"."""
    found: Sequence[Box] = ()

    @property
    def expected_boxes(self) -> Sequence[Box]:
        return (self.row.scene and self.row.scene.boxes) or ()


def of_assessment(found: Assessment) -> list[Card]:
    """Cards with the worst mistakes first, and among equal mistakes the most confident first."""
    task, rows = found.task, found.answers.get(found.subject, [])

    def badness(place: int) -> tuple[bool, float, float]:
        if (row := rows[place]).expected is None:
            return False, 0, 0
        return not task.is_right(row), -task.overall([row]), max(row.probabilities.values(), default=0)

    def card(place: int) -> Card:
        sides = [side for side in _LABELS if side in found.answers]
        answers = {_LABELS[side]: _shown(task, found.answers[side][place]) for side in sides}
        return Card(rows[place], answers, task.boxes(rows[place]))

    return list(map(card, sorted(range(len(rows)), key=badness, reverse=True)[:_MOST_CARDS]))


def _shown(task: Task, row: Answer) -> tuple[str, bool | None]:
    is_right = None if row.expected is None else task.is_right(row)
    likeliest = task.show(row)
    if likeliest not in row.probabilities:
        return row.answer, is_right
    guess = f"{likeliest}, {row.probabilities[likeliest]:.0%}"
    agrees = matches(row.answer, likeliest, key=task.key)
    return guess if agrees else f"{row.answer} (likeliest label: {guess})", is_right


def of_samples(records: list[dict[str, Any]]) -> list[Card]:
    """Cards for a run in progress: the samples before training, and those of the best step so far."""

    def shown(sample: dict[str, Any]) -> tuple[str, bool | None]:
        by_text = matches(sample["answer"], sample["expected"] or "", *sample.get("accepted", ()))
        return sample["answer"], sample.get("correct", by_text)

    if not (sampled := [record["samples"] for record in records if record.get("samples")]):
        return []
    before = {sample["index"]: {"Before": shown(sample)} for sample in sampled[0]}
    return [
        Card(
            Answer(one["index"], one["file"], one["row"], one["question"], one["expected"]),
            before.get(one["index"], {}) | ({"After": shown(one)} if sampled[1:] else {}),
        )
        for one in sampled[-1]
    ]
