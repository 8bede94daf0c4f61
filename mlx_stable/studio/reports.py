"""Results that take the model a while. Each is made once in the background, and kept in a file."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlx_stable.core import storage
from mlx_stable.core.errors import Cancelled, InputError
from mlx_stable.studio.answer_file import writing
from mlx_stable.studio.background import failure_of
from mlx_stable.studio.errors import Conflict
from mlx_stable.studio.grid import Json
from mlx_stable.studio.model import MUST_WAIT, Model

FORMAT_VERSION = 1


class Report(NamedTuple):
    status: str
    message: str = ""
    content: Json | None = None


class Reports:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._making: set[Path] = set()
        self._failures: dict[tuple[Path, str], str] = {}

    def retry(self) -> None:
        self._failures.clear()

    def get(self, path: Path, basis: str, make: Callable[[], Json], doing: str) -> Report:
        """The report at `path`. `basis` is a hash of what it depends on, and `make` is the model's job."""
        with self._lock:
            with suppress(InputError):
                saved = storage.read_json_object(path)
                if (saved.get("format_version"), saved.get("basis")) == (FORMAT_VERSION, basis):
                    return Report("ready", content=saved)
            if failure := self._failures.get((path, basis)):
                return Report("failed", failure)
            if self._model.must_wait:
                return Report("waiting", MUST_WAIT)
            is_new = path not in self._making
            self._making.add(path)

        def job() -> None:
            content = {"format_version": FORMAT_VERSION, "basis": basis, **make()}
            with writing(path.parent):
                path.parent.mkdir(exist_ok=True)
                storage.write_json(path, content)

        def done(future: Future[None]) -> None:
            if error := None if future.cancelled() else future.exception():
                if not isinstance(error, Cancelled | Conflict):
                    self._failures[path, basis] = failure_of(error)
                traceback.clear_frames(error.__traceback__)  # Its frames hold the model.
            self._making.discard(path)

        if is_new:
            self._model.submit(job).add_done_callback(done)
        phase = self._model.phase
        return Report(
            "working",
            f"{doing} {phase.label}: {phase.done:,} of {phase.total:,}." if phase and phase.total else doing,
        )
