"""What the objectives that learn from a chosen and a rejected answer share."""

import mlx.core as mx

from mlx_stable.models.decoder import Inputs
from mlx_stable.processing.tokens import Supervision
from mlx_stable.training.objectives.base import Objective, Totals


class Preference(Objective):
    metrics = ("loss", "reward_margin", "reward_accuracy")
    supervision = Supervision(pairs=True)
    uses_beta = True


def answer_log_probs(log_probs: mx.array, inputs: Inputs) -> mx.array:
    """(pairs, 2): the chosen answer's, then the rejected one's."""
    return mx.where(inputs["answers"], log_probs, 0).sum(axis=1).reshape(-1, 2)


def pair_totals(loss: mx.array, margins: mx.array) -> Totals:
    return {
        "loss": loss,
        "reward_margin": margins.sum(),
        "reward_accuracy": (margins > 0).sum().astype(mx.float32),
        "count": mx.array(len(margins), mx.float32),
    }
