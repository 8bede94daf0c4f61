"""What can be learned of the run that made an adapter: its options, and the rows that it used."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from mlx_stable.adapters.base import SavedWeights
from mlx_stable.adapters.inherit import open_saved
from mlx_stable.adapters.record import TrainingRecord
from mlx_stable.core import config, events, ownership, storage
from mlx_stable.core.config import Options
from mlx_stable.core.errors import InputError
from mlx_stable.core.options import StrPath
from mlx_stable.data.history import DataHistory
from mlx_stable.models.folder import ModelFolder

ValidateAgain = Callable[[Options, date], tuple[dict[str, str], DataHistory]]
"""Gives the fingerprints and the data history that a run with these options would have."""


def read_run(adapter: SavedWeights) -> dict[str, Any] | None:
    """The run.json of the adapter's run, for an adapter that is still in its folder or checkpoints."""
    folder = adapter.path.parent.resolve()
    path = (folder.parent.parent if folder.parent.name == "checkpoints" else folder) / "run.json"
    if "format_version" not in adapter.config or not ownership.is_ours(path):
        return None
    return storage.read_json_object(path)


def run_options(run: dict[str, Any]) -> Options:
    known = {name: value for name, value in run["options"].items() if name in config.FIELDS}
    return Options(**config.gather(known, config.FIELDS), **config.rules_of(run))


def warn_if_base_changed(adapter: SavedWeights, folder: ModelFolder) -> None:
    """Release 0.2.0 kept the base's hash only in run.json."""
    run = read_run(adapter) or {}
    trained_on = adapter.record.base_fingerprint or run.get("fingerprints", {}).get("model")
    if trained_on and trained_on != folder.fingerprint:
        events.warn(
            f"The weights or the config of {folder.name} are not those that the adapter was trained on, so "
            "its answers may be worse. Restore the base model, or check the adapter with mlx-stable eval."
        )


def model_history(folder: ModelFolder | None) -> DataHistory:
    """The data history of a model that we wrote. Empty for any other model."""
    record = folder and TrainingRecord.of_model(folder.path)
    return (record.data_history or DataHistory(is_complete=False)) if record else DataHistory()


def adapter_history(options: Options, validate_again: ValidateAgain) -> DataHistory:
    """The data history of the adapter that `options` name.

    Release 0.1.0 kept no history. The split is then made again, from the run's own data set or the present
    data set, and counts only if its hashes match run.json.
    """
    if options.adapter_path is None:
        return DataHistory()
    adapter = open_saved(options.adapter_path)
    if recorded := adapter.record.data_history:
        return recorded
    if run := read_run(adapter):
        moved = {"dataset": options.dataset, "image_root": options.image_root}
        for change in ({}, moved, moved | {"adapter_path": None}):
            with suppress(InputError, KeyError, ValueError):
                then = replace(run_options(run), all_rows=True, cache_dir=options.cache_dir, **change)
                # A missing path must not be taken for a Hub id.
                has_data = then.dataset is options.dataset or is_on_disk(then)
                if not has_data or _is_same_folder(then.adapter_path, options.adapter_path):
                    continue
                fingerprints, history = validate_again(then, date.fromisoformat(run["date"]))
                if fingerprints.items() <= run["fingerprints"].items():
                    lost_its_start = bool(run["options"]["adapter_path"]) and not then.adapter_path
                    return replace(history, is_complete=history.is_complete and not lost_its_start)
    return DataHistory(is_complete=False)


def is_on_disk(options: Options) -> bool:
    return options.dataset is not None and all(Path(name).exists() for name in options.datasets)


def _is_same_folder(first: StrPath | None, second: StrPath) -> bool:
    return first is not None and Path(first).resolve() == Path(second).expanduser().resolve()
