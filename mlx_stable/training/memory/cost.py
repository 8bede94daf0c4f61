"""Estimates of a step's memory and arithmetic, from the model's shapes."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_stable.adapters.lora import LINEARS, Adapter, LoraLinear, matrix_shape
from mlx_stable.models.base import Model, TowerWork
from mlx_stable.models.precision import on_cpu
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.training.objectives.base import Objective
from mlx_stable.training.objectives.log_probs import chunk_tokens

_MARGIN = 1.15
_ADAPTER_COPIES = 14
"""Weights, two moments and the gradient, each old and new, with the kept weights and AdamW's temporaries."""
_LOGIT_COPIES = 5
_CHUNKS_AT_ONCE = 3
"""MLX allocates for the work that it has queued, ahead of the chunk that is running."""
_TOWER_ACTIVATIONS = 40
"""Vectors of the tower's width that one of its layers holds for a patch."""


def matrix_weights(module: nn.Module) -> int:
    """Multiply-adds that one token costs in the linear layers under `module`."""
    return sum(math.prod(matrix_shape(leaf)) for leaf in module.modules() if isinstance(leaf, LINEARS))


@dataclass(frozen=True)
class StepCost:
    """For batches made of rows like the worst in the data."""

    model: Model
    adapter: Adapter
    tokens: int
    supervised: int
    images: int
    tower: TowerWork | None
    sequences: int = 1
    """In each row. A preference pair has two."""
    fused_attention: bool = field(default_factory=lambda: not on_cpu())
    """Only a GPU has an attention that does not keep its scores, and its backward only for a causal mask."""

    @classmethod
    def of_worst_rows(cls, objective: Objective, adapter: Adapter, data: ValidatedData) -> "StepCost":
        train, model = data.splits["train"], objective.model
        images = np.concatenate([split.stats.images for split in data.splits.values()])
        sizes, recipe = np.unique(images[["height", "width"]]).tolist(), train.require_tokenizer().recipe
        towers = filter(None, (model.tower_work(recipe.plan(size)) for size in sizes if recipe))
        largest = max(towers, key=lambda tower: tower.sequences * tower.tokens, default=None)
        # Validation rows keep no activations, so only their images count.
        tokens, supervised, count = (
            int(train.stats.rows[name].max()) for name in ("tokens", "supervised", "images")
        )
        return cls(model, adapter, tokens, supervised, count, largest, 1 + objective.supervision.pairs)

    @cached_property
    def weight_bytes(self) -> int:
        weights = tree_flatten(self.model.module.parameters())
        distinct = {
            id(value): value.nbytes for name, value in weights if not name.startswith(self.model.idle_paths)
        }
        return sum(distinct.values())

    def peak_bytes(self, batch_size: int, gradient_checkpointing: bool) -> int:
        rows, vocabulary = batch_size * self.sequences, self.model.vocabulary_size
        adapter = _ADAPTER_COPIES * 4 * self.adapter.identity_weights.size
        features = 4 * self.images * self.tower.features * self._width if self.tower else 0
        layers = self._layer_bytes
        kept = (
            2 * 4 * self.tokens * self._width * len(layers) + max(layers)
            if gradient_checkpointing
            else sum(layers)
        )
        scored = min(rows * self.supervised, _CHUNKS_AT_ONCE * chunk_tokens(vocabulary))
        scored = scored if self.model.packs_tokens else rows * self.tokens
        step = rows * (kept + max(layers)) + _LOGIT_COPIES * 4 * scored * vocabulary
        tower = self._tower_layer_bytes()
        if self.tower and any(
            name.startswith(f"{self.model.tower_path}.") for name in self.adapter.spec.targets
        ):
            step += tower * self.tower.layers * (1 if gradient_checkpointing else batch_size * self.images)
        return int(self.weight_bytes + _MARGIN * (adapter + 2 * rows * features + max(step, tower)))

    def step_flops(self, computed_tokens: int, grid: tuple[int, int], supervised: int, images: int) -> float:
        """The matrix products of a forward and backward pass, without recomputation.

        `computed_tokens` counts a shared prefix once, and `grid` is the rows and length that attention sees.
        """
        total, passes, layers = 4.0 * supervised * self._width * self.model.vocabulary_size, 1, self._layers
        for layer in layers:
            if any(isinstance(part, LoraLinear) for part in layer.modules()):
                passes = 2  # Frozen matrices need only their input's gradient, and only from here up.
            late = matrix_weights(layer.mlp) if layer is layers[-1] and "mlp" in layer else 0
            keys = self.model.cross_attended_tokens(layer, images, self.tower)
            total += 2 * passes * ((matrix_weights(layer) - late) * computed_tokens + late * supervised)
            total += (2 * passes - 1) * 4 * self._width * grid[1] * (keys or grid[0] * grid[1] / 2)
        return total + 6 * computed_tokens * self.adapter.identity_weights.size

    def tower_flops(self, work: TowerWork) -> float:
        per_patch = (
            matrix_weights(self.model.find(self.model.tower_path))
            + 2 * work.layers * work.tokens * work.width
        )
        return 2.0 * work.sequences * work.tokens * per_patch

    @property
    def _layers(self) -> list[nn.Module]:
        return self.model.find(self.model.layers_path)

    @cached_property
    def _width(self) -> int:
        return self.model.embedding(mx.array([0])).shape[-1]

    @cached_property
    def _layer_bytes(self) -> list[int]:
        return [self._kept_by(layer) for layer in self._layers]

    def _kept_by(self, layer: nn.Module) -> int:
        """What the backward pass keeps of one layer, for one sequence."""
        size, width = self.model.precision.compute_dtype.size, self._width
        shapes = [matrix_shape(leaf) for leaf in layer.modules() if isinstance(leaf, LINEARS)]
        inner, heads = max(map(max, shapes), default=width), self.model.text.get("num_attention_heads", 16)
        # LoRA keeps a float32 copy of each input, dropout more for each projection, and DoRA each output.
        copies = 1 + 2 * bool(self.adapter.spec.dropout) + 2 * self.adapter.spec.dora
        wide = 4 * (3 * width + copies * (3 * width + inner))
        total = self.tokens * (wide + size * (5 * width + 4 * inner))
        if keys := self.model.cross_attended_tokens(layer, self.images, self.tower):
            return total + keys * (4 * width + 3 * size * width + 2 * size * heads * self.tokens)
        keeps_scores = not self.fused_attention or self.model.needs_array_masks(self.tokens)
        return total + keeps_scores * 2 * size * heads * self.tokens**2

    def _tower_layer_bytes(self) -> int:
        if (tower := self.tower) is None:
            return 0
        scores = 0 if self.fused_attention else 2 * tower.heads * tower.tokens
        return mx.float32.size * tower.sequences * tower.tokens * (_TOWER_ACTIVATIONS * tower.width + scores)
