"""A run's last scores and the rows that they were on, which its log keeps for `compare`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_stable.core import storage
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.processing.validate import ValidatedData

_IN_WORDS = re.compile(r"On ([\d,]+) rows? its [\w ]+ is (\d+\.\d)%")


@dataclass(frozen=True)
class FinalScores:
    scores: Mapping[str, float]
    rows: int
    rows_digest: str | None = None
    """A hash of the rows that holds under another order, model or image size, and a photo's other prompt."""


def for_log(found: Assessment, data: ValidatedData) -> dict[str, object]:
    """The keys to add to the log's `verdict` line."""
    if not (scored := [row.index for row in found.answers.get("adapter", ()) if row.expected is not None]):
        return {}
    rows = data.splits["validation"].stats.rows
    rows = rows[np.isin(rows["index"], scored)]
    subjects = np.where(rows["images"] > 0, rows["group"], rows["key"])
    scores = found.scores["adapter"].items()
    return {
        "scores": {name: v for name, v in scores if isinstance(v, float) and math.isfinite(v)},
        "scored_rows": len(rows),
        "rows_digest": storage.digest_values(sorted(np.column_stack([subjects, rows["answer"]]).tolist())),
    }


def from_log(records: Sequence[Mapping[str, Any]]) -> FinalScores | None:
    """None if the run was never scored, or has been trained further since."""
    last: Mapping[str, Any] = next(
        (one for one in reversed(records) if one.get("event") in (None, "verdict")), {}
    )
    if "rows_digest" in last:
        return FinalScores(last["scores"], last["scored_rows"], last["rows_digest"])
    # Earlier releases kept the main score only in the verdict's words.
    if "score" in last and (said := _IN_WORDS.search(last.get("message", ""))):
        return FinalScores({last["score"]: round(float(said[2]) / 100, 3)}, int(said[1].replace(",", "")))
    return None
