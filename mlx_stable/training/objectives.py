"""What is minimised. An objective gives sums, so that batches and ranks add up exactly into an update."""

from dataclasses import dataclass
from typing import ClassVar

import mlx.core as mx

from mlx_stable.config import Options
from mlx_stable.models.decoder import Inputs

Totals = dict[str, mx.array]

_NEARLY_CERTAIN = -1e-7
"""A mean log-probability closer to 0 is lost in float32's rounding, and would make the odds infinite."""


class Supervised:
    """The mean negative log-likelihood of the supervised tokens."""

    metrics: ClassVar[tuple[str, ...]] = ("loss",)
    needs_reference: ClassVar[bool] = False

    def totals(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        """Each metric summed over the batch, and the "count" that turns the sums into means."""
        weights = inputs["target_weights"]
        return {"loss": -(log_probs * weights).sum(), "count": weights.sum()}


@dataclass(frozen=True)
class Dpo:
    beta: float
    metrics: ClassVar[tuple[str, ...]] = ("loss", "reward_margin", "reward_accuracy")
    needs_reference: ClassVar[bool] = True

    def totals(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        rewards = self.beta * (answer_log_probs(log_probs, inputs) - inputs["reference"])
        margins = rewards[:, 0] - rewards[:, 1]
        return _pair_totals(_softplus(-margins).sum(), margins)


@dataclass(frozen=True)
class Orpo:
    """As in TRL, the likelihood term is a mean over the tokens of the prompt's text and the chosen answer."""

    beta: float
    metrics: ClassVar[tuple[str, ...]] = Dpo.metrics
    needs_reference: ClassVar[bool] = False

    def totals(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        means = answer_log_probs(log_probs, inputs) / inputs["answers"].sum(axis=1).reshape(-1, 2)
        odds = means - log_complement(means)
        likelihood = mx.where(inputs["chosen"], log_probs, 0).sum() / inputs["mean_supervised"]
        loss = self.beta * _softplus(odds[:, 1] - odds[:, 0]).sum() - likelihood
        return _pair_totals(loss, self.beta * (means[:, 0] - means[:, 1]))


Objective = Supervised | Dpo | Orpo


def make_objective(options: Options) -> Objective:
    if options.objective == "sft":
        return Supervised()
    return Dpo(options.beta) if options.objective == "dpo" else Orpo(options.beta)


def answer_log_probs(log_probs: mx.array, inputs: Inputs) -> mx.array:
    """(pairs, 2): the chosen answer's, then the rejected one's."""
    return mx.where(inputs["answers"], log_probs, 0).sum(axis=1).reshape(-1, 2)


def log_complement(log_p: mx.array) -> mx.array:
    """log(1 - p), finite in value and gradient for every p from 0 to 1."""
    log_p = mx.minimum(log_p, _NEARLY_CERTAIN)
    # Both branches are differentiated, so each gets only arguments that it is safe for.
    unlikely = mx.log1p(-mx.exp(mx.minimum(log_p, -0.5)))
    return mx.where(log_p < -1, unlikely, mx.log(-mx.expm1(mx.maximum(log_p, -2))))


def _softplus(x: mx.array) -> mx.array:
    return mx.logaddexp(x, 0)


def _pair_totals(loss: mx.array, margins: mx.array) -> Totals:
    return {
        "loss": loss,
        "reward_margin": margins.sum(),
        "reward_accuracy": (margins > 0).sum().astype(mx.float32),
        "count": mx.array(len(margins), mx.float32),
    }
