"""Activations, and other small operations that the families share.

MLX's x86 CPU build takes about three times as long for `exp` as for `power`, so float32 on the CPU takes
routes through `power` that give the same values. The GPU always gets MLX's fused kernels.
"""

import math
import os
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_stable.models.autograd import CustomFunction, recomputed
from mlx_stable.models.precision import Block, on_cpu


def takes_cpu_routes() -> bool:
    return on_cpu() and os.environ.get("MLX_STABLE_CPU_ROUTES") != "0"


def widens(x: mx.array) -> bool:
    """Whether to compute in float32 and round the result, as a CPU only emulates half precision."""
    return x.dtype != mx.float32 and takes_cpu_routes()


def has_slow_exp(x: mx.array) -> bool:
    return x.dtype == mx.float32 and takes_cpu_routes() and not mx.metal.is_available()


def exp(x: mx.array) -> mx.array:
    return mx.power(math.e, x) if has_slow_exp(x) else mx.exp(x)


@CustomFunction
def _sigmoid_by_power(x: mx.array) -> mx.array:
    return 1 / (1 + mx.power(math.e, -x))


@_sigmoid_by_power.vjp
def _sigmoid_gradient(_: Any, cotangent: mx.array, output: mx.array) -> mx.array:
    # Differentiating the formula itself gives inf / inf for very negative inputs.
    return cotangent * output * (1 - output)


def silu(x: mx.array) -> mx.array:
    return x * _sigmoid_by_power(x) if has_slow_exp(x) else nn.silu(x)


def gelu_tanh(x: mx.array) -> mx.array:
    if not has_slow_exp(x):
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


def activate(activation: Block, x: mx.array, gated: mx.array | None = None) -> mx.array:
    """`activation(x) * gated`. The backward pass recomputes the intermediates, so none is kept."""

    def compute(x: mx.array, *gated: mx.array) -> mx.array:
        activated = activation(x.astype(mx.float32)).astype(x.dtype) if widens(x) else activation(x)
        return activated * gated[0] if gated else activated

    return recomputed(compute)(x) if gated is None else recomputed(compute)(x, gated)


def soft_cap(x: mx.array, cap: float | None) -> mx.array:
    return x if cap is None else cap * mx.tanh(x / cap)


def split_heads(x: mx.array, head_width: int) -> mx.array:
    """(rows, tokens, width) -> (rows, heads, tokens, head width)"""
    return mx.unflatten(x, -1, (-1, head_width)).swapaxes(1, 2)
