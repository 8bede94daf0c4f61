"""Checkpoints: a folder each, whole or absent. Each is also an adapter that mlx-vlm can load."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import safetensors.numpy

from mlx_stable import console, ownership, storage
from mlx_stable.adapters import files
from mlx_stable.adapters.lora import Adapter
from mlx_stable.errors import InputError
from mlx_stable.training.checkpointing.state import Progress, State

FORMAT_VERSION = 1
_STATE_FILE = "state.json"
_OPTIMIZER_FILE = "optimizer.safetensors"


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
        partial = self.folder / ownership.CHECKPOINT_STAGING
        _empty(partial)
        try:
            partial.mkdir(exist_ok=True)
            self.write_weights(partial, state)
            vectors = {
                name: np.array(vector) for name, vector in state.vectors().items() if name != "weights"
            }
            ownership.write(partial / _OPTIMIZER_FILE, safetensors.numpy.save(vectors))
            checksum = self._checksum(partial)
            header = {"format_version": FORMAT_VERSION, "checksum": checksum, "log_bytes": log_bytes}
            ownership.write(
                partial / _STATE_FILE, storage.json_bytes(header | {"progress": asdict(state.progress)})
            )
            storage.sync(partial)
            _publish(partial, final)
            storage.sync(self.folder)
        finally:
            _empty(partial)
        for old in saved(self.folder)[: -self.keep]:
            _remove(old)

    @property
    def can_save_alone(self) -> bool:
        """After a failure, when the other ranks may be gone."""
        return True

    def write_weights(self, folder: Path, state: State) -> None:
        files.save_adapter(folder, self.adapter, state.weights, self.provenance)

    def read_weights(self, folder: Path, step: int) -> mx.array:
        return files.read_weights(folder, self.adapter)

    def weight_files(self, folder: Path) -> list[Path]:
        return [folder / files.WEIGHTS_FILE]

    def help_save(self) -> None:
        """What the other ranks do while rank 0 saves."""

    def share(self, state: State) -> None:
        """Give every rank its part of whatever else rank 0 has loaded."""

    def _checksum(self, folder: Path) -> str:
        return storage.digest_files([*self.weight_files(folder), folder / _OPTIMIZER_FILE])

    def load_latest(self) -> tuple[State, int] | None:
        """The newest sound checkpoint, with its `log_bytes`."""
        damaged: list[Path] = []
        for path in reversed(saved(self.folder)):
            if (loaded := self._load(path)) is not None:
                for newer in damaged:
                    console.warn(f"{newer} is damaged, so the run resumes from {path.name}.")
                    _remove(newer)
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
            if header["checksum"] != self._checksum(path):
                return None
            progress, log_bytes = Progress(**header["progress"]), int(header["log_bytes"])
        except (OSError, KeyError, TypeError):
            return None
        vectors = {
            name: mx.array(vector)
            for name, vector in safetensors.numpy.load_file(path / _OPTIMIZER_FILE).items()
        }
        return State.of(vectors | {"weights": self.read_weights(path, progress.step)}, progress), log_bytes


def saved(folder: Path) -> list[Path]:
    """Our checkpoints, oldest first."""
    return [path for path in _numbered(folder) if any(map(ownership.is_ours, _files(path)))]


def require_replaceable(folder: Path) -> None:
    """Checked before the run, which would otherwise meet the obstacle with hours of work in hand."""
    places = [*_numbered(folder), folder / ownership.CHECKPOINT_STAGING]
    ownership.require_replaceable(path for path in [folder, *places] if not path.is_dir())
    ownership.require_replaceable(file for path in places if path.is_dir() for file in _files(path))


def remove_all(folder: Path) -> None:
    for path in saved(folder):
        _remove(path)
    _empty(folder / ownership.CHECKPOINT_STAGING)
    ownership.remove_if_empty(folder)


def _numbered(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 7))


def _files(checkpoint: Path) -> list[Path]:
    """From the one that completes it to the one that vouches for the rest."""
    *usual, config = (checkpoint / name for name in ownership.CHECKPOINT_FILES)
    return [*usual, *sorted(checkpoint.glob(ownership.CHECKPOINT_TENSORS)), config]


def _holds_only_ours(checkpoint: Path) -> bool:
    return not checkpoint.is_symlink() and all(map(ownership.is_ours, checkpoint.iterdir()))


def _publish(partial: Path, final: Path) -> None:
    if not final.exists() and _holds_only_ours(partial):
        partial.rename(final)
    elif not ownership.is_ours(final / _STATE_FILE):  # If it is, it has this position's weights already.
        # The user's files stay where they are. Ours join them singly, with the one that completes it last.
        ownership.require_replaceable(_files(final))
        final.mkdir(exist_ok=True)
        for file in filter(Path.exists, reversed(_files(partial))):
            ownership.write(final / file.name, file.read_bytes())


def _remove(checkpoint: Path) -> None:
    partial = checkpoint.with_name(ownership.CHECKPOINT_STAGING)
    _empty(partial)
    # Renamed first, so that a kill cannot leave half of it under a checkpoint's name.
    can_move = _holds_only_ours(checkpoint) and not partial.exists()
    _empty(checkpoint.rename(partial) if can_move else checkpoint)


def _empty(checkpoint: Path) -> None:
    ownership.remove(_files(checkpoint))
    ownership.remove_scratch(checkpoint)
    ownership.remove_if_empty(checkpoint)
