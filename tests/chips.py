"""Reports the device as an Apple chip, while the arithmetic stays MLX's own on this machine.

That takes every branch that a Mac would take: its dtype, its memory budget, and no route meant for a CPU.
"""

import os

import mlx.core as mx

VARIABLE = "MLX_STABLE_TEST_CHIP"


def report_as_chip():
    """If the variable names one. Child processes inherit it."""
    if name := os.environ.get(VARIABLE):
        mx.default_device = lambda: mx.Device(mx.gpu)
        mx.device_info = lambda *_: {"device_name": name, "max_recommended_working_set_size": 11 * 2**30}
