"""One optimizer update: accumulate over its batches and the ranks, then apply. The host reads it once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_stable.pipeline.batch import Batch
from mlx_stable.pipeline.stopwatch import Stopwatch
from mlx_stable.pipeline.survey import Survey
from mlx_stable.training.gradients import Gradients
from mlx_stable.training.objectives import Totals
from mlx_stable.training.optimizer import Optimizer, Parameters
from mlx_stable.training.ranks import Ranks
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
    survey: Survey
    ranks: Ranks
    stopwatch: Stopwatch
    seed: int

    def __call__(self, state: State, rows: list[int], batches: Iterable[Batch]) -> Outcome:
        """`batches` are this rank's part of `rows`. Leaves `state` as it is, so the caller may try again."""
        totals = {name: mx.array(0.0) for name in (*self.gradients.forward.objective.metrics, "count")}
        totals["gradient"] = mx.zeros_like(state.parameters.weights)
        counts = {"examples": 0, "tokens": 0, "input_tokens": 0}
        for number, batch in enumerate(batches):
            with self.stopwatch("forward_backward"):
                added = self.batch_totals(state, rows, batch, number)
                totals = {name: totals[name] + value for name, value in added.items()} if number else added
                mx.eval(totals)  # Frees this batch's activations before the next is built.
            counts["examples"] += len(batch.rows)
            counts["tokens"] += sum(int(row.supervised.sum()) for row in batch.sequences)
            counts["input_tokens"] += sum(len(row.token_ids) for row in batch.sequences)
        if self.ranks.size > 1:
            with self.stopwatch("communication"):
                totals = self.ranks.add(totals | {name: mx.array(count) for name, count in counts.items()})
                counts = {name: int(totals.pop(name)) for name in counts}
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

    def batch_totals(self, state: State, rows: list[int], batch: Batch, number: int) -> Totals:
        """For this rank's `number`th batch of the update that `rows` make."""
        progress, stream = state.progress, number * self.ranks.size + self.ranks.rank
        key = mx.random.key((self.seed << 32 | progress.position) ^ (stream % 2**16 << 48))
        mean_supervised = self.survey.mean_supervised(rows)
        return self.gradients(state.parameters.weights, batch, mean_supervised, progress.loss_scale, key)
