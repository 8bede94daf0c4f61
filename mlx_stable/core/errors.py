"""Failures that a user can act on. Commands print them without a traceback."""

import signal
from dataclasses import dataclass


class InputError(ValueError):
    """The options, data, model or output folder cannot be used. Exit status 2."""


class UnstableTrainingError(RuntimeError):
    """Training could not stay finite. Exit status 3."""


class Cancelled(Exception):
    """Another thread has asked a session to stop answering."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the command. Exit status 128 plus its number."""

    def __init__(self, number: int, detail: str = "") -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {detail}".strip())
        self.number = number


def stopping_signals() -> list[signal.Signals]:
    """The signals that stop a command. SIGHUP is left out when ignored, as under `nohup`."""
    heeds_hangup = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if heeds_hangup else [])]


class BadRow(InputError):
    """The cause and fix for one row, raised where the file and row are not known."""


class UnwantedRow(BadRow):
    """A valid row that the data marks as not to be learned. It is left out, with a warning."""


class UnusableData(InputError):
    """Rows have problems, or a folder cannot be read as rows."""


@dataclass(frozen=True)
class Problem:
    """A finding about the data. `row` counts from 1, and is None for a whole file."""

    file: str
    row: int | None
    message: str

    def __str__(self) -> str:
        place = self.file if self.row is None else f"{self.file}, row {self.row}"
        return f"{place}: {self.message}"
