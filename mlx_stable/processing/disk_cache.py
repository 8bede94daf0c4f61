"""A folder of entries with a size limit, shared by epochs and runs."""

import json
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_stable.core import ownership, storage
from mlx_stable.core.wording import gigabytes

_FREE_SPACE_RESERVE = 2 * 10**9
"""Disk space left for checkpoints and the system."""
_CHECKSUM_LENGTH = 32


class DiskCache:
    """An entry is a checksum, a line of JSON and the raw values. Any thread may read; one writes.

    A full cache evicts the entries that this run has not used, oldest first. Evicting used entries would
    rewrite the whole cache every epoch for few hits.
    """

    def __init__(self, folder: Path, capacity_bytes: float, suffix: str) -> None:
        self.folder, self._suffix = folder, suffix
        self._capacity = capacity_bytes
        self._evictable: list[tuple[int, int, Path]] = []
        with suppress(OSError):  # `write_entry` reports a folder that cannot be used.
            for path in folder.iterdir():
                with suppress(OSError):
                    status = path.stat()
                    if re.fullmatch("[0-9a-f]{32}" + re.escape(suffix), path.name):
                        self._evictable.append((status.st_mtime_ns, status.st_size, path))
                    elif path.suffix == storage.PARTIAL_SUFFIX and status.st_mtime < time.time() - 3600:
                        ownership.remove([path])
        self._evictable.sort(reverse=True)
        self._size = sum(size for _, size, _ in self._evictable)
        self._make_room(0)

    def room(self) -> float:
        """The most bytes that this run could keep in the cache."""
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            return min(self._capacity, self._size + shutil.disk_usage(self.folder).free - _FREE_SPACE_RESERVE)
        return 0

    def entry_bytes(self, key: str) -> int:
        """0 for an entry that is absent."""
        with suppress(OSError):
            return (self.folder / (key + self._suffix)).stat().st_size
        return 0

    def read_entry(self, key: str) -> tuple[dict[str, Any], memoryview] | None:
        """None when the entry is absent or damaged."""
        path = self.folder / (key + self._suffix)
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
        return header, memoryview(body)[values_start:]

    def write_entry(self, key: str, header: dict[str, Any], *values: bytes) -> tuple[str, str] | None:
        """Returns why the entry could not be kept, and the fix. None if it was kept."""
        body = b"".join([json.dumps({"key": key} | header).encode(), b"\n", *values])
        size = len(body) + _CHECKSUM_LENGTH
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not self._make_room(size):
                return f"has reached {gigabytes(self._capacity)}", "Raise --cache-size-gb"
            if shutil.disk_usage(self.folder).free < size + _FREE_SPACE_RESERVE:
                return "is on a nearly full disk", "Free some space, or move --cache-dir"
            # The checksum catches a write lost to a power cut, so there is no need to wait for the disk.
            # The name is our own hash, so only an earlier entry can be overwritten.
            content = storage.digest(body).encode() + body
            storage.write_atomically(self.folder / (key + self._suffix), content, durable=False)
        except OSError as error:
            return f"cannot be written ({error.strerror})", "Move --cache-dir"
        self._size += size
        return None

    def _make_room(self, size: int) -> bool:
        while self._size + size > self._capacity and self._evictable:
            modified, freed, path = self._evictable.pop()
            with suppress(FileNotFoundError):
                if path.stat().st_mtime_ns != modified:
                    continue
                ownership.remove([path])
            self._size -= freed
        return self._size + size <= self._capacity
