"""The loss and gradient of one batch, as one graph."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_stable.adapters.base import Trainable
from mlx_stable.models import fast_paths
from mlx_stable.models.decoder import Inputs
from mlx_stable.models.log_probs import target_log_probs
from mlx_stable.processing.batch import Batch, collate
from mlx_stable.processing.buckets import Buckets
from mlx_stable.training.objectives.base import Objective, Totals

MAX_COMPILED_SHAPES = 24
"""Each trace holds Metal resources, of which a process may have only so many."""


@dataclass
class Backward:
    objective: Objective
    adapter: Trainable
    gradient_checkpointing: bool = False
    buckets: Buckets | None = None
    """If given, the step is compiled, with its sizes rounded up to these."""
    pack: bool = True
    traces: OrderedDict[Any, Callable[..., Totals]] = field(default_factory=OrderedDict)

    def __call__(self, weights: mx.array, batch: Batch, loss_scale: float, dropout_key: mx.array) -> Totals:
        """The objective's totals, plus "gradient": the summed loss's gradient, in float32 and unscaled."""
        model = self.objective.model
        scale = mx.array(loss_scale, mx.float32)
        constants = self.objective.constants(batch)
        compiles = self.buckets and model.precision.observer is None and fast_paths.take("compile")

        def inputs() -> Inputs:
            buckets = self.buckets if compiles else None
            return collate(model, batch, buckets, self.gradient_checkpointing, self.pack) | constants

        if not compiles:
            return self._differentiate(weights, inputs, scale, dropout_key)
        arrays = inputs()
        return self._compiled(arrays)(weights, arrays, scale, dropout_key)

    def _differentiate(
        self,
        weights: mx.array,
        make_inputs: Callable[[], Inputs],
        loss_scale: mx.array,
        dropout_key: mx.array,
    ) -> Totals:
        model = self.objective.model

        def scaled_loss(tensors: dict[str, mx.array]) -> tuple[mx.array, Totals]:
            self.adapter.bind(tensors, dropout_key)
            inputs = make_inputs()  # Inside the gradient, since an adapter may change the image encoding.
            hidden = model.hidden_states(inputs, inputs["logit_positions"], self.gradient_checkpointing)
            totals = self.objective.loss(target_log_probs(model, hidden, inputs["targets"]), inputs)
            return totals["loss"] * (loss_scale / mx.maximum(totals["count"], 1)), totals

        # Differentiating through the split would add up one vector-sized gradient for every matrix.
        with self.adapter.using(self.adapter.installed):
            (_, totals), pieces = mx.value_and_grad(scaled_loss)(self.adapter.tensors(weights))
        gradient = mx.concatenate([pieces[name].flatten() for name in self.adapter.shapes])
        return totals | {"gradient": gradient * (totals["count"] / loss_scale)}

    def _compiled(self, inputs: Inputs) -> Callable[..., Totals]:
        shapes = [(name, value.shape, value.dtype) for name, value in inputs.items()]
        key = (self.objective.model.precision.promoted, *fast_paths.turned_off(), *shapes)
        if key not in self.traces:
            # Each shape gets its own function, so that dropping the function frees the trace.
            self.traces[key] = mx.compile(
                lambda weights, arrays, *rest: self._differentiate(weights, lambda: arrays, *rest)
            )
            if len(self.traces) > MAX_COMPILED_SHAPES:
                self.traces.popitem(last=False)
        self.traces.move_to_end(key)
        return self.traces[key]
