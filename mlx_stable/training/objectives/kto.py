"""Kahneman-Tversky optimisation, as in TRL: it learns from answers that are only marked good or bad."""

from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_stable.core import events
from mlx_stable.data.supervision import Supervision
from mlx_stable.models.decoder import Inputs
from mlx_stable.processing.answer_key import rows_without_answers
from mlx_stable.processing.batch import Batch
from mlx_stable.processing.split import Split
from mlx_stable.processing.tokens import TokenizedRow
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.training.objectives.base import SumOverUpdate, Totals
from mlx_stable.training.objectives.preference import ComparingObjective, by_answer


class Kto(ComparingObjective):
    metrics = ("loss", "kl")
    row_needs = Supervision(judgements=True)

    def prepare(self, data: ValidatedData) -> None:
        split = data.splits["train"]
        if len(rows_without_answers(split)) in (0, len(split.stats.rows)):
            events.warn("The answers are all good or all bad. kto needs both: mark each in a column 'label'.")

    def update_inputs(self, split: Split, rows: list[int], total: SumOverUpdate) -> dict[str, Any]:
        """The KL term, estimated by giving each prompt the answer of the row before it in the update."""
        donors = dict(zip(rows, [rows[-1], *rows[:-1]], strict=True))

        def log_ratios(batch: Batch) -> Totals:
            answers = (split.tokenize(donors[index]).last_answer for index in batch.indices)
            batch = replace(batch, rows=list(map(TokenizedRow.with_answer, batch.rows, answers)))
            with self.as_reference():
                reference = self.answer_log_probs(batch)
            return {"sum": (self.answer_log_probs(batch) - reference).sum()}

        return {"kl": float(mx.maximum(total(log_ratios)["sum"] / len(rows), 0))}

    def constants(self, batch: Batch) -> Inputs:
        signs = mx.array([1 if row.is_desirable else -1 for row in batch.rows])
        return super().constants(batch) | {"signs": signs}

    def loss(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        over_kl = by_answer(log_probs, inputs) - inputs["reference"] - inputs["kl"]
        losses = mx.sigmoid(-self.options.preference_beta * inputs["signs"] * over_kl)
        count = len(losses)
        return {"loss": losses.sum(), "kl": inputs["kl"] * count, "count": mx.array(count, mx.float32)}
