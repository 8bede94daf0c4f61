"""One optimizer update: accumulate over its batches, then apply. The host reads the result once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_stable.pipeline.batch import Batch
from mlx_stable.pipeline.stopwatch import Stopwatch
from mlx_stable.training.gradients import Gradients, Totals
from mlx_stable.training.optimizer import Optimizer, Parameters
from mlx_stable.training.state import State


@dataclass(frozen=True)
class Outcome:
    parameters: Parameters
    applied: bool
    metrics: dict[str, Any]
    """At least loss, grad_norm, examples and tokens."""


@dataclass
class Step:
    gradients: Gradients
    optimizer: Optimizer
    stopwatch: Stopwatch
    seed: int

    def __call__(self, state: State, batches: Iterable[Batch]) -> Outcome:
        """Leaves `state` as it is, so the caller is free to try again."""
        totals: Totals = {}
        counts = {"examples": 0, "tokens": 0, "input_tokens": 0}
        for number, batch in enumerate(batches):
            with self.stopwatch("forward_backward"):
                added = self.batch_totals(state, batch, number)
                totals = {name: totals[name] + value if totals else value for name, value in added.items()}
                mx.eval(totals)  # Frees this batch's activations before the next is built.
            counts["examples"] += batch.examples
            counts["tokens"] += batch.supervised_tokens
            counts["input_tokens"] += batch.input_tokens
        with self.stopwatch("optimizer"):
            count = totals.pop("count")
            means = {name: value / mx.maximum(count, 1) for name, value in totals.items()}
            # With nothing to learn from, momentum alone must not move the weights.
            loss = mx.where(count > 0, means["loss"], mx.nan)
            parameters, norm, applied = self.optimizer.apply(
                state.parameters, means.pop("gradient"), loss, state.progress.step
            )
            means["grad_norm"] = norm
            mx.eval(*parameters, means, applied)
        return Outcome(
            parameters, bool(applied), {name: value.item() for name, value in means.items()} | counts
        )

    def batch_totals(self, state: State, batch: Batch, number: int) -> Totals:
        """For the `number`th batch of the current update."""
        progress = state.progress
        key = mx.random.key((self.seed << 32 | progress.position) ^ (number << 48))
        return self.gradients(state.parameters.weights, batch.inputs, progress.loss_scale, key)
