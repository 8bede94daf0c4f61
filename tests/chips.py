"""Reports the device as an Apple chip and enforces Metal's rules, while the arithmetic stays this machine's.

That takes every branch that a Mac would take: its dtype, its memory budget, and no route meant for a CPU.
"""

import os
from functools import wraps

import mlx.core as mx

VARIABLE = "MLX_STABLE_TEST_CHIP"
NO_LOGSUMEXP = (
    "the vector kernels do not produce a logsumexp; the VJP path requires the full-attention kernel"
)

_gradients_in_progress = []


def patches(name):
    """What to set in `mlx.core`, so that the device seems to be this chip."""
    return {
        "default_device": lambda: mx.Device(mx.gpu),
        "device_info": lambda *_: {"device_name": name, "max_recommended_working_set_size": 11 * 2**30},
    }


def report_as_chip():
    """If the variable names a chip. Child processes inherit it. Metal's rules hold in any case."""
    if name := os.environ.get(VARIABLE):
        vars(mx).update(patches(name))
    attend, value_and_grad, grad = mx.fast.scaled_dot_product_attention, mx.value_and_grad, mx.grad

    def attend_as_metal(queries, keys, values, *, mask=None, **options):
        if _gradients_in_progress and queries.shape[2] <= 8 and not isinstance(mask, mx.array):
            raise ValueError(f"[scaled_dot_product_attention] {NO_LOGSUMEXP}")
        return attend(queries, keys, values, mask=mask, **options)

    mx.fast.scaled_dot_product_attention = attend_as_metal
    mx.vjp = _as_gradient(mx.vjp)
    mx.value_and_grad = lambda *given, **named: _as_gradient(value_and_grad(*given, **named))
    mx.grad = lambda *given, **named: _as_gradient(grad(*given, **named))


def _as_gradient(function):
    @wraps(function)
    def run(*given, **named):
        _gradients_in_progress.append(function)
        try:
            return function(*given, **named)
        finally:
            _gradients_in_progress.pop()

    return run
