"""Adapter folders in mlx-vlm's format."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import safetensors.numpy

from mlx_stable import storage
from mlx_stable.adapters.lora import Adapter, LoraSpec
from mlx_stable.errors import InputError, UnstableTrainingError

FORMAT_VERSION = 1
WEIGHTS_FILE = "adapters.safetensors"
CONFIG_FILE = "adapter_config.json"


def save_adapter(folder: Path, adapter: Adapter, weights: mx.array, provenance: dict[str, Any]) -> None:
    """`provenance` goes into the config: the base model and the image settings that training used."""
    if not mx.isfinite(weights).all():
        raise UnstableTrainingError(f"The adapter has non-finite weights, so it was not written to {folder}.")
    spec = adapter.spec
    config = {
        "format_version": FORMAT_VERSION,
        "fine_tune_type": "lora",
        "num_layers": -1,
        "lora_parameters": {
            "rank": spec.rank,
            "scale": spec.scale,
            "dropout": spec.dropout,
            "keys": spec.targets,
        },
    }
    storage.write_json(folder / CONFIG_FILE, config | provenance)
    matrices = {name: np.array(matrix) for name, matrix in adapter.split(weights).items()}
    storage.write_atomically(folder / WEIGHTS_FILE, safetensors.numpy.save(matrices, {"format": "mlx"}))


def load_adapter(model: nn.Module, folder: Path) -> Adapter:
    """Attach a saved adapter to a model."""
    adapter = Adapter(model, _read_spec(model, folder / CONFIG_FILE))
    adapter.install(read_weights(folder, adapter))
    return adapter


def read_weights(folder: Path, adapter: Adapter) -> mx.array:
    """A saved adapter's weights. Every tensor must be finite and have its place, and none may be missing."""
    path = folder / WEIGHTS_FILE
    try:
        loaded: Any = mx.load(str(path))
        matrices = {name: np.array(matrix.astype(mx.float32)) for name, matrix in loaded.items()}
    except (RuntimeError, ValueError) as error:
        raise InputError(f"Cannot read {path} ({error}). Use an adapter from checkpoints/.") from error
    for name in sorted(matrices.keys() | adapter.shapes.keys()):
        if name not in matrices:
            fault = "is missing"
        elif name not in adapter.shapes:
            fault = "matches no adapted layer"
        elif matrices[name].shape != adapter.shapes[name]:
            fault = f"is {matrices[name].shape}, but this model needs {adapter.shapes[name]}"
        elif not np.isfinite(matrices[name]).all():
            raise InputError(
                f"{path}: {name} has non-finite values. Use an earlier checkpoint, or train again."
            )
        else:
            continue
        raise InputError(f"{path}: {name} {fault}. Load the adapter with the model that it was trained on.")
    return adapter.join(matrices)


def _read_spec(model: nn.Module, path: Path) -> LoraSpec:
    config = storage.read_json_object(path)
    if "format_version" in config:
        storage.require_known_format(path, config, FORMAT_VERSION)
    if config.get("fine_tune_type", "lora") != "lora":
        raise InputError(f"{path} is a {config['fine_tune_type']!r} adapter. Only 'lora' can be loaded.")
    try:
        saved = config["lora_parameters"]
        targets = tuple(map(str, saved["keys"]))
        spec = LoraSpec(int(saved["rank"]), float(saved["scale"]), float(saved.get("dropout", 0)), targets)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} needs lora_parameters with rank, scale and keys.") from error
    if spec.rank < 1 or not np.isfinite(spec.scale) or not targets:
        raise InputError(f"{path} needs a positive rank, a finite scale and at least one key.")
    modules = dict(model.named_modules())
    for name in targets:
        if not isinstance(modules.get(name), nn.Linear | nn.QuantizedLinear):
            raise InputError(
                f"{path} adapts {name}, which this model does not have. "
                "Load the adapter with the model that it was trained on."
            )
    return spec
