"""Shared parts of the preference objectives, which compare answers with each other."""

from functools import cached_property

import mlx.core as mx
import numpy as np

from mlx_stable.models.decoder import Inputs
from mlx_stable.models.log_probs import supervised_log_probs
from mlx_stable.processing.batch import Batch, collate
from mlx_stable.training.objectives.base import Objective, Totals

PAIR_METRICS = ("loss", "reward_margin", "reward_accuracy")


class ComparingObjective(Objective):
    """Compares each answer's probability with its probability under the reference weights."""

    def constants(self, batch: Batch) -> Inputs:
        rows = map(batch.only, range(len(batch.rows)))
        scores = [score for row in rows for score in self._reference_scores(row)]
        return super().constants(batch) | {"reference": mx.array(scores, mx.float32)}

    def answer_log_probs(self, batch: Batch) -> mx.array:
        """The log-probability of each sequence's answer, under the installed weights."""
        inputs = collate(self.model, batch)
        mx.eval(sums := by_answer(supervised_log_probs(self.model, inputs), inputs))
        return sums

    @cached_property
    def _reference_key(self) -> str:
        return self.session.adapter.digest(self.reference) if self.session.adapter else ""

    def _reference_scores(self, row: Batch) -> list[float]:
        """A row's reference is computed alone, so that it is the same in any batch and after a resume."""
        results = self.session.results
        key = results.row_key(row.rows[0], "reference", self._reference_key, row.prefixes is not None)
        if (scores := results.get(key)) is None:
            with self.as_reference():
                scores = self.answer_log_probs(row).tolist()
            # A traced or widened pass does not use the precision that training does.
            if np.isfinite(scores).all() and self.model.precision.is_usual:
                results.put(key, scores)
        return scores


def by_answer(log_probs: mx.array, inputs: Inputs) -> mx.array:
    """Each sequence's sum over its answer. In a pair, the chosen sequence comes first."""
    return mx.where(inputs["answers"], log_probs, 0).sum(axis=1)


def pair_totals(loss: mx.array, margins: mx.array) -> Totals:
    return {
        "loss": loss,
        "reward_margin": margins.sum(),
        "reward_accuracy": (margins > 0).sum().astype(mx.float32),
        "count": mx.array(len(margins), mx.float32),
    }
