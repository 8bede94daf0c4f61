"""Shows every phase that takes a while: a bar on a terminal, and a plain line now and then in a file."""

import math
import threading
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

from mlx_stable import console

FIRST_LINE_SECONDS = 2.0
LINE_SECONDS = 30.0

_Item = TypeVar("_Item")


def _describe(task: Task) -> str:
    done, elapsed = task.completed - task.fields["start"], task.elapsed or 0.0
    if not task.total:
        return f"{_roughly(elapsed)} so far"
    count = (
        f"{task.completed / task.total:.0%}" if task.total > 10**6 else f"{task.completed:,}/{task.total:,}"
    )
    line = count + task.fields["status"]
    if done and task.completed < task.total:
        once, first_pass = task.fields["once"], min(task.fields["first_pass"], task.total)
        left = (elapsed - once) * (task.total - task.completed) + once * max(first_pass - task.completed, 0)
        return f"{line}  {_roughly(left / done)} left"
    return line


def _roughly(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 120 else console.duration(seconds)


class _Figures(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(_describe(task))


_COLUMNS = (TextColumn("{task.description}", markup=False), BarColumn(bar_width=20), _Figures())
_bars = Progress(*_COLUMNS, console=console.stderr, transient=True, redirect_stdout=False)


class Phase:
    def __init__(self, label: str, total: int | None, start: int) -> None:
        self.id = _bars.add_task(label, total=total, completed=start, start=True, status="")
        self._task = _bars.tasks[-1]
        self._task.fields.update(start=start, once=0.0, first_pass=0)
        self._printed: float | None = None

    def advance(self, count: int = 1, status: str = "") -> None:
        _bars.update(self.id, advance=count, status=status and f"  {status}")

    def spent_once(self, seconds: float, first_pass: int) -> None:
        """Time on work that stops when the count reaches `first_pass`, such as filling a cache."""
        self._task.fields.update(once=self._task.fields["once"] + seconds, first_pass=first_pass)

    def print_line(self) -> None:
        """For a log file. A terminal has the bar. No count is printed twice."""
        if not console.stderr.is_terminal and not (
            self._task.total and self._printed == self._task.completed
        ):
            self._printed = self._task.completed
            console.note(f"{self._task.description} {_describe(self._task)}")


@contextmanager
def phase(label: str, total: int | None = None, start: int = 0) -> Iterator[Phase]:
    """With a `total`, it shows the time left. Phases may nest."""
    current, finished = Phase(label, total, start), threading.Event()

    def print_lines() -> None:
        delay = FIRST_LINE_SECONDS
        while not finished.wait(delay):
            if _bars.task_ids[-1] == current.id:
                current.print_line()
            delay = LINE_SECONDS

    (printer := threading.Thread(target=print_lines, daemon=True)).start()
    try:
        with _bars if console.stderr.is_terminal and len(_bars.tasks) == 1 else nullcontext():
            yield current
    finally:
        finished.set()
        printer.join()
        _bars.remove_task(current.id)


def track(items: Iterable[_Item], label: str, total: int | None = None) -> Iterator[_Item]:
    with phase(label, len(items) if isinstance(items, Sized) else total) as current:
        for item in items:
            yield item
            current.advance()
