"""Clipping, AdamW and the learning-rate schedule, over the adapter's one vector of weights."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
from mlx.optimizers import AdamW


class Parameters(NamedTuple):
    weights: mx.array
    first_moment: mx.array
    second_moment: mx.array

    @classmethod
    def start(cls, weights: mx.array) -> "Parameters":
        return cls(weights, mx.zeros_like(weights), mx.zeros_like(weights))


@dataclass(frozen=True)
class Optimizer:
    peak_rate: float
    schedule: str
    warmup: float
    total_steps: int
    weight_decay: float
    max_grad_norm: float
    rate_multipliers: mx.array | float = 1.0
    """For each weight, as LoRA+ wants."""

    def learning_rate(self, step: int) -> float:
        """The rate of the update that follows `step` finished ones. No update is wasted on a rate of 0."""
        warmup = math.ceil(self.warmup * self.total_steps) if self.warmup < 1 else int(self.warmup)
        if step < warmup:
            return self.peak_rate * (step + 1) / warmup
        progress = (step - warmup) / max(self.total_steps - warmup, 1)
        decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak_rate * decay[self.schedule]

    def apply(
        self, old: Parameters, gradient: mx.array, loss: mx.array, step: int
    ) -> tuple[Parameters, mx.array, mx.array]:
        """The parameters after an update, the gradient's norm, and whether the update was made.

        The device decides: if anything is non-finite, the old parameters come back unchanged.
        """
        norm = mx.sqrt(mx.square(gradient).sum())
        if self.max_grad_norm:
            gradient = gradient * mx.minimum(self.max_grad_norm / (norm + 1e-6), 1)
        rate = self.learning_rate(step) * self.rate_multipliers
        adam = AdamW(rate, weight_decay=self.weight_decay, bias_correction=True)
        moments = {"m": old.first_moment, "v": old.second_moment}
        adam.state.update(step=mx.array(step, mx.uint64), weights=moments)
        weights = adam.apply_gradients({"weights": gradient}, {"weights": old.weights})["weights"]
        new = Parameters(weights, adam.state["weights"]["m"], adam.state["weights"]["v"])
        is_finite = mx.isfinite(loss) & mx.isfinite(norm) & mx.isfinite(weights).all()
        return (
            Parameters(*(mx.where(is_finite, *pair) for pair in zip(new, old, strict=True))),
            norm,
            is_finite,
        )
