"""Attention and activations.

MLX's x86 CPU build takes about three times as long for `exp` as for `power`, so float32 on the CPU takes
routes through `power` that give the same values. The GPU always gets MLX's fused kernels.
"""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_stable.models.precision import Block, on_cpu

with_own_gradient: Any = mx.custom_function
"""Untyped, as MLX's stubs say that a custom function returns `object`."""

Mask = mx.array | str | None
"""Boolean, "causal", or None for attention in both directions."""


def _slow_exp(x: mx.array) -> bool:
    return x.dtype == mx.float32 and on_cpu() and not mx.metal.is_available()


def exp(x: mx.array) -> mx.array:
    return mx.power(math.e, x) if _slow_exp(x) else mx.exp(x)


@with_own_gradient
def _sigmoid_by_power(x: mx.array) -> mx.array:
    return 1 / (1 + mx.power(math.e, -x))


@_sigmoid_by_power.vjp
def _sigmoid_gradient(_: Any, cotangent: mx.array, output: mx.array) -> mx.array:
    # Differentiating the formula itself gives inf / inf for very negative inputs.
    return cotangent * output * (1 - output)


def silu(x: mx.array) -> mx.array:
    return x * _sigmoid_by_power(x) if _slow_exp(x) else nn.silu(x)


def gelu_tanh(x: mx.array) -> mx.array:
    if not _slow_exp(x):
        return nn.gelu_approx(x)
    slope = 2 * math.sqrt(2 / math.pi)
    return x * _sigmoid_by_power(x * (slope + slope * 0.044715 * mx.square(x)))


ACTIVATIONS: dict[str, Block] = {
    "silu": silu,
    "gelu": nn.gelu,
    "gelu_new": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "quick_gelu": nn.gelu_fast_approx,
}


def soft_cap(x: mx.array, cap: float | None) -> mx.array:
    return x if cap is None else cap * mx.tanh(x / cap)


def split_heads(x: mx.array, head_width: int) -> mx.array:
    """(rows, tokens, width) -> (rows, heads, tokens, head width)"""
    return mx.unflatten(x, -1, (-1, head_width)).swapaxes(1, 2)


def attend(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    mask: Mask,
    scale: float | None = None,
    cap: float | None = None,
) -> mx.array:
    """Attention over split heads, returned with the heads joined."""
    scale = scale or queries.shape[-1] ** -0.5
    if cap is not None:
        output = _attend_with_cap(queries * scale, keys, values, mask, cap)
    elif mask is None and keys.shape == queries.shape and _slow_exp(queries):
        output = _attend_head_by_head(queries * scale, keys, values)
    else:
        output = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)
    return output.swapaxes(1, 2).flatten(2)


def _attend_with_cap(queries: mx.array, keys: mx.array, values: mx.array, mask: Mask, cap: float) -> mx.array:
    # MLX's fused attention cannot cap its scores.
    keys, values = (mx.repeat(x, queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    scores = soft_cap((queries @ keys.swapaxes(2, 3)).astype(mx.float32), cap)
    if isinstance(mask, str):
        mask = mx.tri(keys.shape[2], keys.shape[2], 0, mx.bool_)[-queries.shape[2] :]
    scores = scores if mask is None else mx.where(mask, scores, -math.inf)
    return mx.softmax(scores, axis=-1).astype(values.dtype) @ values


def _attend_head_by_head(queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    # One head's scores stay in the processor's cache.
    outputs = []
    for head in range(queries.shape[1]):
        scores = queries[:, head] @ keys[:, head].swapaxes(1, 2)
        weights = exp(scores - mx.stop_gradient(scores.max(axis=-1, keepdims=True)))
        outputs.append((weights @ values[:, head]) / weights.sum(axis=-1, keepdims=True))
    return mx.stack(outputs, axis=1)
