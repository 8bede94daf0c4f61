"""What is minimised. An objective gives sums, so that batches add up exactly into an update."""

from typing import Protocol

import mlx.core as mx

from mlx_stable.models.decoder import Inputs


class Objective(Protocol):
    def totals(self, log_probs: mx.array, inputs: Inputs) -> dict[str, mx.array]:
        """Sums over the batch: "loss", any further metrics, and the "count" that turns them into means."""


class Supervised:
    """The mean negative log-likelihood of the supervised tokens."""

    def totals(self, log_probs: mx.array, inputs: Inputs) -> dict[str, mx.array]:
        weights = inputs["target_weights"]
        return {"loss": -(log_probs * weights).sum(), "count": weights.sum()}
