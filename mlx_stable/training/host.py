"""The machine around a run: signals, sleep, and MLX's buffer cache."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType

import mlx.core as mx

from mlx_stable import console
from mlx_stable.errors import Interrupted, stopping_signals
from mlx_stable.models import device_errors
from mlx_stable.models.precision import on_cpu

_MIN_BUFFER_CACHE = 256 * 2**20


@dataclass
class StopRequest:
    number: int | None = None


@contextmanager
def deferring_signals() -> Iterator[StopRequest]:
    """Note the first Ctrl-C, SIGTERM or hang-up, so that the loop can save. A second Ctrl-C stops at once."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return

    def handle(number: int, _: FrameType | None) -> None:
        if request.number == number == signal.SIGINT:
            raise Interrupted(number, "The last checkpoint is intact.")
        request.number = number
        # Not through the console, which the interrupted code may be in the middle of using.
        with suppress(OSError):
            os.write(2, b"\nSaving after this update. Ctrl-C again stops without saving.\n")

    previous = {number: signal.signal(number, handle) for number in stopping_signals()}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def staying_awake() -> Iterator[None]:
    """Keep a Mac from idle sleep. The display may still turn off, and the helper dies with this process."""
    program = shutil.which("caffeinate") if sys.platform == "darwin" else None
    helper = subprocess.Popen([program, "-i", "-w", str(os.getpid())]) if program else None
    try:
        yield
    finally:
        if helper:
            helper.terminate()
            helper.wait()


def advise_of_the_watchdog() -> None:
    if sys.platform == "darwin" and not on_cpu():
        console.note(device_errors.WATCHDOG_ADVICE)


@contextmanager
def wiring(size: int) -> Iterator[None]:
    """Keep up to `size` bytes from being paged out.

    Raising this limit has been tied to kernel panics, so only --wired-memory asks for it.
    """
    if size and not mx.metal.is_available():
        console.warn("--wired-memory has no effect here: only macOS wires a GPU's memory.")
    if not (size and mx.metal.is_available()):
        yield
        return
    previous = mx.set_wired_limit(min(size, int(mx.device_info()["max_recommended_working_set_size"])))
    try:
        yield
    finally:
        mx.synchronize()
        mx.set_wired_limit(previous)


@contextmanager
def limiting_buffers(spare: int = 0) -> Iterator[None]:
    """Bound the buffers that MLX keeps for reuse, which otherwise grow with each new shape."""
    previous = mx.set_cache_limit(max(spare, _MIN_BUFFER_CACHE))
    mx.reset_peak_memory()
    try:
        with device_errors.explained():
            yield
    finally:
        mx.set_cache_limit(previous)
