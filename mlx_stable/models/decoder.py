"""The decoder's layers: pure functions over mlx-vlm's leaf modules, with a float32 residual stream."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from mlx_stable.models import attention, ops
from mlx_stable.models.layout import TokenLayout, select
from mlx_stable.models.masks import Mask
from mlx_stable.models.precision import Block, Precision

Inputs = dict[str, mx.array]
"""A batch as plain arrays, so that a step over it can be compiled."""
Feed = Callable[[nn.Module, mx.array], mx.array]
"""Runs a layer's MLP."""


@dataclass(frozen=True)
class Context:
    """What a layer gets besides the residual stream."""

    precision: Precision
    layout: TokenLayout
    inputs: Inputs
    states: Inputs
    """Arrays that a gradient may flow through. A layer may add to them for later layers."""
    only: mx.array | None
    """If set, everything after attention runs on just the tokens with these indices."""
    index: int = 0
    """The layer's index, which names its keys and values in a `Past`."""


@dataclass(frozen=True)
class Attention:
    """How one layer attends."""

    head_width: int
    rotate: Block | None
    mask: Mask
    scale: float | None = None
    cap: float | None = None
    query_norm: Block | None = None
    """Used in place of the module's `q_norm`."""

    def heads(self, grid: mx.array, norm: Block | None = None) -> mx.array:
        """Queries or keys: split, then normalised and rotated in float32."""
        x = ops.split_heads(grid, self.head_width)
        if norm is None and self.rotate is None:
            return x
        x = x.astype(mx.float32)
        x = x if norm is None else norm(x)
        return (x if self.rotate is None else self.rotate(x)).astype(grid.dtype)

    def mix(self, queries: mx.array, keys: mx.array, values: mx.array, context: Context) -> mx.array:
        """Attend over the past and the new keys and values. Returns a token list."""
        keys = context.layout.extend(f"{context.index}/keys", keys)
        return self.attend(queries, keys, context.layout.extend(f"{context.index}/values", values), context)

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, context: Context) -> mx.array:
        attend = partial(attention.attend, scale=self.scale, cap=self.cap)
        grid = context.layout.attend(attend, queries, keys, values, self.mask)
        return context.layout.collect(grid, context.only)

    def keys_and_values(self, module: nn.Module, x: mx.array, context: Context) -> tuple[mx.array, mx.array]:
        keys = self.heads(context.layout.spread(module.k_proj(x)), module.get("k_norm"))
        return keys, ops.split_heads(context.layout.spread(module.v_proj(x)), self.head_width)

    def __call__(self, module: nn.Module, x: mx.array, context: Context) -> mx.array:
        def block(x: mx.array) -> mx.array:
            norm = self.query_norm or module.get("q_norm")
            queries = self.heads(context.layout.spread(module.q_proj(x)), norm)
            return module.o_proj(self.mix(queries, *self.keys_and_values(module, x, context), context))

        return context.precision.run(module, block, x)


def gated_mlp(precision: Precision, mlp: nn.Module, activation: Block, x: mx.array) -> mx.array:
    def block(x: mx.array) -> mx.array:
        return mlp.down_proj(ops.activate(activation, mlp.gate_proj(x), mlp.up_proj(x)))

    return precision.run(mlp, block, x)


def finish_layer(
    layer: nn.Module, hidden: mx.array, attended: mx.array, feed: Feed, context: Context
) -> mx.array:
    """The rest of a layer after its attention. Gemma 2 and later also normalise each block's output."""
    if "pre_feedforward_layernorm" not in layer:
        hidden = select(hidden, context.only) + attended
        return hidden + feed(layer.mlp, layer.post_attention_layernorm(hidden))
    hidden = select(hidden, context.only) + layer.post_attention_layernorm(attended)
    fed = feed(layer.mlp, layer.pre_feedforward_layernorm(hidden))
    return hidden + layer.post_feedforward_layernorm(fed)
