"""The hidden file beside `predict`'s output: every row as it was written, with the photo that it is about.

The output alone cannot say which cells the user has changed, or which photo and settings gave an answer.
An entry is added before its row is written, and earlier entries stay. So after a kill, or after the user
saves an older copy of the output, each row still finds its own entry.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mlx_stable.core import storage
from mlx_stable.core.errors import InputError
from mlx_stable.data.values import as_json, parse_json

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Subject:
    """What a row is about, as hashes. A part that is not known is None."""

    place: str | None = None
    """A hash of the photos' real paths, so it does not depend on how the input spells them."""
    photos: str | None = None
    question: str | None = None


@dataclass(frozen=True)
class Entry:
    cells: dict[str, Any]
    subject: Subject
    settings: str | None = None
    """A hash of all else that the answer depends on. None while the row waits for an answer."""
    cut_at: int = 0
    """The limit on tokens, if the answer reached it."""
    author: str = "predict"
    """One of "predict", "user" (the answer is the user's for good) and "unknown" (from release 0.2.0)."""


class Ledger:
    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f".{output.name}.json")
        self.entries: list[Entry] = []
        self.header: dict[str, Any] = {}
        """Version 2 has `review_column`. Version 1 had only `settings`, and no entries.

        Version 2 may also have `figure_columns` and `item_fields`. A later line can amend the header.
        """

    def load(self) -> None:
        first, *lines = self.path.read_bytes().splitlines() or [b""]
        with suppress(ValueError):
            self.header = header if isinstance(header := json.loads(first), dict) else {}
        if first and not self.header.keys() & {"settings", "review_column"}:
            raise InputError(f"{self.path} is in the way. Move it, or choose another --output-path.")
        if self.header:
            storage.require_known_format(self.path, self.header, FORMAT_VERSION)
        for line in lines:
            with suppress(ValueError, TypeError, KeyError):  # A kill may have cut a line short.
                saved = parse_json(line.decode())
                if "header" in saved:
                    self.header |= saved["header"]
                    continue
                saved |= {"subject": Subject(**saved["subject"]), "cut_at": int(saved["cut_at"])}
                self.entries.append(Entry(**saved))

    @property
    def is_version_1(self) -> bool:
        return self.header.get("format_version") == 1

    def start_again(self, header: dict[str, Any], entries: Iterable[Entry]) -> None:
        self.header = {"format_version": FORMAT_VERSION} | header
        self.entries = []
        self.path.write_text(json.dumps(self.header))  # Not atomic: the lock is held on this file.
        self.add(entries)

    def amend(self, header: dict[str, Any]) -> None:
        """Change the header by adding a line, so that a kill cannot cost the entries."""
        if changes := {key: value for key, value in header.items() if value != self.header.get(key, {})}:
            self.header |= changes
            self._append([{"header": changes}])

    def add(self, entries: Iterable[Entry]) -> None:
        self.entries += (added := list(entries))
        self._append(map(asdict, added))

    def _append(self, lines: Iterable[dict[str, Any]]) -> None:
        with self.path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.writelines(f"\n{as_json(line, 'a cell')}" for line in lines)
