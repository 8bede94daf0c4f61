"""One update in three parts: the gradient, the optimizer's proposal, and the commit.

Only the commit changes anything, so the guard may try the same update again.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import safetensors.numpy

from mlx_stable.adapters import files
from mlx_stable.adapters.lora_adapter import LoraAdapter
from mlx_stable.adapters.record import TrainingRecord
from mlx_stable.core import ownership
from mlx_stable.memory.plan import Way
from mlx_stable.models.weights import Arrays
from mlx_stable.processing.batch import Batch
from mlx_stable.processing.buckets import Buckets
from mlx_stable.training.backward import Backward
from mlx_stable.training.checkpointing.checkpoints import OPTIMIZER_FILE, Checkpoints
from mlx_stable.training.checkpointing.state import State
from mlx_stable.training.layer_by_layer import LayerByLayer
from mlx_stable.training.objectives.base import Objective, Totals
from mlx_stable.training.optimizer import Moments, Optimizer
from mlx_stable.training.scorer import sum_over
from mlx_stable.training.stability.trace import largest_magnitude
from mlx_stable.training.update import Update

COUNTS = ("examples", "tokens", "input_tokens")


@dataclass(frozen=True)
class Outcome:
    is_finite: bool
    metrics: dict[str, Any]
    commit: Callable[[], Any]
    """Applies the update, and returns the new weights. Only the latest outcome may be committed."""

    @classmethod
    def of(
        cls, is_finite: mx.array, means: Totals, totals: Totals, update: Update, commit: Callable[[], Any]
    ) -> "Outcome":
        metrics = {name: value.item() for name, value in means.items()}
        counts = {name: int(totals[name]) for name in COUNTS}
        return cls(bool(is_finite), metrics | counts | update.figures(totals), commit)


class Step(ABC):
    def __init__(self, objective: Objective, optimizer: Optimizer, buckets: Buckets | None) -> None:
        self.objective, self.optimizer = objective, optimizer
        self.compiles = buckets is not None
        self.session = session = objective.session
        self.group, self.stopwatch = session.group, session.stopwatch
        self.adapter: Any = session.require_adapter()

    def __call__(self, state: State, update: Update) -> Outcome:
        return self.optimizer_step(state, update, self.forward_backward(state, update))

    def forward_backward(self, state: State, update: Update) -> Totals:
        """The metrics and any gradient, summed over the update's batches and the ranks."""

        def total(function: Callable[[Batch], Totals]) -> Totals:
            with self.adapter.using(state.weights):
                return sum_over(self.session, lambda: (b for b, _ in self.batches(update, state)), function)

        update.loss_inputs = self.objective.update_inputs(update.loader.split, update.rows, total)
        totals = self.own_totals(state, update)
        with self.stopwatch("communication") if self.group.size > 1 else nullcontext():
            return self.group.all_sum(totals)

    @abstractmethod
    def own_totals(self, state: State, update: Update) -> Totals:
        """This rank's totals, before the sum over the ranks."""

    @abstractmethod
    def optimizer_step(self, state: State, update: Update, totals: Totals) -> Outcome: ...

    @abstractmethod
    def replay(self, state: State, batch: Batch, dropout_key: mx.array) -> tuple[mx.array, Arrays]:
        """For the guard: one batch's loss, and the largest magnitude in each trained tensor's gradient."""

    @abstractmethod
    def checkpoints(self, run_path: Path, record: TrainingRecord) -> Checkpoints: ...

    def release(self) -> None:  # noqa: B027 - an adapter's state is small
        """Free the optimizer's state, once training is over."""

    def batches(self, update: Update, state: State) -> Iterator[tuple[Batch, mx.array]]:
        """Each batch with its dropout key. A retry and a resumed run get the same keys."""
        strategy, seed = self.session.memory.plan.strategy, self.session.options.seed
        for number, batch in enumerate(update.batches(strategy.rows_at_once, strategy.frozen_rows_at_once)):
            stream = number * self.group.size + self.group.rank
            yield batch, mx.random.key((seed << 32 | state.progress.position) ^ (stream % 2**16 << 48))

    def empty_totals(self) -> Totals:
        return {name: mx.array(0.0) for name in (*self.objective.metrics, "count", *COUNTS)}


class LoraStep(Step):
    adapter: LoraAdapter

    def __init__(self, objective: Objective, optimizer: Optimizer, buckets: Buckets | None) -> None:
        super().__init__(objective, optimizer, buckets)
        self.moments = Moments.start(self.adapter.installed)
        ratio = self.session.options.lora_plus_ratio
        self._rates = 1.0 if ratio == 1 else self.adapter.rate_multipliers(ratio)
        backward = partial(Backward, objective, self.adapter, buckets=buckets)
        self.backwards: dict[Way, Backward] = {
            "plain": backward(),
            "checkpointing": backward(gradient_checkpointing=True),
            "layer_by_layer": LayerByLayer(objective, self.adapter),
        }

    def backward_for(self, batch: Batch) -> Backward:
        return self.backwards[self.session.memory.plan.strategy.way(frozen=batch.prefixes is not None)]

    def own_totals(self, state: State, update: Update) -> Totals:
        return self.session.memory.retrying(partial(self._accumulate, state, update))

    def _accumulate(self, state: State, update: Update) -> Totals:
        totals = None
        for batch, dropout_key in self.batches(update, state):
            with self.stopwatch("forward_backward"):
                added = self.backward_for(batch)(state.weights, batch, state.progress.loss_scale, dropout_key)
                added |= counts_of(batch)
                totals = {name: totals[name] + value for name, value in added.items()} if totals else added
                del added, batch
                mx.eval(totals)  # Frees this batch's activations before the next batch is built.
        return (totals or self.empty_totals() | {"gradient": mx.zeros_like(state.weights)}) | update.totals()

    def optimizer_step(self, state: State, update: Update, totals: Totals) -> Outcome:
        with self.stopwatch("optimizer"):
            divisor = mx.maximum(totals["count"], 1)
            means = {name: totals[name] / divisor for name in self.objective.metrics}
            gradient = totals["gradient"] / divisor
            means["grad_norm"] = norm = mx.sqrt(mx.square(gradient).sum())
            clipped = gradient * self.optimizer.clipping(norm) if self.optimizer.max_grad_norm else gradient
            weights, moments = self.optimizer.adamw(
                state.weights, self.moments, clipped, state.progress.step, self._rates
            )
            is_finite = mx.isfinite(means["loss"]) & mx.isfinite(norm) & mx.isfinite(weights).all()
            is_finite &= totals["count"] > 0  # With no token to learn from, momentum must not move weights.
            mx.eval(weights, *moments, means, is_finite)

        def commit() -> mx.array:
            self.moments = moments
            self.adapter.install(weights)
            return weights

        return Outcome.of(is_finite, means, totals, update, commit)

    def replay(self, state: State, batch: Batch, dropout_key: mx.array) -> tuple[mx.array, Arrays]:
        totals = self.backward_for(batch)(state.weights, batch, state.progress.loss_scale, dropout_key)
        gradients = self.adapter.tensors(totals["gradient"])
        return totals["loss"], {name: largest_magnitude(own) for name, own in gradients.items()}

    def checkpoints(self, run_path: Path, record: TrainingRecord) -> Checkpoints:
        return LoraCheckpoints(run_path, record, self.session.options.keep_checkpoints, self)


@dataclass
class LoraCheckpoints(Checkpoints):
    """Each checkpoint is also an adapter that mlx-vlm can load."""

    step: LoraStep

    def write_state(self, folder: Path, state: State) -> None:
        files.save_adapter(folder, self.step.adapter, state.weights, self.record)
        vectors = {name: np.array(v) for name, v in self._vectors(state).items() if name != "weights"}
        ownership.write(folder / OPTIMIZER_FILE, safetensors.numpy.save(vectors))

    def checksummed_files(self, folder: Path) -> list[Path]:
        return [folder / files.WEIGHTS_FILE, folder / OPTIMIZER_FILE]

    def restore(self, folder: Path | None, state: State) -> State:
        vectors = self._vectors(state)
        if folder:
            saved = safetensors.numpy.load_file(folder / OPTIMIZER_FILE)
            vectors = {name: mx.array(vector) for name, vector in saved.items()}
            vectors["weights"] = files.read_weights(folder, self.step.adapter)
        mx.eval(vectors := self.step.group.from_leader(vectors))
        self.step.moments = Moments(*(vectors.pop(name) for name in Moments._fields))
        return State(state.progress, **vectors)

    def save_result(self, weights: mx.array) -> None:
        files.save_adapter(self.run_path, self.step.adapter, weights, self.record)

    def _vectors(self, state: State) -> Arrays:
        snapshots = {name: getattr(state, name) for name in ("weights", "trusted_weights", "best_weights")}
        return snapshots | self.step.moments._asdict()


def counts_of(batch: Batch) -> Totals:
    supervised = sum(int(row.supervised.sum()) for row in batch.sequences)
    counts = len(batch.rows), supervised, sum(len(row.token_ids) for row in batch.sequences)
    return dict(zip(COUNTS, map(mx.array, counts), strict=True))
