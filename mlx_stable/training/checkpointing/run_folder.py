"""The output folder: who may write to it, and its log."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from mlx_stable.adapters import files
from mlx_stable.adapters.record import read_settings
from mlx_stable.core import ownership, storage
from mlx_stable.core.errors import InputError
from mlx_stable.training.checkpointing import checkpoints

RUN_FILE = "run.json"
LOG_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"
_OWN_FILES = (files.WEIGHTS_FILE, files.CONFIG_FILE, LOG_FILE, REPORT_FILE, *ownership.FITTED_FILES, RUN_FILE)
_DERIVED = ("tensorboard/events.out.tfevents.*", "eval/predictions.jsonl", f"eval/{REPORT_FILE}")
"""Files derived from a run. Left behind, they would pass for the next run's."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def holds_a_run(self) -> bool:
        own = (self.path / name for name in _OWN_FILES)
        return any(map(ownership.is_ours, own)) or bool(checkpoints.saved(self.path / checkpoints.FOLDER))

    def clear(self) -> None:
        """Remove what a run wrote, and nothing else that the user keeps here."""
        if self.holds_a_run:
            ownership.remove(path for pattern in _DERIVED for path in self.path.glob(pattern))
        if self.holds_a_run and "step" in read_settings(self.path):  # The run left a model here.
            manifest = self.path / ownership.EXPORT_MANIFEST
            ownership.remove([*filter(ownership.is_exported, self.path.iterdir()), manifest])
        # Checkpoints first: if removal is cut short, none may outlive the run.json that describes them.
        checkpoints.remove_all(self.path / checkpoints.FOLDER)
        ownership.remove(self.path / name for name in _OWN_FILES)
        ownership.remove_scratch(self.path)

    def log(self, record: dict[str, Any]) -> None:
        with self.writing(), (self.path / LOG_FILE).open("a") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def read_log(self) -> list[dict[str, Any]]:
        """The log's records, without a last line that a kill cut short."""
        records = []
        with suppress(OSError, ValueError), (self.path / LOG_FILE).open() as file:
            for line in file:
                records.append(json.loads(line))
        return records

    def sync_log(self) -> int:
        """Put the log on disk, and return its length."""
        with (self.path / LOG_FILE).open("ab") as file:
            storage.flush_to_disk(file.fileno())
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
    """Lock the folder against other runs. Any exit releases the lock."""
    is_new = not os.path.lexists(path)
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(storage.locked(path))
        except BlockingIOError:
            raise InputError(
                f"Another run is using {path}. Wait for it, or choose another --output-path."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot use {path} as the output folder: {error.strerror}. Choose another --output-path."
            ) from error
        if is_new:  # A refused run leaves no empty folder behind.
            stack.callback(ownership.remove_if_empty, path)
        ownership.require_replaceable(path / name for name in _OWN_FILES)
        checkpoints.require_replaceable(path / checkpoints.FOLDER)
        yield RunFolder(path)
