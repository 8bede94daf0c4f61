"""Odds-ratio preference optimisation. As in TRL, its likelihood term covers the prompt's text too."""

from typing import Any

import mlx.core as mx

from mlx_stable.data.supervision import Supervision
from mlx_stable.models.decoder import Inputs
from mlx_stable.processing.split import Split
from mlx_stable.training.objectives.base import Objective, SumOverUpdate, Totals
from mlx_stable.training.objectives.preference import PAIR_METRICS, by_answer, pair_totals

_NEARLY_CERTAIN = -1e-7
"""A mean log-probability closer to 0 is lost in float32's rounding, and would make the odds infinite."""


class Orpo(Objective):
    metrics = PAIR_METRICS
    row_needs = Supervision(pairs=True, prompts=True)

    def update_inputs(self, split: Split, rows: list[int], total: SumOverUpdate) -> dict[str, Any]:
        return {"mean_supervised": split.stats.mean_supervised(rows)}

    def loss(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        means = (by_answer(log_probs, inputs) / inputs["answers"].sum(axis=1)).reshape(-1, 2)
        odds = means - log_complement(means)
        beta = self.options.preference_beta
        likelihood = mx.where(inputs["chosen"], log_probs, 0).sum() / inputs["mean_supervised"]
        loss = beta * mx.logaddexp(odds[:, 1] - odds[:, 0], 0).sum() - likelihood
        return pair_totals(loss, beta * (means[:, 0] - means[:, 1]))


def log_complement(log_p: mx.array) -> mx.array:
    """log(1 - p), finite in value and gradient for every p from 0 to 1."""
    log_p = mx.minimum(log_p, _NEARLY_CERTAIN)
    # Both branches are differentiated, so each gets only arguments that it is safe for.
    unlikely = mx.log1p(-mx.exp(mx.minimum(log_p, -0.5)))
    return mx.where(log_p < -1, unlikely, mx.log(-mx.expm1(mx.maximum(log_p, -2))))
