"""A checkpoint's tensors, as lazy arrays that can be asked for again and again."""

import threading
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_stable.core.errors import InputError

_streams = threading.local()


class TensorFiles:
    def __init__(self, files: list[Path]) -> None:
        if not hasattr(_streams, "reading"):  # A separate stream lets reading overlap with computing.
            _streams.reading = mx.new_stream(mx.cpu)
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._unused = {file: self._open(file) for file in files}
        self.files = {name: file for file, tensors in self._unused.items() for name in tensors}

    def take(self, name: str) -> mx.array:
        """A lazy array with no other reference, so its memory is freed when the caller drops it."""
        file = self.files[name]
        if name not in self._unused[file]:
            self._unused[file] = self._open(file)
        return self._unused[file].pop(name)

    def _open(self, file: Path) -> dict[str, mx.array]:
        try:
            status = file.stat()
            stamp = status.st_size, status.st_mtime_ns
            tensors: Any = mx.load(str(file), stream=_streams.reading)
        except (RuntimeError, ValueError, OSError) as error:
            raise InputError(f"Cannot read {file} ({error}). Restore it, or download it again.") from error
        if self._stamps.setdefault(file, stamp) != stamp:
            raise InputError(f"{file} has changed while its weights were in use. Restore it.")
        return tensors
