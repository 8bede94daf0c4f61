"""Supervised fine-tuning: the mean negative log-likelihood of the supervised tokens."""

import mlx.core as mx

from mlx_stable.models.decoder import Inputs
from mlx_stable.training.objectives.base import Objective, Totals


class Sft(Objective):
    loss_is_likelihood = True

    def loss(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        weights = inputs["target_weights"]
        return {"loss": -(log_probs * weights).sum(), "count": weights.sum()}
