"""An adapter's answers beside those of the baselines, with their scores and the verdict."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlx_stable.core.results import Verdict
from mlx_stable.evaluation.audit import Audit, Vectors
from mlx_stable.evaluation.review import Reviewer
from mlx_stable.evaluation.ridge import Ridge
from mlx_stable.evaluation.swap import Swap, swap_images
from mlx_stable.evaluation.verdict import Comparison
from mlx_stable.processing.split import Split
from mlx_stable.session.answering import Request
from mlx_stable.session.session import Session
from mlx_stable.tasks.base import Answer, Task


@dataclass
class Assessment:
    task: Task
    answers: dict[str, list[Answer]] = field(default_factory=dict)
    """Answers to the same rows by side: "base" and "constant", and any "start", "adapter" and "ridge"."""
    losses: dict[str, dict[str, float | None]] = field(default_factory=dict)
    swap: Swap | None = None
    verdict: Verdict | None = None
    audit: Audit = field(default_factory=Audit)
    reviewer: Reviewer | None = None

    @property
    def subject(self) -> str:
        return "adapter" if "adapter" in self.answers else "base"

    @property
    def scores(self) -> dict[str, dict[str, Any]]:
        """The scores of each side. All sides have the same keys, but only a model has a loss."""
        unknown = dict.fromkeys(self.losses.get("base", ()))
        return {
            side: self.losses.get(side, unknown) | self.task.scores(rows)
            for side, rows in self.answers.items()
        }

    def ask(
        self,
        side: str,
        session: Session,
        split: Split,
        rows: list[int],
        limit: int,
        pools_features: bool = False,
    ) -> None:
        """Answer the rows with the weights that are installed, and record the answers as `side`."""
        request = Request(limit, self.task.choices, scores_expected=True, pools_features=pools_features)
        answers = session.answer_all(split, rows, request, f"Answering ({side})")
        # `exact_match` is of the free answer, which differs only where a token was overruled.
        forced = [row.index for row in answers if row.is_forced and row.expected is not None]
        freely = Request(limit, scores_answer=False, unconstrained=True)
        again = session.answer_all(split, forced, freely, f"Answering freely ({side})") if forced else []
        free = {row.index: row.answer for row in again}
        self.answers[side] = [replace(row, free_answer=free.get(row.index)) for row in answers]
        if side == "adapter":
            scored = [row for row in self.answers[side] if row.expected is not None]
            self.swap = swap_images(self.task, session, split, scored, request)

    def answers_loss(self, side: str, rows: list[int]) -> float | None:
        """The mean loss on the rows' expected answers, if answering has found it for all of them."""
        by_index = {row.index: row for row in self.answers[side] if row.expected_log_probability is not None}
        if not (rows and by_index.keys() >= set(rows)):
            return None
        total = sum(by_index[index].expected_log_probability or 0 for index in rows)
        return (
            -total / sum(by_index[index].expected_tokens for index in rows) if math.isfinite(total) else None
        )

    def add_baselines(self, classifier: Ridge | None, vectors: Vectors) -> None:
        rows = self.answers["base"]
        self.answers["constant"] = list(map(self.task.by_constant, rows))
        if classifier and rows and all(row.index in vectors for row in rows):
            self.answers["ridge"] = [row.answered(classifier.label(vectors[row.index])) for row in rows]

    def conclude(self, rows: np.ndarray, seen_in_training: int | None, limit: int) -> None:
        """Set the verdict. `rows` are the split's statistics, and `limit` is the answers' token limit."""
        scored = {side: [a for a in own if a.expected is not None] for side, own in self.answers.items()}
        if scored.get("adapter"):
            rows = rows[np.searchsorted(rows["index"], [row.index for row in scored["adapter"]])]
            is_limit_short = bool((rows["answer_tokens"] > limit).any())
            self.verdict = Comparison(
                self.task, scored, rows["group"].tolist(), self.swap, seen_in_training, is_limit_short
            ).verdict()
