"""How many of the rows that `eval` answered could be taken unchecked, and how many are unfamiliar."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlx_stable.core.results import Trust, Unchecked
from mlx_stable.evaluation.calibration import rows_needed
from mlx_stable.evaluation.review import Reviewer, ValidationRows, rounded
from mlx_stable.tasks.base import Answer

PRECISIONS = (0.9, 0.95, 0.99)


def measure(reviewer: Reviewer, answers: Sequence[Answer], rows: np.ndarray) -> Trust:
    """`rows` are the split's statistics."""
    trust = Trust(unchecked=None, calibration_rows=None, seen_in_calibration=None, unfamiliar=None)
    if reviewer.familiarity:
        trust["unfamiliar"] = sum(map(reviewer.is_unfamiliar, answers))
    if validated := reviewer.validated:
        trust["unchecked"] = [_unchecked(reviewer, validated, answers, level) for level in PRECISIONS]
        trust["calibration_rows"] = len(validated.groups)
        trust["seen_in_calibration"] = int(np.isin(rows["group"], validated.groups).sum())
    return trust


def _unchecked(
    reviewer: Reviewer, validated: ValidationRows, answers: Sequence[Answer], precision: float
) -> Unchecked:
    least_odds = validated.calibration.threshold(precision)
    taken = [row for row in answers if reviewer.reaches(row, least_odds)]
    scored = [replace(row, probabilities={}) for row in taken if row.expected is not None]
    return Unchecked(
        min_precision=precision,
        threshold=None if math.isinf(least_odds) else rounded(validated.calibration.confidence(least_odds)),
        rows=len(taken),
        share=len(taken) / max(len(answers), 1),
        precision=sum(map(reviewer.task.is_right, scored)) / len(scored) if scored else None,
        rows_needed=rows_needed(precision),
    )
