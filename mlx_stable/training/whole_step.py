"""An update of the model's own weights. A layer's gradient goes to the shards as soon as it exists."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import mlx.core as mx

from mlx_stable.adapters.whole import WholeWeights, version
from mlx_stable.models import fast_paths
from mlx_stable.models.decoder import Inputs
from mlx_stable.processing.batch import Batch
from mlx_stable.training.checkpointing.state import State
from mlx_stable.training.memory.backward import Backward
from mlx_stable.training.memory.layer_by_layer import LayerByLayer, Stages
from mlx_stable.training.objectives.base import Totals
from mlx_stable.training.optimizer import OptimizerState
from mlx_stable.training.shards import Shards
from mlx_stable.training.step import COUNTS, Outcome, Step, count_of
from mlx_stable.training.update import Update

Sink = Callable[[Iterable[str], Inputs, mx.array], None]
"""Gets a stage's names, the gradients of those that have one, and what to multiply them by."""


@dataclass
class WholeBackward(LayerByLayer):
    """Its "gradient" holds only each tensor's largest magnitude, which is what the guard needs."""

    sink: Sink | None = None
    _peaks: Inputs = field(default_factory=dict)

    def finish_stage(self, matrices: Inputs, gradients: Inputs, factor: mx.array) -> None:
        own = {name: gradients.pop(name) for name in matrices if name in gradients}
        self.adapter.assign(matrices)
        if self.sink:
            self.sink(matrices, own, factor)
        else:
            self._peaks |= {name: mx.abs(value).max().astype(mx.float32) for name, value in own.items()}
            mx.eval(self._peaks)

    def _differentiate_entry(self, batch: Batch, matrices: Inputs, gradients: Inputs) -> Inputs:
        found, model = super()._differentiate_entry(batch, matrices, gradients), self.objective.model
        padding = model.text.get("pad_token_id")
        for name in found:  # As in transformers. Gemma 4 looks this row up in place of an image's tokens.
            if ".embed_tokens" in name and padding is not None and 0 <= padding < len(found[name]):
                found[name][padding] = 0
        return found

    def joined(self, gradients: Inputs) -> mx.array:
        peaks, self._peaks = self._peaks, {}
        return mx.stack([peaks.get(name, mx.array(0.0)) for name in self.adapter.shapes])


class WholeStep(Step):
    """Nothing changes until `commit`, which applies the attempt that was made last."""

    adapter: WholeWeights

    @cached_property
    def shards(self) -> Shards:
        return Shards(self.adapter, self.group)

    def backward_for(self, batch: Batch) -> Backward:
        return WholeBackward(self.objective, self.adapter)

    def forward_backward(self, state: State, update: Update, upcoming: Update | None = None) -> Totals:
        if self.group.size == 1:
            return self.memory.retrying(lambda: self._into_shards(state, update, []))
        # No smaller plan is tried, since its batches would not match those that the other ranks expect.
        exchanged: list[Any] = []
        return self.group.all_sum(
            fast_paths.with_fallback(partial(self._into_shards, state, update, exchanged))
        )

    def _into_shards(self, state: State, update: Update, exchanged: list[Any]) -> Totals:
        """`exchanged` holds the results of the exchanges with other ranks that a failed attempt has made.

        A retry skips those, and so catches up with the ranks that are waiting for it.
        """
        turns = itertools.count()

        def once(exchange: Callable[..., Any], *arguments: Any) -> Any:
            if (turn := next(turns)) == len(exchanged):
                mx.eval(arguments)
                exchanged.append(exchange(*arguments))
            return exchanged[turn]

        totals = {name: mx.array(0.0) for name in (*self.objective.metrics, "count", *COUNTS)}
        batches = self.batches(update, state.progress.position)
        backward = WholeBackward(self.objective, self.adapter, sink=partial(once, self.shards.add))
        once(self.shards.clear_gradients)
        while any(once(self.group.gather, (pair := next(batches, None)) is not None)):
            with self.stopwatch("forward_backward"):
                if pair is None:
                    for names in Stages.of(self.objective.model, self.adapter.latest).from_last_to_first:
                        once(self.shards.add, names, {}, 0)
                    continue
                added = backward(state.weights, pair[0], state.progress.loss_scale, pair[1]) | count_of(
                    pair[0]
                )
                mx.eval(totals := {name: value + added[name] for name, value in totals.items()})
        return totals | update.totals()

    def optimizer_step(self, state: State, update: Update, totals: Totals) -> Outcome:
        with self.stopwatch("optimizer"):
            count = mx.maximum(totals["count"], 1)
            means = {name: totals[name] / count for name in self.objective.metrics}
            means["grad_norm"] = norm = self.shards.gradient_norm(count)
            self._factor = self.optimizer.clipping(norm) / count
            applied = mx.isfinite(means["loss"]) & mx.isfinite(norm) & (totals["count"] > 0)
        following = OptimizerState.start(version(state.progress.step + 1))
        return Outcome.of(following if applied else state.optimizer_state, applied, means, totals, update)

    def commit(self, state: State) -> None:
        with self.stopwatch("optimizer"):
            self.shards.update(self.optimizer, self._factor, state.progress.step - 1)
