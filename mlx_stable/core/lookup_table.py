"""A cache of small values by key, in SQLite. A database error is never fatal."""

import sqlite3
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_stable.core import events


class LookupTable:
    """A table is safe to share between threads and runs."""

    def __init__(self, path: Path | None, name: str, columns: str, otherwise: str) -> None:
        """With no `path`, the table is in memory. `otherwise` words the cost of an unusable file."""
        self._lock, self._name = threading.Lock(), name
        table = f"CREATE TABLE IF NOT EXISTS {name} (key TEXT PRIMARY KEY, {columns})"
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._database = _connect(path or ":memory:", table)
        except (OSError, sqlite3.Error) as error:
            events.warn(f"Cannot use {path} ({error}), so {otherwise}. Delete it, or move --cache-dir.")
            self._database = _connect(":memory:", table)

    def get(self, key: str) -> tuple[Any, ...] | None:
        with self._lock, suppress(sqlite3.Error):
            found = self._database.execute(f"SELECT * FROM {self._name} WHERE key = ?", (key,)).fetchone()
            return found[1:] if found else None
        return None

    def put(self, key: str, *values: object) -> None:
        statement = f"REPLACE INTO {self._name} VALUES (?{', ?' * len(values)})"
        with self._lock, suppress(sqlite3.Error):
            self._database.execute(statement, (key, *values))


def _connect(path: Path | str, table: str) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    with suppress(sqlite3.OperationalError):  # Another run may be switching to WAL too.
        database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = NORMAL")
    database.execute(table)
    return database
