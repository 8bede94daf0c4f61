"""What the library reports as it works. It prints nothing: listeners show the events, or log them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Message:
    text: str
    kind: Literal["note", "warning", "result"]
    highlights: Sequence[tuple[int, int]] = ()
    """Spans of the text to emphasise."""
    end: str = "\n"


@dataclass(frozen=True)
class ResultTable:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class LogLine:
    """A line for the log of the run, if a run is listening. An update's line has no `event`."""

    event: str | None
    details: dict[str, Any]


@dataclass(eq=False)
class Phase:
    """Work that takes a while, emitted at its start, at each milestone, and at its end. Phases may nest."""

    label: str
    total: int | None
    start: int = 0
    done: int = 0
    status: str = ""
    is_over: bool = False
    started_at: float = field(default_factory=time.monotonic)
    one_off_seconds: float = 0.0
    """Time spent on work that ends when `done` reaches `one_off_until`, such as filling a cache."""
    one_off_until: int = 0

    def advance(self, count: int = 1) -> None:
        self.done += count

    def seconds_left(self) -> float | None:
        if not (self.total and self.start < self.done < self.total):
            return None
        recurring = (time.monotonic() - self.started_at - self.one_off_seconds) * (self.total - self.done)
        one_off = self.one_off_seconds * max(min(self.one_off_until, self.total) - self.done, 0)
        return (recurring + one_off) / (self.done - self.start)


Event = Message | ResultTable | LogLine | Phase
Listener = Callable[[Event], None]

default_listeners: list[Listener] = []
_listeners: ContextVar[Sequence[Listener]] = ContextVar("listeners", default=default_listeners)


@contextmanager
def listening(*listeners: Listener, alone: bool = False) -> Iterator[None]:
    """Send this thread's events to `listeners` too. With `alone`, send them nowhere else."""
    token = _listeners.set([*listeners, *(() if alone else _listeners.get())])
    try:
        yield
    finally:
        _listeners.reset(token)


def emit(event: Event) -> None:
    for listener in _listeners.get():
        listener(event)


def log(event: str, **details: object) -> None:
    emit(LogLine(event, details))


def note(message: str, event: str | None = None, **details: object) -> None:
    """With the name of an `event`, the message goes into the run's log too."""
    if event:
        log(event, message=message, **details)
    emit(Message(message, "note"))


def warn(message: str, event: str | None = None, **details: object) -> None:
    """With the name of an `event`, the message goes into the run's log too."""
    if event:
        log(event, message=message, **details)
    emit(Message(message, "warning"))


def say(result: str) -> None:
    emit(Message(result, "result"))


def table(header: Iterable[str], rows: Iterable[Sequence[object]]) -> None:
    emit(ResultTable(list(header), list(rows)))


@contextmanager
def phase(label: str, total: int | None = None, start: int = 0) -> Iterator[Phase]:
    emit(current := Phase(label, total, start, done=start))
    try:
        yield current
    finally:
        current.is_over = True
        emit(current)


def track(items: Iterable[_Item], label: str, total: int | None = None) -> Iterator[_Item]:
    with phase(label, len(items) if isinstance(items, Sized) else total) as current:
        for item in items:
            yield item
            current.advance()
