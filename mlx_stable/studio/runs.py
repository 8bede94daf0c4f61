"""Runs of `lora --auto`. Each is a process of its own, and all that is known of it is in its folder."""

import fcntl
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from mlx_stable.adapters.files import CONFIG_FILE, WEIGHTS_FILE
from mlx_stable.core import command_line, storage
from mlx_stable.core.errors import InputError
from mlx_stable.studio.answer_file import ANSWERS_FILE, writing
from mlx_stable.studio.errors import Conflict, NotFound
from mlx_stable.studio.kinds import Kind

FORMAT_VERSION = 1
RUNS_FOLDER = "runs"
LAUNCH_FILE = "launch.json"
PRINTED_FILE = "printed.log"
"""The command's messages. The process holds a lock on this file, which tells that it lives."""
RESULT_FILE = "result.json"
"""What the command's --json printed."""
_NAME = re.compile(r"run-([0-9]{3,6})")


@dataclass(frozen=True)
class Launch:
    """How the studio started a run."""

    options: dict[str, Any]
    kind: str
    photos: int
    started: str
    pid: int | None = None
    is_stopped: bool = False
    """Whether a person has asked the latest process to stop."""
    format_version: int = FORMAT_VERSION


def arguments(dataset: Path, output: Path, options: Mapping[str, Any]) -> list[str]:
    words = [word for name, value in options.items() for word in command_line.words(name, value)]
    return ["lora", str(dataset), "--auto", *words, "--output-path", str(output)]


def spelled(words: Sequence[object]) -> str:
    return shlex.join(["mlx-stable", *map(str, words)])


@dataclass(frozen=True)
class Run:
    path: Path
    launch: Launch

    @classmethod
    def open(cls, path: Path) -> "Run":
        saved = storage.read_json_object(path / LAUNCH_FILE)
        storage.require_known_format(path / LAUNCH_FILE, saved, FORMAT_VERSION)
        return cls(path, Launch(**{name: saved[name] for name in Launch.__dataclass_fields__}))

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def dataset(self) -> Path:
        """The confirmed answers as they were at the start. A run can resume only on the same rows."""
        return self.path / ANSWERS_FILE

    @property
    def arguments(self) -> list[str]:
        return arguments(self.dataset, self.path, self.launch.options)

    @property
    def is_live(self) -> bool:
        try:
            with (self.path / PRINTED_FILE).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @property
    def has_adapter(self) -> bool:
        return all((self.path / name).is_file() for name in (WEIGHTS_FILE, CONFIG_FILE)) and not self.is_live

    @property
    def result(self) -> dict[str, Any]:
        """Empty while the command runs, and if it was killed."""
        with suppress(InputError):
            return storage.read_json_object(self.path / RESULT_FILE)
        return {}

    def amended(self, **changes: Any) -> "Run":
        launch = replace(self.launch, **changes)
        with writing(self.path):
            storage.write_json(self.path / LAUNCH_FILE, asdict(launch))
        return Run(self.path, launch)

    def spawn(self, *further: str) -> "Run":
        """Start the command in a session of its own, which no signal from the terminal reaches."""
        run = self.amended(pid=None, is_stopped=False)
        with (
            writing(self.path),
            (self.path / PRINTED_FILE).open("ab") as printed,
            (self.path / RESULT_FILE).open("wb") as result,
        ):
            fcntl.flock(printed, fcntl.LOCK_EX)  # The process inherits the lock, and any exit releases it.
            process = subprocess.Popen(
                [sys.executable, "-m", "mlx_stable", *self.arguments, *further, "--json"],
                stdin=subprocess.DEVNULL,
                stdout=result,
                stderr=printed,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()
        return run.amended(pid=process.pid)

    def stop(self) -> "Run":
        """`lora` saves a checkpoint at the first signal, and exits."""
        if not (self.is_live and self.launch.pid):
            raise Conflict(f"{self.name} is not running.")
        if self.launch.is_stopped:
            return self
        run = self.amended(is_stopped=True)
        with suppress(psutil.Error):
            process = psutil.Process(self.launch.pid)
            if "lora" in process.cmdline():  # The number of a process that has ended may be given anew.
                process.send_signal(signal.SIGTERM)
        return run


class Runs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / RUNS_FOLDER

    def _numbered(self) -> dict[int, Path]:
        names = os.listdir(self._folder) if self._folder.is_dir() else []  # noqa: PTH208
        return {int(match[1]): self._folder / match[0] for match in map(_NAME.fullmatch, names) if match}

    def all(self) -> list[Run]:
        """The runs that the studio started, the newest first."""
        found = []
        for _, path in sorted(self._numbered().items(), reverse=True):
            with suppress(InputError, KeyError):
                found.append(Run.open(path))
        return found

    def named(self, name: str) -> Run:
        if (run := next((run for run in self.all() if run.name == name), None)) is None:
            raise NotFound("There is no such run. Reload the page.")
        return run

    def live(self) -> Run | None:
        return next((run for run in self.all() if run.is_live), None)

    def usable(self, kind: Kind | None) -> list[Run]:
        """The runs whose adapters give this kind of answer."""
        return [run for run in self.all() if kind and run.launch.kind == kind.name and run.has_adapter]

    def latest(self, kind: Kind | None) -> Run | None:
        return next(iter(self.usable(kind)), None)

    def chosen(self, name: str | None, kind: Kind | None) -> Run | None:
        """The named run, which must have an adapter, or else the latest that has one."""
        if not name:
            return self.latest(kind)
        if (run := self.named(name)) not in self.usable(kind):
            raise Conflict(f"{run.name} has no adapter for these answers yet. Choose another run.")
        return run

    @property
    def next_path(self) -> Path:
        return self._folder / f"run-{max(self._numbered(), default=0) + 1:03}"

    def start(self, rows: Sequence[bytes], options: dict[str, Any], kind: Kind) -> Run:
        started = datetime.now().astimezone().isoformat(timespec="seconds")
        run = Run(self.next_path, Launch(options, kind.name, len(rows), started))
        with writing(self._folder):
            run.path.mkdir(parents=True)
            storage.write_atomically(run.dataset, rows)
        return run.spawn()
