"""Remembers which images have been checked, with their size and content hash."""

import sqlite3
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlx_stable import console, storage
from mlx_stable.data import images
from mlx_stable.data.example import ImageSource
from mlx_stable.errors import BadRow

_TABLE = "CREATE TABLE IF NOT EXISTS images (key TEXT PRIMARY KEY, digest TEXT, height INT, width INT)"


@dataclass(frozen=True)
class CheckedImage:
    source: ImageSource
    digest: str
    size: tuple[int, int]
    """Height and width, upright."""

    def read(self) -> bytes:
        """The bytes that `digest` describes, so that nothing is ever cached under another content's key."""
        if storage.digest(content := images.read_bytes(self.source)) != self.digest:
            raise self.changed()
        return content

    def changed(self) -> BadRow:
        return BadRow(
            f"{self.source.label} has changed since it was checked. Restore it, or start a new run."
        )


class ImageIndex:
    """Safe to share between threads and runs. It is only a cache, so its own failures are not fatal."""

    def __init__(self, cache_dir: Path) -> None:
        self._lock = threading.Lock()
        path = cache_dir / f"images-v{images.DECODER_VERSION}.sqlite"
        try:
            cache_dir.mkdir(parents=True, exist_ok=True)
            self._database = _connect(path)
        except (OSError, sqlite3.Error) as error:
            console.warn(
                f"Cannot use {path} ({error}), so every image is checked anew. "
                "Delete it, or move --cache-dir."
            )
            self._database = _connect(":memory:")

    def check(self, source: ImageSource) -> CheckedImage:
        key = _key(source)
        with self._lock, suppress(sqlite3.Error):
            query = "SELECT digest, height, width FROM images WHERE key = ?"
            if known := self._database.execute(query, (key,)).fetchone():
                return CheckedImage(source, known[0], known[1:])
        content = images.read_bytes(source)
        image = CheckedImage(source, storage.digest(content), images.verified_size(content, source.label))
        with self._lock, suppress(sqlite3.Error):
            self._database.execute(
                "REPLACE INTO images VALUES (?, ?, ?, ?)", (key, image.digest, *image.size)
            )
        return image


def _connect(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    with suppress(sqlite3.OperationalError):  # Another run may be making the same switch.
        database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = NORMAL")
    database.execute(_TABLE)
    return database


def _key(source: ImageSource) -> str:
    if isinstance(source.content, bytes):
        return storage.digest(source.content)
    try:
        status = source.content.stat()
    except OSError as error:
        raise images.unreadable(source, error) from error
    # The change time moves on every write, even one that puts the modification time back.
    return storage.digest_values(
        str(source.content.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )
