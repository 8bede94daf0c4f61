"""Mixtures of experts. The choice of experts and the sum over them are float32; their products are not."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_stable.models import autograd, ops
from mlx_stable.models.precision import Block, Precision

_ROUTERS = ("gate", "router", "shared_expert_gate")


def is_router(name: str) -> bool:
    """Routers make a discrete choice of experts, which suits neither LoRA nor quantization."""
    return name.rpartition(".")[2] in _ROUTERS or ".router." in name


def choose(scores: mx.array, count: int, normalise: bool = True) -> tuple[mx.array, mx.array]:
    """Each token's best experts, and their weights."""
    probabilities = mx.softmax(scores.astype(mx.float32), axis=-1)
    chosen = mx.argpartition(-mx.stop_gradient(probabilities), count - 1, axis=-1)[:, :count]
    weights = mx.take_along_axis(probabilities, chosen, axis=-1)
    return chosen, weights / weights.sum(axis=-1, keepdims=True) if normalise else weights


def mix(
    precision: Precision,
    experts: nn.Module,
    activation: Block,
    x: mx.array,
    chosen: mx.array,
    weights: mx.array,
) -> mx.array:
    """The chosen experts' weighted sum. Tokens are sorted by expert, so each weight is read once."""
    order = mx.argsort(chosen.flatten())
    back, indices = mx.argsort(order), chosen.flatten()[order]

    def block(rows: mx.array) -> mx.array:
        def through(layer: Callable[..., mx.array], x: mx.array) -> mx.array:
            return layer(x, indices, sorted_indices=True).astype(x.dtype)

        gate, up = (through(layer, rows[:, None]) for layer in (experts.gate_proj, experts.up_proj))
        return through(experts.down_proj, ops.activate(activation, gate, up)).squeeze(1)

    outputs = precision.run(experts, block, _permute(mx.repeat(x, chosen.shape[1], axis=0), order, back))
    return (_permute(outputs, back, order).reshape(*chosen.shape, -1) * weights[..., None]).sum(axis=1)


@autograd.CustomFunction
def _permute(rows: mx.array, order: mx.array, back: mx.array) -> mx.array:
    return rows[order]


@_permute.vjp
def _permute_gradient(primals: Any, cotangent: mx.array, _: Any) -> tuple[mx.array, ...]:
    # The default gradient is a scatter-add, which a GPU does with atomic operations.
    _, order, back = primals
    return cotangent[back], mx.zeros_like(order), mx.zeros_like(back)
