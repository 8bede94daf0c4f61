"""Checkpoints: a folder each, whole or absent. Each is also an adapter that mlx-vlm can load."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import safetensors.numpy

from mlx_stable import console, storage
from mlx_stable.adapters import files
from mlx_stable.adapters.lora import Adapter
from mlx_stable.errors import InputError
from mlx_stable.training.state import Progress, State

FORMAT_VERSION = 1
_STATE_FILE = "state.json"
_OPTIMIZER_FILE = "optimizer.safetensors"
_CHECKED_FILES = (files.WEIGHTS_FILE, _OPTIMIZER_FILE)


@dataclass
class Checkpoints:
    folder: Path
    adapter: Adapter
    provenance: dict[str, Any]
    keep: int

    def save(self, state: State, log_bytes: int) -> None:
        """`log_bytes` is the length of metrics.jsonl at this point, to which a resume cuts it back."""
        self.folder.mkdir(exist_ok=True)
        final = self.folder / f"step-{state.progress.position:07d}"
        partial = self.folder / storage.PARTIAL_SUFFIX
        self._clear_partial()
        try:
            partial.mkdir()
            files.save_adapter(partial, self.adapter, state.parameters.weights, self.provenance)
            vectors = {
                name: np.array(vector) for name, vector in state.vectors().items() if name != "weights"
            }
            storage.write_atomically(partial / _OPTIMIZER_FILE, safetensors.numpy.save(vectors))
            checksum = storage.digest_files(partial / name for name in _CHECKED_FILES)
            header = {"format_version": FORMAT_VERSION, "checksum": checksum, "log_bytes": log_bytes}
            storage.write_json(partial / _STATE_FILE, header | {"progress": asdict(state.progress)})
            storage.sync(partial)
            if not final.exists():  # The same position always holds the same state.
                partial.rename(final)
            storage.sync(self.folder)
        finally:
            self._clear_partial()
        for old in self._saved()[: -self.keep]:
            self._remove(old)

    def load_latest(self) -> tuple[State, int] | None:
        """The newest sound checkpoint, with its `log_bytes`."""
        damaged: list[Path] = []
        for path in reversed(self._saved()):
            if (loaded := self._load(path)) is not None:
                for newer in damaged:
                    console.warn(f"{newer} is damaged, so the run resumes from {path.name}.")
                    self._remove(newer)
                return loaded
            damaged.append(path)
        if damaged:
            raise InputError(f"Every checkpoint in {self.folder} is damaged. Start again with --overwrite.")
        return None

    def _load(self, path: Path) -> tuple[State, int] | None:
        try:
            header = storage.read_json_object(path / _STATE_FILE)
        except InputError:
            return None
        storage.require_known_format(path / _STATE_FILE, header, FORMAT_VERSION)
        try:
            if header["checksum"] != storage.digest_files(path / name for name in _CHECKED_FILES):
                return None
            progress, log_bytes = Progress(**header["progress"]), int(header["log_bytes"])
        except (OSError, KeyError, TypeError):
            return None
        vectors = {
            name: mx.array(vector)
            for name, vector in safetensors.numpy.load_file(path / _OPTIMIZER_FILE).items()
        }
        return State.of(vectors | {"weights": files.read_weights(path, self.adapter)}, progress), log_bytes

    def _saved(self) -> list[Path]:
        return sorted(self.folder.glob("step-" + "[0-9]" * 7))

    def _remove(self, path: Path) -> None:
        # Renamed first, so that a kill cannot leave half of it under a checkpoint's name.
        self._clear_partial()
        path.rename(self.folder / storage.PARTIAL_SUFFIX)
        self._clear_partial()

    def _clear_partial(self) -> None:
        shutil.rmtree(self.folder / storage.PARTIAL_SUFFIX, ignore_errors=True)
