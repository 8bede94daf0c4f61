"""Which files of a folder hold its weights, and what their tensors are called. No tensor is read."""

import re
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mlx_stable.core import storage


def find(folder: Path) -> list[Path]:
    files = [folder / name for name in sorted(set(_index(folder).values()))]
    # Converted models often keep the index of the model that they came from.
    if files and all(file.exists() for file in files):
        return files
    return sorted(folder.glob("model*.safetensors"))


def tensor_names(folder: Path) -> set[str]:
    """The tensors' names. While a file is absent or damaged they come from the index, if any."""
    files = find(folder)
    totals = (re.search(r"-of-(\d+)$", file.stem) for file in files)
    if files and all(int(total[1]) <= len(files) for total in totals if total):
        with suppress(OSError, SafetensorError):
            return {name for file in files for name in _names_in(file)}
    return set(_index(folder))


def _index(folder: Path) -> dict[str, str]:
    index = folder / "model.safetensors.index.json"
    return storage.read_json_object(index).get("weight_map", {}) if index.exists() else {}


def _names_in(file: Path) -> list[str]:
    with safe_open(file, "numpy") as tensors:
        return tensors.keys()
