"""Finds the adapters that the arguments name."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mlx_stable.adapters.base import SavedWeights
from mlx_stable.adapters.files import CONFIG_FILE
from mlx_stable.adapters.full_weights import SavedModel
from mlx_stable.adapters.inherit import open_saved, with_adapter
from mlx_stable.core import events, ownership, storage
from mlx_stable.core.errors import InputError
from mlx_stable.processing.earlier_run import read_run
from mlx_stable.training.checkpointing import checkpoints, manifest
from mlx_stable.training.checkpointing.run_folder import RUN_FILE

_SWEEP_FILE = "sweep.json"
_TRIALS = "sweep"


@dataclass(frozen=True)
class Candidate:
    name: str
    """A short name for tables and sentences, which no other candidate has."""
    path: str
    """The path or Hub id, as --adapter-path takes it."""
    saved: SavedWeights

    @cached_property
    def run(self) -> dict[str, Any] | None:
        """The run.json of the adapter's run, if the adapter is still in that run's folder."""
        if run := read_run(self.saved):
            storage.require_known_format(self.run_path / RUN_FILE, run, manifest.FORMAT_VERSION)
        return run

    @property
    def run_path(self) -> Path:
        return self._folder.parents[1] if self._folder.parent.name == checkpoints.FOLDER else self._folder

    @property
    def checkpoint_step(self) -> int | None:
        """The update that a checkpoint was saved after. None for any other adapter."""
        if self.run_path == self._folder or not (state := self._folder / "state.json").exists():
            return None
        return storage.read_json_object(state).get("progress", {}).get("step")

    @property
    def trial(self) -> dict[str, Any]:
        """The adapter's entry in its sweep's record. Empty if it is no trial."""
        path = self._folder.parent.with_name(_SWEEP_FILE) if self._folder.parent.name == _TRIALS else None
        trials = storage.read_json_object(path)["trials"] if path and ownership.is_ours(path) else []
        return next((one for one in trials if f"trial-{one['number']:02d}" == self._folder.name), {})

    @property
    def _folder(self) -> Path:
        return self.saved.path.parent.resolve()


def find(names: Sequence[str]) -> list[Candidate]:
    """The adapters in the order of `names`. A folder's adapters are in the order of their own names."""
    by_file = dict[Path, tuple[str, SavedWeights]]()
    for path in (path for name in names for path in _adapters_in(name, is_alone=len(names) == 1)):
        saved = open_saved(with_adapter({"adapter_path": path})["adapter_path"])
        if not saved.path.is_file():
            raise InputError(f"{saved.path} is missing. Restore it, or use an adapter from checkpoints/.")
        if (file := saved.path.parent.resolve() / saved.path.name) in by_file:
            events.note(f"{path} is given twice, and counts once.")
        by_file.setdefault(file, (path, saved))
    paths = [path for path, _ in by_file.values()]
    if len(paths) < 2:
        raise InputError(
            f"There is only one adapter, {paths[0]}. Name another, or score this one with mlx-stable eval."
        )
    return [Candidate(name, *one) for name, one in zip(_short_names(paths), by_file.values(), strict=True)]


def _adapters_in(name: str, is_alone: bool) -> list[str]:
    """A sweep stands for its trials when it is alone or unfinished, and otherwise for its winner."""
    if not (path := Path(name).expanduser()).is_dir():
        if path.is_file() and path.suffix != ".safetensors":
            raise InputError(f"{name} is no adapter. If it is the data, put --dataset before it.")
        return [name]
    is_sweep = (path / _SWEEP_FILE).is_file() and (path / _TRIALS).is_dir()
    if _is_adapter(path) and not (is_sweep and is_alone):
        if is_sweep:
            events.note(f"{path} stands for its sweep's winner. {path / _TRIALS} would name all the trials.")
        return [str(path)]
    if (path / "config.json").exists():
        raise InputError(
            f"{name} is a whole model. Name the run that it came from, or score it with mlx-stable eval."
        )
    if (path / RUN_FILE).exists() and not is_sweep:
        raise InputError(f"The run in {name} has saved no adapter yet. Let it go on, or pass it --resume.")
    found = []
    for inner in _folders_in(path / _TRIALS if is_sweep else path):
        if _is_adapter(inner):
            found.append(str(inner))
        elif any((inner / file).exists() for file in (RUN_FILE, _SWEEP_FILE, "config.json")):
            events.warn(f"{inner} has no adapter of its own, so it is left out.")
    if not found:
        raise InputError(
            f"{name} holds no adapter: neither it nor a folder in it has an {CONFIG_FILE}. "
            "If it is the data, put --dataset before it."
        )
    return found


def _is_adapter(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() or SavedModel.find(folder) is not None


def _folders_in(path: Path) -> list[Path]:
    try:
        return sorted(one for one in path.iterdir() if one.is_dir() and not one.name.startswith("."))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _short_names(paths: Sequence[str]) -> list[str]:
    """Each path's shortest ending that no other path has."""
    parts = [Path(os.path.normpath(Path(path).absolute())).parts for path in paths]

    def shortest(own: tuple[str, ...]) -> str:
        endings = (own[-count:] for count in range(1, len(own)))
        unique = (end for end in endings if sum(other[-len(end) :] == end for other in parts) == 1)
        return str(Path(*next(unique, own)))

    return list(map(shortest, parts))


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
