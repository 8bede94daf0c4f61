"""The machine around a run: its launcher, signals and sleep. It imports no MLX."""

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

from mlx_stable.core.errors import Interrupted, stopping_signals


def launched_rank() -> int | None:
    """This process's rank, if mlx.launch started it."""
    rank = os.environ.get("MLX_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", ""))
    return int(rank) if rank.isdigit() else None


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
        # Bypass the console, which the interrupted code may be using.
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
    """Keep a Mac from idle sleep. The display may still turn off. `caffeinate` ends with this process."""
    program = shutil.which("caffeinate") if sys.platform == "darwin" else None
    helper = subprocess.Popen([program, "-i", "-w", str(os.getpid())]) if program else None
    try:
        yield
    finally:
        if helper:
            helper.terminate()
            helper.wait()
