"""Adapter folders. Ours are in mlx-vlm's and mlx-lm's format; theirs and PEFT's can be read."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import safetensors.numpy
from mlx.utils import tree_flatten

from mlx_stable import ownership, storage
from mlx_stable.adapters import peft
from mlx_stable.adapters.lora import LINEARS, Adapter, LoraSpec
from mlx_stable.adapters.whole import WholeWeights, version
from mlx_stable.errors import InputError, UnstableTrainingError
from mlx_stable.models import names
from mlx_stable.models.base import Model
from mlx_stable.models.cpu_products import dense_weight
from mlx_stable.models.precision import is_experts
from mlx_stable.options import StrPath

FORMAT_VERSION = 1
WEIGHTS_FILE = "adapters.safetensors"
CONFIG_FILE = "adapter_config.json"
SETTINGS_FILE = "training_settings.json"
"""In an export, whose other files have no place for the prompt."""
EXPORTED_KEYS = {
    **dict.fromkeys(["preprocessing", "usual_prompt", "task", "data_history"], dict),
    **{"answer_limit": int, "base_fingerprint": str},
}
"""What an export keeps of its adapter's config, with each value's type."""
_WRONG_MODEL = "Load the adapter with the model that it was trained on."


def save_adapter(folder: Path, adapter: Adapter, weights: mx.array, provenance: dict[str, Any]) -> None:
    """`provenance` goes into the config. No work goes to the device, which may be what has failed."""
    if not np.isfinite(vector := np.array(weights)).all():
        raise UnstableTrainingError(f"The adapter has non-finite weights, so it was not written to {folder}.")
    spec = adapter.spec
    config = {
        "format_version": FORMAT_VERSION,
        "fine_tune_type": "dora" if spec.dora else "lora",
        "num_layers": -1,
        "lora_parameters": {
            "rank": spec.rank,
            "scale": spec.scale,
            "dropout": spec.dropout,
            "keys": spec.targets,
        },
        "lora_alpha": spec.alpha,
        "use_rslora": spec.rslora,
        "whole_weights": spec.whole,
    }
    ownership.require_replaceable([folder / WEIGHTS_FILE])
    if (folder / WEIGHTS_FILE).exists() and SavedAdapter.open(folder).spec.targets != spec.targets:
        # An earlier release named these layers otherwise. Beside the new config, its file would not be ours.
        ownership.remove([folder / WEIGHTS_FILE])
    ownership.write(folder / CONFIG_FILE, storage.json_bytes(config | provenance))
    ownership.write(
        folder / WEIGHTS_FILE, safetensors.numpy.save(adapter.matrices(vector), {"format": "mlx"})
    )


def describe_whole(adapter: Adapter) -> dict[str, Any]:
    kind = {"format_version": FORMAT_VERSION, "fine_tune_type": "full", "use_rslora": False}
    return kind | {"whole_weights": adapter.spec.whole}


def read_whole_record(folder: Path) -> dict[str, Any] | None:
    """What a model that full fine-tuning wrote says of its origin."""
    record = storage.read_json_object(path) if (path := folder / SETTINGS_FILE).is_file() else {}
    if record.get("fine_tune_type") != "full":
        return None
    storage.require_known_format(path, record, FORMAT_VERSION)
    if not (isinstance(record.get("whole_weights"), list) and isinstance(record.get("step"), int)):
        raise InputError(f"{path} is damaged. Restore the file.")
    return record


@dataclass(frozen=True)
class SavedAdapter:
    weights_path: Path
    config: dict[str, Any]
    spec: LoraSpec
    """Without the modules, which only a model can name."""

    @classmethod
    def open(cls, name: StrPath) -> "SavedAdapter":
        """`name` is the adapter's folder, or a weights file in it."""
        path = Path(name).expanduser()
        if not path.exists():
            raise InputError(f"The adapter {name} does not exist. Check the path.")
        if not (path / CONFIG_FILE).exists() and (record := read_whole_record(path)):
            spec = LoraSpec(1, 1.0, 0.0, (), whole=tuple(map(str, record["whole_weights"])))
            return cls(path / ownership.EXPORT_MANIFEST, record, spec)  # That file has the weights' hashes.
        config_path = (path if path.is_dir() else path.parent) / CONFIG_FILE
        config = storage.read_json_object(config_path)
        if "format_version" in config:
            storage.require_known_format(config_path, config, FORMAT_VERSION)
        if is_peft := _is_peft(config):
            config = read_settings(config_path.parent) | config
        try:
            spec = peft.read_spec(config, config_path) if is_peft else _read_spec(config, config_path)
            is_valid = spec.rank > 0 and math.isfinite(spec.alpha) and 0 <= spec.dropout < 1
            is_valid &= all(
                isinstance(config.get(key, {}), dict) for key in ("preprocessing", "base_quantization")
            )
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, OverflowError):
            is_valid = False
        if not is_valid:
            raise InputError(f"{config_path} needs a positive rank and a finite scale. Restore the file.")
        weights = path / (peft.WEIGHTS_FILE if is_peft else WEIGHTS_FILE) if path.is_dir() else path
        return cls(weights, config, spec)

    @property
    def is_peft(self) -> bool:
        return _is_peft(self.config)

    @property
    def is_whole(self) -> bool:
        return self.config.get("fine_tune_type") == "full"

    @property
    def quantization(self) -> dict[str, Any]:
        """How the base model was quantized as it was loaded for training."""
        return self.config.get("base_quantization", {})

    @property
    def settings(self) -> dict[str, Any]:
        """The data options that training used."""
        return {name: value for name, value in self.config.get("preprocessing", {}).items() if value}

    def attach(self, model: Model) -> Adapter:
        """Put the adapter on `model`."""
        if self.is_whole:
            if model.quantized_at_load:
                raise InputError("To quantize a fully fine-tuned model, give it as --model-path alone.")
            weights = WholeWeights(model, self.spec.whole)
            weights.is_saved_in(self.weights_path.parent, self.config["step"])
            weights.install(version(self.config["step"]))
            return weights
        tensors = self._tensors(model)
        ends = (f"{model.head_path}.", f"{model.decoder_path}.embed_tokens.")
        if any(name.startswith(ends) for name in tensors):
            model.untie_head()
        modules = dict(model.module.named_modules())
        for name in [name for name in tensors if name.endswith(peft.BASE_COPY)]:
            head = modules.get(name.removesuffix(peft.BASE_COPY))
            model.weights.run(
                [head] if head else [], partial(self._require_base_copy, name, tensors.pop(name), head)
            )
        parameters = dict(tree_flatten(model.module.parameters()))
        targets = {name.rpartition(".")[0] for name in tensors if name.endswith((".lora_a", ".lora_b"))}
        if "format_version" in self.config:  # Our own config lists what must be there.
            targets = {names.to_mlx(type(model), name) for name in self.spec.targets}
        whole = self.spec.whole or tuple(sorted(name for name in tensors if name in parameters))
        experts = {
            name for name in targets if model.layers and not self.spec.dora and is_experts(modules.get(name))
        }
        absent = [name for name in sorted(targets - experts) if not isinstance(modules.get(name), LINEARS)]
        if absent := absent + [name for name in whole if name not in parameters]:
            raise InputError(
                f"{self.weights_path} adapts {absent[0]}, which is no linear layer of this model. "
                f"{_WRONG_MODEL}"
            )
        if not targets:
            raise InputError(f"{self.weights_path} has no LoRA matrices. Choose a LoRA or DoRA adapter.")
        adapter = Adapter(
            model.module, replace(self.spec, targets=tuple(sorted(targets)), whole=whole), model.weights
        )
        adapter.install(_joined(self.weights_path, tensors, adapter))
        return adapter

    def _require_base_copy(self, name: str, copy: np.ndarray, module: nn.Module | None) -> None:
        if isinstance(module, LINEARS) and (own := np.array(dense_weight(module))).shape == copy.shape:
            rounding = 0.2 if "scales" in module else 0.01
            if np.linalg.norm(own - copy) <= rounding * np.linalg.norm(copy):
                return
        raise InputError(
            f"{self.weights_path}: {name} is not the weight of a linear layer of this model. "
            "Merge the adapter with PEFT, and use the merged model."
        )

    def _tensors(self, model: Model) -> dict[str, np.ndarray]:
        tensors = _read(self.weights_path)
        if self.is_peft:
            renamed = {names.to_mlx(type(model), name): v for name, v in peft.from_peft(tensors).items()}
            return {name: value + model.weight_offset(name) for name, value in renamed.items()}
        # mlx-vlm's older adapters call the matrices A and B.
        return {
            names.to_mlx(type(model), re.sub(r"\.([AB])$", lambda m: f".lora_{m[1].lower()}", name)): value
            for name, value in tensors.items()
        }


def read_settings(folder: Path) -> dict[str, Any]:
    """What an export keeps of its adapter's config."""
    saved = storage.read_json_object(path) if (path := folder / SETTINGS_FILE).exists() else {}
    if saved:
        storage.require_known_format(path, saved, FORMAT_VERSION)
    return {key: saved[key] for key, kind in EXPORTED_KEYS.items() if isinstance(saved.get(key), kind)}


def _is_peft(config: dict[str, Any]) -> bool:
    # Some MLX trainers write PEFT's key into an MLX adapter.
    return "peft_type" in config and "lora_parameters" not in config


def read_weights(folder: Path, adapter: Adapter) -> mx.array:
    """The weights that `save_adapter` wrote for this same adapter."""
    # A text model that an earlier release ran in mlx-vlm's tree had this prefix there.
    matrices = {
        name if name in adapter.shapes else name.removeprefix("language_model."): matrix
        for name, matrix in _read(folder / WEIGHTS_FILE).items()
    }
    return _joined(folder / WEIGHTS_FILE, matrices, adapter)


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        loaded: Any = mx.load(str(path), format="safetensors")
        return {name: np.array(matrix.astype(mx.float32)) for name, matrix in loaded.items()}
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Restore it, or use one from checkpoints/."
        ) from error


def _joined(path: Path, matrices: dict[str, np.ndarray], adapter: Adapter) -> mx.array:
    """Every tensor must be finite and have its place, and none may be missing."""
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
        raise InputError(f"{path}: {name} {fault}. {_WRONG_MODEL}")
    return adapter.join(matrices)


def _read_spec(config: dict[str, Any], path: Path) -> LoraSpec:
    kind = config.get("fine_tune_type", "lora")
    if kind not in ("lora", "dora"):
        raise InputError(f"{path} is a {kind!r} adapter. Only 'lora' and 'dora' can be loaded.")
    if "lora_parameters" not in config:  # mlx-vlm's older layout.
        return LoraSpec(
            int(config["rank"]), float(config.get("alpha", 0.1)), float(config.get("dropout", 0)), ()
        )
    saved = config["lora_parameters"]
    rank, scale, rslora = int(saved["rank"]), float(saved["scale"]), bool(config.get("use_rslora"))
    # The scale is what every reader uses, so it wins over an alpha that disagrees.
    alpha = scale * (math.sqrt(rank) if rslora else rank)
    alpha = config["lora_alpha"] if math.isclose(config.get("lora_alpha", math.nan), alpha) else alpha
    targets, whole = (
        tuple(map(str, keys or ())) for keys in (saved.get("keys"), config.get("whole_weights"))
    )
    return LoraSpec(rank, alpha, float(saved.get("dropout", 0)), targets, kind == "dora", rslora, whole)
