"""One update in two halves. Neither changes the state, so the guard may try the same update again."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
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

COUNTS = ("examples", "tokens", "input_tokens")


@dataclass(frozen=True)
class Outcome:
    optimizer_state: OptimizerState
    applied: bool
    """False if anything was non-finite. The state is then the one from before."""
    metrics: dict[str, Any]

    @classmethod
    def of(
        cls, state: OptimizerState, applied: mx.array, means: Totals, totals: Totals, update: Update
    ) -> "Outcome":
        metrics = {name: value.item() for name, value in means.items()}
        counts = {name: int(totals[name]) for name in COUNTS}
        return cls(state, bool(applied), metrics | counts | update.figures(totals))


@dataclass(frozen=True)
class _Proposal:
    """The optimizer's step on these totals, not yet evaluated."""

    totals: Totals
    optimizer_state: OptimizerState
    means: Totals
    applied: mx.array


@dataclass(frozen=True)
class _Lookahead:
    """The graph of an update's first batch, and the conditions under which it is the right one."""

    update: Update
    weights: mx.array
    conditions: tuple[object, ...]
    graphs: Iterator[Totals]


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
    _proposal: _Proposal | None = None
    _lookahead: _Lookahead | None = None

    @property
    def backward(self) -> Backward:
        """The backward pass that the plan calls for, on ordinary rows."""
        return self._backward(self.memory.plan.strategy.backward)

    def backward_for(self, batch: Batch) -> Backward:
        return self._backward(self.memory.plan.strategy.way(frozen=batch.prefixes is not None))

    def _backward(self, way: Way) -> Backward:
        if way not in self._backwards:
            kind, compiled = (LayerByLayer, False) if way == "layer_by_layer" else (Backward, self.compiles)
            self._backwards[way] = kind(self.objective, self.adapter, way == "checkpointing", compiled)
        return self._backwards[way]

    def forward_backward(self, state: State, update: Update, upcoming: Update | None = None) -> Totals:
        """The metrics and the gradient, summed over the update's batches and the ranks.

        While the device finishes them, the graph of the `upcoming` update is built.
        """
        totals = self.memory.retrying(partial(self._accumulate, state, update, upcoming))
        if self.group.size == 1:
            return totals
        with self.stopwatch("communication"):
            return self.group.all_sum(totals)

    def _accumulate(self, state: State, update: Update, upcoming: Update | None) -> Totals:
        totals = {name: mx.array(0.0) for name in (*self.objective.metrics, "count", *COUNTS)}
        totals["gradient"], rows_done = mx.zeros_like(state.weights), 0
        for added in self._graphs_of(state, update):
            totals = {name: totals[name] + value for name, value in added.items()} if rows_done else added
            rows_done += int(added["examples"])
            del added
            if upcoming and rows_done == len(update.rows):
                self._look_ahead(state, totals, upcoming)
            with self.stopwatch("forward_backward"):
                mx.eval(totals)  # Frees this batch's activations before the next is built.
        totals.update(update.totals())
        return totals

    def _graphs_of(self, state: State, update: Update) -> Iterator[Totals]:
        ahead, self._lookahead, self._proposal, progress = self._lookahead, None, None, state.progress
        conditions = self._conditions(progress.position, progress.loss_scale)
        if (
            ahead
            and ahead.update is update
            and ahead.weights is state.weights
            and ahead.conditions == conditions
        ):
            return ahead.graphs
        return self._graphs(update, state.weights, progress.position, progress.loss_scale)

    def _graphs(
        self, update: Update, weights: mx.array, position: int, loss_scale: float
    ) -> Iterator[Totals]:
        def graph(batch: Batch, dropout_key: mx.array) -> Totals:
            with self.stopwatch("forward_backward"):
                return self.backward_for(batch)(weights, batch, loss_scale, dropout_key) | count_of(batch)

        return starmap(graph, self.batches(update, position))

    def _conditions(self, position: int, loss_scale: float) -> tuple[object, ...]:
        precision = self.objective.model.precision
        return position, loss_scale, precision.promoted, precision.is_usual, self.memory.plan

    def _look_ahead(self, state: State, totals: Totals, upcoming: Update) -> None:
        """As if this update will be made as it is. If it is not, the graph is dropped without being run."""
        strategy = self.memory.plan.strategy
        is_one_graph = "layer_by_layer" not in (strategy.backward, strategy.frozen_backward)
        if not (strategy.looks_ahead and is_one_graph and self.objective.model.precision.is_usual):
            return
        self._proposal = proposal = self._propose(state, totals)
        with self.stopwatch("forward_backward"):
            mx.async_eval(totals)
            mx.async_eval(*proposal.optimizer_state, proposal.means, proposal.applied)
        if upcoming.is_ready():
            weights, place = (
                proposal.optimizer_state.weights,
                (state.progress.position + 1, state.progress.loss_scale),
            )
            graphs = self._graphs(upcoming, weights, *place)
            self._lookahead = _Lookahead(
                upcoming, weights, self._conditions(*place), _after([next(graphs)], graphs)
            )

    def _propose(self, state: State, totals: Totals) -> _Proposal:
        with self.stopwatch("optimizer"):
            count, names = totals["count"], (*self.objective.metrics, "gradient")
            means = {name: totals[name] / mx.maximum(count, 1) for name in names}
            # With nothing to learn from, momentum alone must not move the weights.
            loss = mx.where(count > 0, means["loss"], mx.nan)
            updated, means["grad_norm"], applied = self.optimizer.apply(
                state.optimizer_state, means.pop("gradient"), loss, state.progress.step
            )
        return _Proposal(totals, updated, means, applied)

    def optimizer_step(self, state: State, update: Update, totals: Totals) -> Outcome:
        step, self._proposal = self._proposal, None
        step = step if step and step.totals is totals else self._propose(state, totals)
        with self.stopwatch("optimizer"):
            mx.eval(*step.optimizer_state, step.means, step.applied)
        return Outcome.of(step.optimizer_state, step.applied, step.means, totals, update)

    def commit(self, state: State) -> None:
        """Once the state has accepted an outcome."""
        self.adapter.install(state.weights)

    def __call__(self, state: State, update: Update) -> Outcome:
        return self.optimizer_step(state, update, self.forward_backward(state, update))

    def batches(self, update: Update, position: int) -> Iterator[tuple[Batch, mx.array]]:
        """Each with its dropout key, which a retry and a resumed run get again."""
        strategy = self.memory.plan.strategy
        sizes = strategy.rows_at_once, strategy.frozen_rows_at_once, strategy.answers_at_once
        for number, batch in enumerate(update.batches(*sizes)):
            stream = number * self.group.size + self.group.rank
            yield batch, mx.random.key((self.seed << 32 | position) ^ (stream % 2**16 << 48))


def _after(first: list[Totals], rest: Iterator[Totals]) -> Iterator[Totals]:
    """Unlike `chain`, it lets go of the first, which holds a gradient."""
    yield first.pop()
    yield from rest


def count_of(batch: Batch) -> Totals:
    supervised = sum(int(row.supervised.sum()) for row in batch.sequences)
    counts = len(batch.rows), supervised, sum(len(row.token_ids) for row in batch.sequences)
    return dict(zip(COUNTS, map(mx.array, counts), strict=True))
