"""Builds the MLX module tree from a folder, whichever library saved it."""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_stable import progress
from mlx_stable.errors import InputError
from mlx_stable.models import names
from mlx_stable.models.base import Config, Model
from mlx_stable.models.folder import ModelFolder
from mlx_stable.models.precision import DTYPES, cast_weights, resolve_dtype

GROUP_SIZES = (64, 32)


def load_weights(
    folder: ModelFolder, dtype: str, quantize: int | dict[str, Config] | None = None, cast: bool = True
) -> Model:
    """`quantize` is a number of bits for the decoder, or settings for each module.

    Without `cast`, matrices keep their stored dtype and are widened as they are used: slower, but no larger.
    """
    dtype_name = resolve_dtype(dtype)
    model = open_lazily(folder, dtype_name)
    if quantize:
        model.quantized_at_load = (
            _decoder_quantization(model, quantize) if isinstance(quantize, int) else quantize
        )
        nn.quantize(model.module, class_predicate=lambda path, _: model.quantized_at_load.get(path, False))
    used = [module for name, module in model.module.named_modules() if not name.startswith(model.idle_paths)]
    cast_weights(progress.track(used, "Loading the model"), DTYPES[dtype_name] if cast else None)
    if (head := model.head) and model.text["tie_word_embeddings"]:
        head.update(model.embedding.parameters())  # Casting made two copies.
    model.module.freeze()
    # Each layer's unused random start lengthens a lazy chain of keys. After many loads in one process,
    # differentiating through any later draw would overflow MLX's stack.
    mx.eval(mx.random.state)
    return model


def open_lazily(folder: ModelFolder, dtype_name: str = "float32") -> Model:
    """The tree with its weights as they are stored. Nothing is read until it is used."""
    family, config = folder.family, copy.deepcopy(folder.config)
    folder.weight_files  # noqa: B018 - downloads them
    if (whole := family.load_whole(folder.path, config, folder.trust_remote_code)) is not None:
        return family(whole, config, dtype_name)
    weights, text = {}, config["text_config"]
    for name, weight in read_tensors(folder).items():
        renamed = names.to_mlx(family, name)
        offset = family.weight_offset(renamed) if renamed != name else 0
        weights[renamed] = weight.astype(mx.float32) + offset if offset else weight
    may_tie = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    tied = bool(may_tie) and f"{family.head_path}.weight" not in weights
    config["tie_word_embeddings"] = text["tie_word_embeddings"] = tied
    try:
        module = family.build(copy.deepcopy(config))
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"MLX cannot build the model that {folder.name} describes: {error}") from error
    model = family(module, config, dtype_name)
    embedding, head = f"{family.decoder_path}.embed_tokens.", f"{family.head_path}."
    if model.find(family.head_path) is None:  # The tree is always tied, so a saved head is a copy.
        weights = {
            name: weight for name, weight in weights.items() if not (may_tie and name.startswith(head))
        }
    elif tied:
        weights |= {
            name.replace(embedding, head): w for name, w in weights.items() if name.startswith(embedding)
        }
    _install(module, weights, folder)
    return model


def read_tensors(folder: ModelFolder) -> dict[str, mx.array]:
    tensors: dict[str, mx.array] = {}
    for file in folder.weight_files:
        try:
            shard: Any = mx.load(str(file))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"Cannot read {file} ({error}). Download it again.") from error
        tensors |= shard
    return tensors


def _decoder_quantization(model: Model, bits: int) -> dict[str, Config]:
    """The vision tower is left alone: it is small, and sensitive."""
    if model.config.get("quantization"):
        raise InputError("The model is already quantized. Leave out --quantize.")
    settings = {}
    for name, module in model.module.named_modules():
        if not hasattr(module, "to_quantized") or model.is_visual(name) or name.startswith(model.idle_paths):
            continue
        if size := next((size for size in GROUP_SIZES if module.weight.shape[-1] % size == 0), None):
            settings[name] = {"group_size": size, "bits": bits, "mode": "affine"}
    if not settings:
        raise InputError("No matrix of this model has a width that can be quantized. Leave out --quantize.")
    return settings


def _install(module: nn.Module, weights: dict[str, mx.array], folder: ModelFolder) -> None:
    if quantization := folder.config.get("quantization"):
        own = {names.to_mlx(folder.family, path): value for path, value in quantization.items()}
        nn.quantize(
            module,
            quantization["group_size"],
            quantization["bits"],
            mode=quantization.get("mode", "affine"),
            class_predicate=lambda path, _: f"{path}.scales" in weights and own.get(path, True),
        )
    expected = dict(tree_flatten(module.parameters()))
    faults, placed = [f"{name} is missing" for name in expected if name not in weights], []
    for name, weight in weights.items():
        if name in expected:
            placed.append((name, weight := names.channels_last(weight, expected[name].shape)))
            if weight.shape != expected[name].shape:
                faults.append(f"{name} is {weight.shape}, not {expected[name].shape}")
        elif not folder.family.may_be_dropped(name):
            faults.append(f"{name} has no place in the model")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise InputError(
            f"The weights in {folder.name} do not match its config.json: {'; '.join(faults[:3])}{more}. "
            "Download or convert the model again."
        )
    module.load_weights(placed)
    module.eval()
