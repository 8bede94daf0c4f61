"""The output folder: who may write to it, and its log."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlx_stable import storage
from mlx_stable.adapters import files
from mlx_stable.errors import InputError

RUN_FILE = "run.json"
LOG_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"
CHECKPOINTS = "checkpoints"
# Checkpoints first: if removal is cut short, none may outlive the run.json that describes them.
_OWN_ENTRIES = (CHECKPOINTS, files.WEIGHTS_FILE, files.CONFIG_FILE, LOG_FILE, REPORT_FILE, RUN_FILE)
_DERIVED = ("tensorboard/events.out.tfevents.*", "eval/predictions.jsonl", f"eval/{REPORT_FILE}")
"""These would be taken for the next run's."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def holds_a_run(self) -> bool:
        return any((self.path / name).exists() for name in _OWN_ENTRIES)

    def clear(self) -> None:
        """Remove what a run wrote, and nothing else that the user keeps here."""
        derived = [path for pattern in _DERIVED for path in self.path.glob(pattern)] * self.holds_a_run
        for entry in [
            *derived,
            *(self.path / name for name in _OWN_ENTRIES),
            *self.path.glob(f".*{storage.PARTIAL_SUFFIX}"),
        ]:
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)

    def log(self, record: dict[str, Any]) -> None:
        with self.writing(), (self.path / LOG_FILE).open("a") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def read_log(self) -> list[dict[str, Any]]:
        """Without a last line that a kill cut short."""
        records = []
        with suppress(OSError, ValueError), (self.path / LOG_FILE).open() as file:
            for line in file:
                records.append(json.loads(line))
        return records

    def sync_log(self) -> int:
        """Put the log on disk, and return its length."""
        with (self.path / LOG_FILE).open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def cut_log(self, length: int) -> None:
        """Forget updates that came after the checkpoint being resumed, as they will be made again."""
        os.truncate(self.path / LOG_FILE, min(length, self.sync_log()))

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror or error}. Any earlier checkpoint is intact. "
                "Make room, then pass --resume."
            ) from error


@contextmanager
def claim(path: Path) -> Iterator[RunFolder]:
    """Hold the folder against other runs. The system drops the lock however this process ends."""
    is_new = not os.path.lexists(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            f"Cannot use {path} as the output folder: {error.strerror}. Choose another --output-path."
        ) from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_new = False
            raise InputError(
                f"Another run is using {path}. Wait for it, or choose another --output-path."
            ) from None
        yield RunFolder(path)
    finally:
        if is_new:
            with suppress(OSError):  # Succeeds only if the run was refused before it wrote anything.
                path.rmdir()
        os.close(descriptor)
