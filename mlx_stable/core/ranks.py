"""Data parallelism over mlx.distributed. With one process, every method is a plain pass-through."""

import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_stable.core.device_errors import is_out_of_memory
from mlx_stable.core.errors import InputError
from mlx_stable.core.host import launched_rank
from mlx_stable.core.options import TrainingOptions

_ADVICE = "Start the same command again with --resume."


class ProcessGroup:
    def __init__(self, timeout: float = TrainingOptions.peer_timeout, alone: bool = False) -> None:
        """With `alone`, this process is the only rank even if mlx.launch started it."""
        self._timeout = timeout
        self.rank, self.size = 0, 1
        self._last_action: Callable[[], object] = object
        if launched_rank() is not None and not alone:
            try:
                group = mx.distributed.init()
            except RuntimeError as error:
                raise InputError(f"Cannot reach the other ranks ({error}). Check the hosts.") from error
            self.rank, self.size = group.rank(), group.size()

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def own_batches(self, rows: Sequence[int], batch_size: int) -> list[list[int]]:
        """This rank's part of each global batch. Parts are contiguous, to keep an image's rows together."""
        batches = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
        parts = (np.array_split(batch, self.size)[self.rank] for batch in batches)
        return [part.tolist() for part in parts if len(part)]

    @contextmanager
    def before_giving_up(self, last_action: Callable[[], object]) -> Iterator[None]:
        """`last_action` runs if another rank goes silent, since the process then exits without unwinding."""
        self._last_action = last_action
        try:
            yield
        finally:
            self._last_action = object

    def all_sum(self, values: dict[str, mx.array]) -> dict[str, mx.array]:
        """Float32 sums over the ranks, in one message. Every rank gets the very same bits."""
        if self.size == 1:
            return values
        names = sorted(values)
        local = mx.concatenate([values[name].astype(mx.float32).flatten() for name in names])
        total = self._wait_for(mx.distributed.all_sum(local))
        pieces = mx.split(total, np.cumsum([values[name].size for name in names])[:-1].tolist())
        return {name: piece.reshape(values[name].shape) for name, piece in zip(names, pieces, strict=True)}

    def all_gather(self, part: mx.array) -> mx.array:
        return part if self.size == 1 else self._wait_for(mx.distributed.all_gather(part))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = int(self._wait_for(mx.distributed.all_gather(mx.array([len(text)]))).max())
        padded = mx.array(np.frombuffer(text.ljust(longest), np.uint8))
        texts = self._wait_for(mx.distributed.all_gather(padded[None]))
        return [json.loads(line.tobytes()) for line in np.array(texts)]

    def from_leader(self, values: dict[str, mx.array]) -> dict[str, mx.array]:
        own = values if self.is_leader else {name: mx.zeros_like(v) for name, v in values.items()}
        return self.all_sum(own)

    def _wait_for(self, result: mx.array) -> mx.array:
        # A machine that loses power closes no connection, and a collective cannot be interrupted.
        watchdog = threading.Timer(self._timeout, self._give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            mx.eval(result)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"Rank {self.rank} lost another rank ({error}). {_ADVICE}") from error
        finally:
            watchdog.cancel()
        return result

    def _give_up(self) -> None:
        cause = f"Rank {self.rank} waited {self._timeout:g} s for another rank (--peer-timeout)"
        try:
            self._last_action()
            os.write(2, f"Error: {cause}. {_ADVICE}\n".encode())
        finally:
            os._exit(2)
