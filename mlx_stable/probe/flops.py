"""Counts the arithmetic of a step and of an image, from the model's shapes."""

import mlx.core as mx

from mlx_stable.adapters.base import Trainable
from mlx_stable.adapters.lora import LoraLinear, linear_weights
from mlx_stable.models.base import Model, TowerWork
from mlx_stable.models.cpu_products import matrix_shape
from mlx_stable.processing.batch import Batch, collate


def step_flops(model: Model, adapter: Trainable, batch: Batch) -> float:
    """Matmul FLOPs, forward and backward, without gradient checkpointing. A shared prefix counts once."""
    inputs, layers = collate(model, batch), model.find(model.layers_path)
    (rows, length), width = inputs["sources"].shape, matrix_shape(model.embedding)[0]
    tokens = inputs["cells"].size if "cells" in inputs else rows * length
    supervised = int(mx.sum(inputs["target_weights"]))
    plans = [placed.plan for row in batch.sequences for placed in row.images]
    total, passes = 4.0 * supervised * width * model.vocabulary_size, 1
    for layer in layers:
        if any(isinstance(part, LoraLinear) for part in layer.modules()):
            passes = 2  # From the first adapted layer up, frozen matrices also pass a gradient back.
        late = linear_weights(layer.mlp) if layer is layers[-1] and "mlp" in layer else 0
        keys = model.cross_attended_tokens(layer, len(plans), model.tower_work(plans[0]) if plans else None)
        total += 2 * passes * ((linear_weights(layer) - late) * tokens + late * supervised)
        total += (2 * passes - 1) * 4 * width * length * (keys or rows * length / 2)
    return total + 6 * tokens * adapter.size


def tower_flops(model: Model, work: TowerWork) -> float:
    per_patch = linear_weights(model.find(model.tower_path)) + 2 * work.layers * work.tokens * work.width
    return 2.0 * work.sequences * work.tokens * per_patch
