"""Estimates of a step's memory and arithmetic, from the model's shapes."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_stable.adapters.lora import Adapter, matrix_shape
from mlx_stable.models.base import Model, TowerWork
from mlx_stable.models.precision import on_cpu
from mlx_stable.training.log_probs import chunk_tokens

_MARGIN = 1.15
_ADAPTER_COPIES = 12
"""Weights, two moments and the gradient, each old and new, with AdamW's temporaries."""
_LOGIT_COPIES = 5


def matrix_weights(module: nn.Module) -> int:
    """Multiply-adds that one token costs in the linear layers under `module`."""
    shapes = (
        matrix_shape(leaf) for leaf in module.modules() if isinstance(leaf, nn.Linear | nn.QuantizedLinear)
    )
    return sum(inputs * outputs for inputs, outputs in shapes)


@dataclass(frozen=True)
class StepCost:
    """For batches made of rows like the worst in the data."""

    model: Model
    adapter: Adapter
    tokens: int
    supervised: int
    images: int
    tower: TowerWork | None

    def peak_bytes(self, batch_size: int, recompute: bool) -> int:
        weights = sum(value.nbytes for _, value in tree_flatten(self.model.module.parameters()))
        adapter = _ADAPTER_COPIES * 4 * sum(rows * columns for rows, columns in self.adapter.shapes.values())
        text = self.model.config["text_config"]
        features = 4 * self.images * self.tower.features * text["hidden_size"] if self.tower else 0
        layers = [self._layer_bytes(layer) for layer in self.model.decoder.layers]
        kept = (
            2 * 4 * self.tokens * text["hidden_size"] * len(layers) + max(layers)
            if recompute
            else sum(layers)
        )
        chunk = min(batch_size * self.supervised, chunk_tokens(self.model.vocabulary_size))
        step = batch_size * (kept + max(layers)) + _LOGIT_COPIES * 4 * chunk * self.model.vocabulary_size
        return int(weights + _MARGIN * (adapter + 2 * batch_size * features + max(step, self._tower_bytes())))

    def _layer_bytes(self, layer: nn.Module) -> int:
        """What the backward pass keeps of one layer, for one row."""
        text, size = self.model.config["text_config"], self.model.precision.compute_dtype.size
        width, inner, heads = text["hidden_size"], text["intermediate_size"], text["num_attention_heads"]
        # LoRA keeps a float32 copy of each input, and dropout one more for each projection.
        copies = 3 if self.adapter.spec.dropout else 1
        wide = 4 * (3 * width + copies * (3 * width + inner))
        narrow = size * (5 * width + 4 * inner)
        total = self.tokens * (wide + narrow)
        if keys := self.model.cross_attended_tokens(layer, self.images, self.tower):
            return total + keys * (4 * width + 3 * size * width + 2 * size * heads * self.tokens)
        # Only a GPU has an attention backward that does not keep the scores.
        return total + (2 * size * heads * self.tokens**2 if on_cpu() else 0)

    def _tower_bytes(self) -> int:
        if self.tower is None:
            return 0
        tower = self.tower
        scores = 2 * tower.heads * tower.tokens if on_cpu() else 0
        return mx.float32.size * tower.sequences * tower.tokens * (40 * tower.width + scores)
