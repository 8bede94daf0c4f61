"""Messages for people. They go to standard error, and users' text is never read as markup."""

import difflib
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table


def launched_rank() -> int | None:
    """This process's rank, if mlx.launch started it."""
    rank = os.environ.get("MLX_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", ""))
    return int(rank) if rank.isdigit() else None


def is_leader() -> bool:
    return not launched_rank()


class _Stream:
    """A standard stream whose reader may go away, as with `| head` or a closed terminal. The work goes on."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        stream = getattr(sys, self._name)
        # While a progress bar shows, rich puts a proxy here that prints through this very console.
        return getattr(getattr(stream, "rich_proxied_file", stream), attribute)

    def write(self, text: str) -> None:
        encoding = self.encoding or "utf-8"
        try:
            self.__getattr__("write")(text.encode(encoding, "backslashreplace").decode(encoding))
            self.__getattr__("flush")()
        except OSError:
            # The libraries' own messages, and Python's last flush, must not fail either.
            with suppress(OSError), Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())

    def flush(self) -> None:
        self.write("")


def _console(name: str) -> Console:
    stream: Any = _Stream(name)
    return Console(
        file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not is_leader()
    )


stderr, stdout = _console("stderr"), _console("stdout")

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a data set cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def note(message: str) -> None:
    stderr.print(printable(message))


def warn(message: str) -> None:
    stderr.print(printable(f"Warning: {message}"), style="yellow")


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """A result, on standard output."""
    grid = Table(box=None, pad_edge=False)
    for title in header:
        grid.add_column(printable(title), overflow="fold")
    for row in rows:
        grid.add_row(*(printable(str(cell)) for cell in row))
    stdout.print(grid, soft_wrap=False)


def say(message: str) -> None:
    """A result, on standard output."""
    stdout.print(printable(message))


def excerpt(value: object, limit: int = 80) -> str:
    """A value from the user's data, short enough to quote in a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), 1)
    return f" Did you mean {close[0]!r}?" if close else ""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.3g} MB"
