"""A person's latest changes, for undo and redo. They are on disk, so they outlast a restart."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mlx_stable.core import storage
from mlx_stable.studio.entries import FORMAT_VERSION, Entry, encoded

HISTORY_FILE = ".studio-undo.jsonl"
_MOST_STEPS = 100


@dataclass(frozen=True)
class Step:
    title: str
    before: Mapping[str, Entry]
    after: Mapping[str, Entry]

    @cached_property
    def line(self) -> bytes:
        sides = ({key: entry.to_json() for key, entry in side.items()} for side in (self.before, self.after))
        return encoded([self.title, *sides])

    @classmethod
    def from_line(cls, line: bytes) -> "Step":
        title, *sides = json.loads(line)
        return cls(title, *({key: Entry.from_json(one) for key, one in side.items()} for side in sides))


class History:
    """The answers never depend on this file, so one that cannot be read or written is passed over."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / HISTORY_FILE
        self._steps: list[Step] = []
        self._done = 0
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            first, *lines = self._path.read_bytes().splitlines()
            if (heading := json.loads(first))["format_version"] == FORMAT_VERSION:
                self._steps = list(map(Step.from_line, lines))
                self._done = min(heading["done"], len(self._steps))

    @property
    def to_undo(self) -> Step | None:
        return self._steps[self._done - 1] if self._done else None

    @property
    def to_redo(self) -> Step | None:
        return self._steps[self._done] if self._done < len(self._steps) else None

    def add(self, step: Step) -> None:
        self._steps = [*self._steps[: self._done], step][-_MOST_STEPS:]
        self.move(len(self._steps) - self._done)

    def clear(self) -> None:
        self._steps = []
        self.move(-self._done)

    def move(self, steps: int) -> None:
        self._done += steps
        heading = encoded({"format_version": FORMAT_VERSION, "done": self._done})
        with suppress(OSError):
            storage.write_atomically(self._path, [heading, *(one.line for one in self._steps)], durable=False)
