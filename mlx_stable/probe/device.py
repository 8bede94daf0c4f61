"""Measures the device's peak speed, and samples the GPU utilization that macOS reports."""

import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import mlx.core as mx

from mlx_stable.models.precision import on_cpu

_LARGEST_SIDE = 4096
_ENOUGH_SECONDS = 0.05


def matmul_peak(dtype: mx.Dtype) -> float:
    """FLOP/s on square matrices, grown until one product takes long enough to time."""
    side = 128
    while True:
        matrix = mx.random.normal((side, side), key=mx.random.key(0)).astype(dtype)
        mx.eval(matrix)
        times = []
        for _ in range(4):
            started = time.perf_counter()
            mx.eval(matrix @ matrix)
            times.append(time.perf_counter() - started)
        if min(times) > _ENOUGH_SECONDS or side == _LARGEST_SIDE:
            return 2 * side**3 / min(times)
        side *= 2


def parse_gpu_utilization(ioreg_output: str) -> float | None:
    match = re.search(r'"Device Utilization %"\s*=\s*(\d+)', ioreg_output)
    return int(match[1]) / 100 if match else None


@contextmanager
def sampling_gpu() -> Iterator[list[float]]:
    """Yields a list that gains the whole GPU's utilization twice a second, if macOS reports it."""
    samples: list[float] = []
    program, done = None if on_cpu() else shutil.which("ioreg"), threading.Event()

    def sample() -> None:
        while program and not done.wait(0.5):
            with suppress(OSError, subprocess.SubprocessError):
                command = [program, "-r", "-d", "1", "-w", "0", "-c", "IOAccelerator"]
                output = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout
                if (share := parse_gpu_utilization(output)) is not None:
                    samples.append(share)

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
