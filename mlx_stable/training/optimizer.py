"""Clipping, AdamW and the learning-rate schedule, over the adapter's one vector of weights."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx
from mlx.optimizers import AdamW

from mlx_stable.adapters.lora import Adapter
from mlx_stable.options import OptimizerOptions


class OptimizerState(NamedTuple):
    weights: mx.array
    first_moment: mx.array
    second_moment: mx.array

    @classmethod
    def start(cls, weights: mx.array) -> "OptimizerState":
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

    @classmethod
    def from_options(cls, options: OptimizerOptions, total_steps: int, adapter: Adapter) -> "Optimizer":
        rates = 1.0 if options.lora_plus_ratio == 1 else adapter.rate_multipliers(options.lora_plus_ratio)
        schedule = options.learning_rate, options.lr_schedule, options.warmup, total_steps
        return cls(*schedule, options.weight_decay, options.max_grad_norm, rates)

    def describe_extension(self, earlier_total: int, step: int) -> str:
        before = replace(self, total_steps=earlier_total).learning_rate(step - 1)
        return (
            f"The run is extended from {earlier_total:,} to {self.total_steps:,} updates. It follows the "
            f"{self.schedule} schedule of the longer run from here, so the learning rate goes from "
            f"{before:.2g} to {self.learning_rate(step):.2g}. AdamW's state carries on."
        )

    def learning_rate(self, step: int) -> float:
        """The rate of the update that follows `step` finished ones. No update is wasted on a rate of 0."""
        warmup = math.ceil(self.warmup * self.total_steps) if self.warmup < 1 else int(self.warmup)
        if step < warmup:
            return self.peak_rate * (step + 1) / warmup
        progress = (step - warmup) / max(self.total_steps - warmup, 1)
        decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak_rate * decay[self.schedule]

    def clipping(self, norm: mx.array) -> mx.array:
        return mx.minimum(self.max_grad_norm / (norm + 1e-6), 1) if self.max_grad_norm else mx.array(1.0)

    def adamw(
        self, old: OptimizerState, gradient: mx.array, step: int, decays: bool = True
    ) -> OptimizerState:
        rate = self.learning_rate(step) * self.rate_multipliers
        adam = AdamW(rate, weight_decay=self.weight_decay if decays else 0.0, bias_correction=True)
        moments = {"m": old.first_moment, "v": old.second_moment}
        adam.state.update(step=mx.array(step, mx.uint64), weights=moments)
        weights = adam.apply_gradients({"weights": gradient}, {"weights": old.weights})["weights"]
        return OptimizerState(weights, adam.state["weights"]["m"], adam.state["weights"]["v"])

    def apply(
        self, old: OptimizerState, gradient: mx.array, loss: mx.array, step: int
    ) -> tuple[OptimizerState, mx.array, mx.array]:
        """The parameters after an update, the gradient's norm, and whether the update was made.

        The device decides: if anything is non-finite, the old parameters come back unchanged.
        """
        norm = mx.sqrt(mx.square(gradient).sum())
        new = self.adamw(old, gradient * self.clipping(norm) if self.max_grad_norm else gradient, step)
        is_finite = mx.isfinite(loss) & mx.isfinite(norm) & mx.isfinite(new.weights).all()
        return (
            OptimizerState(*(mx.where(is_finite, *pair) for pair in zip(new, old, strict=True))),
            norm,
            is_finite,
        )
