"""Checkpoints: one folder each, written atomically."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_stable.adapters.record import TrainingRecord
from mlx_stable.core import events, ownership, storage
from mlx_stable.core.errors import InputError
from mlx_stable.training.checkpointing.state import Progress, State

FORMAT_VERSION = 2
FOLDER = "checkpoints"
_STATE_FILE = "state.json"
OPTIMIZER_FILE = "optimizer.safetensors"


@dataclass
class Checkpoints(ABC):
    """A subclass says how the state of its kind of training is written and read."""

    run_path: Path
    record: TrainingRecord
    keep: int

    @abstractmethod
    def write_state(self, folder: Path, state: State) -> None: ...

    @abstractmethod
    def checksummed_files(self, folder: Path) -> list[Path]: ...

    @abstractmethod
    def restore(self, folder: Path | None, state: State) -> State:
        """Every rank calls this, with the run's progress in `state`. Only rank 0 has the `folder`."""

    @abstractmethod
    def save_result(self, weights: Any) -> None:
        """Write the run's adapter or model into its folder."""

    def help_write(self) -> None:  # noqa: B027 - only state that is spread over the ranks needs it
        """The other ranks call this while rank 0 writes a checkpoint."""

    def take_up_result(self, state: State, is_resumed: bool) -> None:  # noqa: B027
        """Called on rank 0 before training, to look at any result that is in the folder already."""

    @property
    def can_save_alone(self) -> bool:
        """Whether a checkpoint can be written after a failure, when the other ranks may be gone."""
        return True

    def save(self, state: State, log_bytes: int) -> None:
        """`log_bytes` is the length of metrics.jsonl at this point, to which a resume cuts it back."""
        (folder := self.run_path / FOLDER).mkdir(exist_ok=True)
        _empty(partial := folder / ownership.CHECKPOINT_STAGING)
        try:
            partial.mkdir(exist_ok=True)
            self.write_state(partial, state)
            checksum = storage.digest_files(self.checksummed_files(partial))
            header = {"format_version": state.progress.format_version, "checksum": checksum}
            content = storage.json_bytes(
                header | {"log_bytes": log_bytes, "progress": state.progress.to_json()}
            )
            ownership.write(partial / _STATE_FILE, content)
            storage.sync(partial)
            _publish(partial, folder / f"step-{state.progress.position:07d}")
            storage.sync(folder)
        finally:
            _empty(partial)
        for old in saved(folder)[: -self.keep]:
            _remove(old)

    def latest(self) -> tuple[Path, Progress, int] | None:
        """The newest sound checkpoint, with its progress and its `log_bytes`."""
        damaged: list[Path] = []
        for path in reversed(saved(self.run_path / FOLDER)):
            if found := self._verified(path):
                for newer in damaged:
                    events.warn(f"{newer} is damaged, so the run resumes from {path.name}.")
                    _remove(newer)
                return path, *found
            damaged.append(path)
        if damaged:
            raise InputError(
                f"Every checkpoint in {damaged[0].parent} is damaged. Start again with --overwrite."
            )
        return None

    def _verified(self, path: Path) -> tuple[Progress, int] | None:
        try:
            header = storage.read_json_object(path / _STATE_FILE)
        except InputError:
            return None
        storage.require_known_format(path / _STATE_FILE, header, FORMAT_VERSION)
        with suppress(OSError, KeyError, TypeError):
            if header["checksum"] == storage.digest_files(self.checksummed_files(path)):
                return Progress(**header["progress"]), int(header["log_bytes"])
        return None


def saved(folder: Path) -> list[Path]:
    """Our checkpoints, oldest first."""
    return [path for path in _numbered(folder) if any(map(ownership.is_ours, _files(path)))]


def require_replaceable(folder: Path) -> None:
    """Refuse files that are in a checkpoint's way now, before hours of training."""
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
    """state.json, which marks completeness, is first. The config, which proves ownership, is last."""
    *usual, config = (checkpoint / name for name in ownership.CHECKPOINT_FILES)
    return [*usual, *sorted(checkpoint.glob(ownership.CHECKPOINT_TENSORS)), config]


def _holds_only_ours(checkpoint: Path) -> bool:
    return not checkpoint.is_symlink() and all(map(ownership.is_ours, checkpoint.iterdir()))


def _publish(partial: Path, final: Path) -> None:
    if not final.exists() and _holds_only_ours(partial):
        partial.rename(final)
    elif not ownership.is_ours(final / _STATE_FILE):  # Our state.json means these weights are saved.
        # Leave the user's files in place, and add ours singly, state.json last.
        ownership.require_replaceable(_files(final))
        final.mkdir(exist_ok=True)
        for file in filter(Path.exists, reversed(_files(partial))):
            ownership.write(final / file.name, file.read_bytes())


def _remove(checkpoint: Path) -> None:
    partial = checkpoint.with_name(ownership.CHECKPOINT_STAGING)
    _empty(partial)
    # Rename first, so that a kill cannot leave half a checkpoint under its usual name.
    can_move = _holds_only_ours(checkpoint) and not partial.exists()
    _empty(checkpoint.rename(partial) if can_move else checkpoint)


def _empty(checkpoint: Path) -> None:
    ownership.remove(_files(checkpoint))
    ownership.remove_scratch(checkpoint)
    ownership.remove_if_empty(checkpoint)
