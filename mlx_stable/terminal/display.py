"""Turns events into text and progress bars. Results go to standard output, and all else to standard error."""

import math
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mlx_stable.core.events import Event, Message, Phase, ResultTable
from mlx_stable.core.host import launched_rank
from mlx_stable.core.wording import duration, printable

FIRST_LINE_SECONDS = 2.0
LINE_SECONDS = 30.0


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
        file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=bool(launched_rank())
    )


stderr, stdout = _console("stderr"), _console("stdout")


def show(event: Event) -> None:
    """Users' text is never read as markup, and cannot drive the terminal."""
    if isinstance(event, Message):
        _show_message(event)
    elif isinstance(event, ResultTable):
        grid = Table(box=None, pad_edge=False)
        for title in event.header:
            grid.add_column(printable(title), overflow="fold")
        for row in event.rows:
            grid.add_row(*(printable(str(cell)) for cell in row))
        stdout.print(grid, soft_wrap=False)
    elif isinstance(event, Phase):
        _progress.update(event)


def _show_message(message: Message) -> None:
    is_warning = message.kind == "warning"
    text = Text(printable("Warning: " * is_warning + message.text), "yellow" if is_warning else "")
    for start, end in message.highlights:
        text.stylize("bold green", start, end)
    (stdout if message.kind == "result" else stderr).print(text, end=message.end)


def describe(phase: Phase) -> str:
    if not phase.total:
        return f"{_roughly(time.monotonic() - phase.started_at)} so far"
    count = f"{phase.done / phase.total:.0%}" if phase.total > 10**6 else f"{phase.done:,}/{phase.total:,}"
    left = "" if (seconds := phase.seconds_left()) is None else f"{_roughly(seconds)} left"
    return "  ".join(filter(None, [count, phase.status, left]))


def _roughly(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 120 else duration(seconds)


class _Progress:
    """The phases that are under way: as bars on a terminal, and as a plain line now and then in a file."""

    def __init__(self) -> None:
        self._ended: dict[Phase, threading.Event] = {}
        self._printed: tuple[Phase, int] | None = None
        self._bars = Live(console=stderr, transient=True, redirect_stdout=False, get_renderable=self._as_bars)

    def update(self, phase: Phase) -> None:
        if phase.is_over:
            self._ended.pop(phase, threading.Event()).set()
            if not self._ended:
                self._bars.stop()
        elif phase in self._ended:
            self._print_line(phase)
        else:
            self._ended[phase] = ended = threading.Event()
            if stderr.is_terminal:
                self._bars.start()
            else:
                threading.Thread(target=self._print_lines, args=(phase, ended), daemon=True).start()

    def _as_bars(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        for phase in list(self._ended):
            grid.add_row(Text(phase.label), ProgressBar(phase.total, phase.done, 20), Text(describe(phase)))
        return grid

    def _print_lines(self, phase: Phase, ended: threading.Event) -> None:
        delay = FIRST_LINE_SECONDS
        while not ended.wait(delay):
            if list(self._ended)[-1:] == [phase]:
                self._print_line(phase)
            delay = LINE_SECONDS

    def _print_line(self, phase: Phase) -> None:
        """Print a phase's progress to a file, unless the same count was just printed."""
        if not (stderr.is_terminal or (phase.total and self._printed == (phase, phase.done))):
            self._printed = phase, phase.done
            stderr.print(printable(f"{phase.label} {describe(phase)}"))


_progress = _Progress()
