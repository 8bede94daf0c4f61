"""The forward and backward pass over one batch."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_stable.adapters.lora import Adapter
from mlx_stable.models.base import Model
from mlx_stable.models.decoder import Inputs
from mlx_stable.training.log_probs import target_log_probs
from mlx_stable.training.objectives import Objective

MAX_COMPILED_SHAPES = 24
"""Each trace holds Metal resources, of which a process may have only so many."""

Totals = dict[str, mx.array]


@dataclass
class Gradients:
    model: Model
    adapter: Adapter
    objective: Objective
    recompute: bool = False
    compiled: bool = False
    traces: OrderedDict[Any, Callable[..., Totals]] = field(default_factory=OrderedDict)

    def __call__(self, weights: mx.array, inputs: Inputs, loss_scale: float, dropout_key: mx.array) -> Totals:
        """The objective's totals, plus "gradient": that of the summed loss, in float32 and unscaled."""
        is_observed = self.model.precision.observer is not None
        function = self._compiled(inputs) if self.compiled and not is_observed else self._compute
        try:
            return function(weights, inputs, mx.array(loss_scale, mx.float32), dropout_key)
        finally:
            self.adapter.install(weights)

    def evaluate(self, inputs: Inputs) -> Totals:
        """The objective's totals under the installed weights, with no gradient and no dropout."""
        return self._totals(inputs, differentiable=False)

    def _totals(self, inputs: Inputs, differentiable: bool) -> Totals:
        hidden = self.model.hidden_states(inputs, inputs["predictors"], self.recompute and differentiable)
        return self.objective.totals(
            target_log_probs(self.model, hidden, inputs["targets"], differentiable), inputs
        )

    def _compute(
        self, weights: mx.array, inputs: Inputs, loss_scale: mx.array, dropout_key: mx.array
    ) -> Totals:
        def scaled_mean(matrices: dict[str, mx.array]) -> tuple[mx.array, Totals]:
            self.adapter.bind(matrices, dropout_key)
            totals = self._totals(inputs, differentiable=True)
            return totals["loss"] * (loss_scale / mx.maximum(totals["count"], 1)), totals

        # Differentiating through the split would add up one vector-sized gradient for every matrix.
        (_, totals), pieces = mx.value_and_grad(scaled_mean)(self.adapter.split(weights))
        gradient = mx.concatenate([pieces[name].flatten() for name in self.adapter.shapes])
        return totals | {"gradient": gradient * (totals["count"] / loss_scale)}

    def _compiled(self, inputs: Inputs) -> Callable[..., Totals]:
        key = (
            self.model.precision.promoted,
            *((name, value.shape, value.dtype) for name, value in inputs.items()),
        )
        if key not in self.traces:
            # A function of its own for each shape, so that dropping it frees its trace.
            self.traces[key] = mx.compile(lambda *arguments: self._compute(*arguments))
            if len(self.traces) > MAX_COMPILED_SHAPES:
                self.traces.popitem(last=False)
        self.traces.move_to_end(key)
        return self.traces[key]
