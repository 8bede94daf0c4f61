"""One update in two halves. Neither changes the state, so the guard may try the same update again."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_stable.adapters.lora import Adapter
from mlx_stable.processing.batch import Batch
from mlx_stable.processing.stopwatch import Stopwatch
from mlx_stable.training.checkpointing.state import State
from mlx_stable.training.distributed import ProcessGroup
from mlx_stable.training.memory.backward import Backward
from mlx_stable.training.memory.layer_by_layer import LayerByLayer
from mlx_stable.training.memory.manager import MemoryManager
from mlx_stable.training.memory.plan import Way
from mlx_stable.training.objectives.base import Objective, Totals
from mlx_stable.training.optimizer import Optimizer, OptimizerState
from mlx_stable.training.update import Update

_COUNTS = ("examples", "tokens", "input_tokens")


@dataclass(frozen=True)
class Outcome:
    optimizer_state: OptimizerState
    applied: bool
    """False if anything was non-finite. The state is then the one from before."""
    metrics: dict[str, Any]


@dataclass
class Step:
    memory: MemoryManager
    objective: Objective
    adapter: Adapter
    compiles: bool
    optimizer: Optimizer
    group: ProcessGroup
    stopwatch: Stopwatch
    seed: int
    _backwards: dict[Way, Backward] = field(default_factory=dict)

    @property
    def backward(self) -> Backward:
        """The backward pass that the plan calls for."""
        if (way := self.memory.plan.strategy.backward) not in self._backwards:
            kind, compiled = (LayerByLayer, False) if way == "layer_by_layer" else (Backward, self.compiles)
            self._backwards = {way: kind(self.objective, self.adapter, way == "checkpointing", compiled)}
        return self._backwards[way]

    def forward_backward(self, state: State, update: Update) -> Totals:
        """The metrics and the gradient, summed over the update's batches and the ranks."""
        totals = self.memory.retrying(partial(self._accumulate, state, update))
        if self.group.size == 1:
            return totals
        with self.stopwatch("communication"):
            return self.group.all_sum(totals)

    def _accumulate(self, state: State, update: Update) -> Totals:
        totals = {name: mx.array(0.0) for name in (*self.objective.metrics, "count", *_COUNTS)}
        totals["gradient"] = mx.zeros_like(state.weights)
        for number, (batch, dropout_key) in enumerate(self.batches(state, update)):
            with self.stopwatch("forward_backward"):
                added = self.backward(state.weights, batch, state.progress.loss_scale, dropout_key) | _count(
                    batch
                )
                totals = {name: totals[name] + value for name, value in added.items()} if number else added
                del added
                mx.eval(totals)  # Frees this batch's activations before the next is built.
        return totals

    def optimizer_step(self, state: State, totals: Totals) -> Outcome:
        with self.stopwatch("optimizer"):
            count, names = totals["count"], (*self.objective.metrics, "gradient")
            means = {name: totals[name] / mx.maximum(count, 1) for name in names}
            # With nothing to learn from, momentum alone must not move the weights.
            loss = mx.where(count > 0, means["loss"], mx.nan)
            updated, means["grad_norm"], applied = self.optimizer.apply(
                state.optimizer_state, means.pop("gradient"), loss, state.progress.step
            )
            mx.eval(*updated, means, applied)
        metrics = {name: value.item() for name, value in means.items()}
        return Outcome(updated, bool(applied), metrics | {name: int(totals[name]) for name in _COUNTS})

    def __call__(self, state: State, update: Update) -> Outcome:
        return self.optimizer_step(state, self.forward_backward(state, update))

    def batches(self, state: State, update: Update) -> Iterator[tuple[Batch, mx.array]]:
        """Each with its dropout key, which a retry and a resumed run get again."""
        for number, batch in enumerate(update.batches(self.memory.rows_at_once)):
            stream = number * self.group.size + self.group.rank
            yield batch, mx.random.key((self.seed << 32 | state.progress.position) ^ (stream % 2**16 << 48))


def _count(batch: Batch) -> Totals:
    supervised = sum(int(row.supervised.sum()) for row in batch.sequences)
    counts = len(batch.rows), supervised, sum(len(row.token_ids) for row in batch.sequences)
    return dict(zip(_COUNTS, map(mx.array, counts), strict=True))
