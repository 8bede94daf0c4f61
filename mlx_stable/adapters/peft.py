"""PEFT's adapter format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mlx_stable.adapters.lora import LoraSpec
from mlx_stable.core.errors import InputError

WEIGHTS_FILE = "adapter_model.safetensors"
BASE_COPY = ".base_layer.weight"
"""Beside LoRA on the head, PEFT saves the frozen head itself."""
_PREFIX = "base_model.model."
_ENDINGS = {".lora_a": ".lora_A.weight", ".lora_b": ".lora_B.weight", ".m": ".lora_magnitude_vector"}
_UNIMPLEMENTED = (
    *("rank_pattern", "alpha_pattern", "fan_in_fan_out", "lora_bias", "layer_replication", "use_qalora"),
    *("trainable_token_indices", "target_parameters", "alora_invocation_tokens"),
)


def read_spec(config: dict[str, Any], path: Path) -> LoraSpec:
    refused = [key for key in _UNIMPLEMENTED if config.get(key)]
    usual = {"peft_type": "LORA", "bias": "none"}
    refused += [key for key, value in usual.items() if config.get(key, value) != value]
    # These initialisations also change the base weights.
    if str(config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq")):
        refused.append("init_lora_weights")
    if refused:
        raise InputError(
            f"{path} sets {refused[0]} to {config[refused[0]]!r}, which is not implemented. "
            "Merge the adapter with PEFT, and use the merged model."
        )
    return LoraSpec(
        int(config["r"]),
        float(config["lora_alpha"]),
        float(config.get("lora_dropout") or 0),
        (),
        bool(config.get("use_dora")),
        bool(config.get("use_rslora")),
    )


def from_peft(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """PEFT's tensors with our name endings and layout, still under transformers' module names."""
    result = {}
    for name, tensor in tensors.items():
        name = name.removeprefix(_PREFIX)
        for ours, theirs in _ENDINGS.items():
            if name.endswith(theirs):
                name, tensor = name.removesuffix(theirs) + ours, tensor.T
        result[name] = tensor
    return result


def to_peft(tensors: dict[str, np.ndarray], rename: Callable[[str], str]) -> dict[str, np.ndarray]:
    result = {}
    for name, tensor in tensors.items():
        for ours, theirs in _ENDINGS.items():
            if name.endswith(ours):
                name, tensor = name.removesuffix(ours) + theirs, tensor.T
        result[_PREFIX + rename(name)] = np.ascontiguousarray(tensor)
    return result


def make_config(spec: LoraSpec, rename: Callable[[str], str], base_model: str) -> dict[str, Any]:
    owners = {rename(name).rpartition(".")[0] for name in spec.full_tensors}
    outermost = [owner for owner in owners if not any(owner.startswith(f"{other}.") for other in owners)]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": spec.rank,
        "lora_alpha": int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
        "lora_dropout": spec.dropout,
        "use_dora": spec.dora,
        "use_rslora": spec.rslora,
        "target_modules": [rename(f"{name}.")[:-1] for name in spec.targets],
        "modules_to_save": sorted(outermost) or None,
        "bias": "none",
        "inference_mode": True,
    }
