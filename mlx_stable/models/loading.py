"""Builds mlx-vlm's module tree from a folder, whichever library saved it."""

import importlib
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.rope_utils import initialize_rope

from mlx_stable.errors import InputError
from mlx_stable.models.base import Model
from mlx_stable.models.folder import ModelFolder
from mlx_stable.models.precision import DTYPES, cast_weights, resolve_dtype

_UNUSED_BUFFERS = ("position_ids", "rotary_emb.inv_freq")


def load_weights(folder: ModelFolder, dtype: str) -> Model:
    dtype_name = resolve_dtype(dtype)
    module = _build(folder.config)
    _install(module, folder)
    cast_weights(module, DTYPES[dtype_name])
    module.freeze()
    module.eval()
    return folder.family(module, folder.config, dtype_name)


def _build(config: dict[str, Any]) -> nn.Module:
    package = importlib.import_module(f"mlx_vlm.models.{config['model_type']}")
    text = config["text_config"]
    parts = {
        "text_config": package.TextConfig.from_dict(text),
        "vision_config": package.VisionConfig.from_dict(config["vision_config"]),
    }
    module = package.Model(package.ModelConfig.from_dict(config | parts))
    # Some of mlx-vlm's families ignore RoPE scaling, so the rotation always comes from the config.
    for attention in module.language_model.modules():
        if "rope" in attention:
            attention.rope = initialize_rope(
                text["hidden_size"] // text["num_attention_heads"],
                text["rope_theta"],
                False,
                text["rope_scaling"],
                text["max_position_embeddings"],
            )
    return module


def _install(module: nn.Module, folder: ModelFolder) -> None:
    weights = _read(folder)
    if quantization := folder.config.get("quantization"):
        nn.quantize(
            module,
            quantization["group_size"],
            quantization["bits"],
            mode=quantization.get("mode", "affine"),
            class_predicate=lambda path, _: f"{path}.scales" in weights and quantization.get(path, True),
        )
    expected = dict(tree_flatten(module.parameters()))
    for name, weight in weights.items():
        # PyTorch keeps a convolution's channels first, MLX last.
        if weight.ndim == 4 and name in expected and weight.shape != expected[name].shape:
            weights[name] = weight.transpose(0, 2, 3, 1)
    faults = [f"{name} is missing" for name in expected if name not in weights]
    for name, weight in weights.items():
        if name not in expected:
            faults.append(f"{name} has no place in the model")
        elif weight.shape != expected[name].shape:
            faults.append(f"{name} is {weight.shape}, not {expected[name].shape}")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise InputError(
            f"The weights in {folder.name} do not match its config.json: {'; '.join(faults[:3])}{more}. "
            "Download or convert the model again."
        )
    module.load_weights(list(weights.items()))


def _read(folder: ModelFolder) -> dict[str, mx.array]:
    weights: dict[str, mx.array] = {}
    for file in folder.weight_files:
        try:
            shard: Any = mx.load(str(file))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"Cannot read {file} ({error}). Download it again.") from error
        for name, weight in shard.items():
            if not name.endswith(_UNUSED_BUFFERS):
                old = next((prefix for prefix in folder.family.renames if name.startswith(prefix)), "")
                weights[folder.family.renames.get(old, "") + name[len(old) :]] = weight
    if folder.config.get("tie_word_embeddings") or folder.config["text_config"].get("tie_word_embeddings"):
        embedding = f"{folder.family.decoder_path}.embed_tokens."
        if "language_model.lm_head.weight" not in weights:
            for name in [name for name in weights if name.startswith(embedding)]:
                weights[name.replace(embedding, "language_model.lm_head.")] = weights[name]
    return weights
