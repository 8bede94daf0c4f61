"""Encoded images on disk, shared by epochs and runs."""

import json
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_stable import console, ownership, storage
from mlx_stable.models.precision import DTYPES

_SUFFIX = ".features"
_ENTRY = re.compile("[0-9a-f]{32}" + re.escape(_SUFFIX))
_FREE_SPACE_RESERVE = 2 * 10**9
"""Left free for checkpoints and the system."""
_CHECKSUM_LENGTH = 32


@dataclass(frozen=True)
class StoredFeatures:
    """Features as NumPy, which a worker may hand to another thread. bfloat16 travels as raw bits."""

    bits: np.ndarray
    dtype: str

    @classmethod
    def of(cls, features: mx.array) -> "StoredFeatures":
        dtype = next(name for name, dtype in DTYPES.items() if dtype == features.dtype)
        return cls(np.array(features.view(mx.uint8)), dtype)

    def to_device(self) -> mx.array:
        return mx.array(self.bits).view(DTYPES[self.dtype])


class FeatureCache:
    """An entry is a checksum, a line of JSON and the raw values. Any thread may read; one writes.

    When it is full, entries that this run has not used make room, oldest first. Entries that it has used
    stay: evicting those would rewrite the whole cache every epoch for few hits.
    """

    def __init__(self, folder: Path, capacity_bytes: float) -> None:
        self._folder, self._capacity = folder, capacity_bytes
        self.is_accepting = True
        self._evictable: list[tuple[int, int, Path]] = []
        with suppress(OSError):  # `write` reports a folder that cannot be used.
            for path in folder.iterdir():
                with suppress(OSError):
                    status = path.stat()
                    if _ENTRY.fullmatch(path.name):
                        self._evictable.append((status.st_mtime_ns, status.st_size, path))
                    elif path.suffix == storage.PARTIAL_SUFFIX and status.st_mtime < time.time() - 3600:
                        ownership.remove([path])
        self._evictable.sort(reverse=True)
        self._size = sum(size for _, size, _ in self._evictable)
        self._make_room(0)

    def read(self, key: str) -> StoredFeatures | None:
        """None when the entry is absent or damaged."""
        path = self._folder / (key + _SUFFIX)
        try:
            with path.open("rb") as file:
                checksum, body = file.read(_CHECKSUM_LENGTH), file.read()
        except OSError:
            return None
        if checksum != storage.digest(body).encode():
            return None
        values_start = body.index(b"\n") + 1
        header = json.loads(body[:values_start])
        if header["key"] != key:
            return None
        with suppress(OSError):
            os.utime(path)
        return StoredFeatures(
            np.frombuffer(body, np.uint8, offset=values_start).reshape(header["shape"]), header["dtype"]
        )

    def write(self, key: str, features: StoredFeatures) -> None:
        if not self.is_accepting:
            return
        header = json.dumps({"key": key, "shape": features.bits.shape, "dtype": features.dtype})
        body = header.encode() + b"\n" + features.bits.tobytes()
        size = len(body) + _CHECKSUM_LENGTH
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if not self._make_room(size):
                self._stop(f"has reached {console.gigabytes(self._capacity)}", "Raise --cache-size-gb")
            elif shutil.disk_usage(self._folder).free < size + _FREE_SPACE_RESERVE:
                self._stop("is on a nearly full disk", "Free some space, or move --cache-dir")
            else:
                # The checksum catches a write lost to a power cut, so there is no need to wait for the disk.
                # Only a damaged entry can hold this name, which is a hash of our own.
                storage.write_atomically(
                    self._folder / (key + _SUFFIX), storage.digest(body).encode() + body, durable=False
                )
                self._size += size
        except OSError as error:
            self._stop(f"cannot be written ({error.strerror})", "Move --cache-dir")

    def _make_room(self, size: int) -> bool:
        while self._size + size > self._capacity and self._evictable:
            modified, freed, path = self._evictable.pop()
            with suppress(FileNotFoundError):
                if path.stat().st_mtime_ns != modified:
                    continue
                ownership.remove([path])
            self._size -= freed
        return self._size + size <= self._capacity

    def _stop(self, cause: str, fix: str) -> None:
        self.is_accepting = False
        console.warn(
            f"The feature cache in {self._folder} {cause}, so further images are encoded on every use. {fix}."
        )
