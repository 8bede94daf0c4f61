"""Clipping, AdamW and the learning-rate schedule."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx
from mlx.optimizers import AdamW

from mlx_stable.core.options import OptimizerOptions
from mlx_stable.training.checkpointing.state import Cut, Progress


class Moments(NamedTuple):
    first_moment: mx.array
    second_moment: mx.array

    @classmethod
    def start(cls, weights: mx.array) -> "Moments":
        return cls(mx.zeros_like(weights), mx.zeros_like(weights))


@dataclass
class Optimizer:
    peak_rate: float
    schedule: str
    warmup: float
    total_steps: int
    weight_decay: float
    max_grad_norm: float
    cut: Cut | None = None
    """The run's cut, which hurries the schedule along without a jump in the rate."""

    @classmethod
    def from_options(cls, options: OptimizerOptions, total_steps: int) -> "Optimizer":
        schedule = options.learning_rate, options.lr_schedule, options.warmup, total_steps
        return cls(*schedule, options.weight_decay, options.max_grad_norm)

    def describe_extension(self, earlier_total: int, progress: Progress) -> str:
        step = progress.step
        before = replace(self, total_steps=earlier_total, cut=progress.cut).learning_rate(step - 1)
        return (
            f"The run is extended from {earlier_total:,} to {self.total_steps:,} updates. It follows the "
            f"{self.schedule} schedule of the longer run from here, so the learning rate goes from "
            f"{before:.2g} to {self.learning_rate(step):.2g}. AdamW's state carries on."
        )

    def learning_rate(self, step: int) -> float:
        """The rate of the update after `step` finished updates. No update is wasted on a rate of 0."""
        warmup = math.ceil(self.warmup * self.total_steps) if self.warmup < 1 else int(self.warmup)
        place, following = (
            self.cut.place_of(n, self.total_steps) if self.cut else n for n in (step, step + 1)
        )
        if place < warmup:
            return self.peak_rate * min(following, warmup) / max(warmup, 1)
        progress = (place - warmup) / max(self.total_steps - warmup, 1)
        decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak_rate * decay[self.schedule]

    def clipping(self, norm: mx.array) -> mx.array:
        return mx.minimum(self.max_grad_norm / (norm + 1e-6), 1) if self.max_grad_norm else mx.array(1.0)

    def adamw(
        self,
        weights: mx.array,
        moments: Moments,
        gradient: mx.array,
        step: int,
        rates: mx.array | float = 1.0,
        decays: bool = True,
    ) -> tuple[mx.array, Moments]:
        """`rates` multiplies the learning rate of each weight, for LoRA+."""
        decay = self.weight_decay if decays else 0.0
        adam = AdamW(self.learning_rate(step) * rates, weight_decay=decay, bias_correction=True)
        adam.state.update(step=mx.array(step, mx.uint64), weights={"m": moments[0], "v": moments[1]})
        weights = adam.apply_gradients({"weights": gradient}, {"weights": weights})["weights"]
        return weights, Moments(adam.state["weights"]["m"], adam.state["weights"]["v"])
