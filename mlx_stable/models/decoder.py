"""The decoder's layers: pure functions over mlx-vlm's leaf modules, with a float32 residual stream."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlx_stable.models import ops
from mlx_stable.models.layout import TokenLayout, select
from mlx_stable.models.precision import Precision

Inputs = dict[str, mx.array]
"""A batch as plain arrays, so that a step over it can be compiled."""


@dataclass(frozen=True)
class Context:
    """What every layer of one forward pass shares."""

    precision: Precision
    layout: TokenLayout
    inputs: Inputs
    heads: int
    key_value_heads: int


def in_float32(module: nn.Module, x: mx.array) -> mx.array:
    """Apply a norm or a rotation inside a block."""
    return module(x.astype(mx.float32)).astype(x.dtype)


def gated_mlp(layer: nn.Module, hidden: mx.array, context: Context) -> mx.array:
    mlp = layer.mlp

    def block(x: mx.array) -> mx.array:
        return mlp.down_proj(ops.silu(mlp.gate_proj(x)) * mlp.up_proj(x))

    return context.precision.run(mlp, block, layer.post_attention_layernorm(hidden))


def causal_layer(layer: nn.Module, hidden: mx.array, context: Context, only: mx.array | None) -> mx.array:
    """A Llama layer. With `only`, everything after attention runs on just those tokens."""
    attention, layout = layer.self_attn, context.layout

    def block(x: mx.array) -> mx.array:
        queries = ops.split_heads(layout.spread(attention.q_proj(x)), context.heads)
        keys = ops.split_heads(layout.spread(attention.k_proj(x)), context.key_value_heads)
        values = ops.split_heads(layout.spread(attention.v_proj(x)), context.key_value_heads)
        queries, keys = in_float32(attention.rope, queries), in_float32(attention.rope, keys)
        # Padding is on the right, where a causal mask already hides it from every real token.
        return attention.o_proj(layout.collect(ops.attend(queries, keys, values, "causal"), only))

    hidden = select(hidden, only) + context.precision.run(attention, block, layer.input_layernorm(hidden))
    return hidden + gated_mlp(layer, hidden, context)
