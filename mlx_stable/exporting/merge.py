"""Writes a model with its adapter merged in, one shard at a time."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_stable import progress, storage
from mlx_stable.adapters.lora import Adapter, LoraLinear, dense_weight
from mlx_stable.models import names
from mlx_stable.models.base import Config, Model
from mlx_stable.models.folder import ModelFolder
from mlx_stable.models.loading import read_tensors
from mlx_stable.models.precision import DTYPES

Tensors = Iterator[tuple[str, mx.array]]

_SHARD_BYTES = 4 * 10**9
_COMPANIONS = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def stored_dtype(model: Model) -> str:
    """The dtype of the checkpoint's floating-point weights."""
    dtype = model.embedding.get("biases", model.embedding.weight).dtype
    return next((name for name, known in DTYPES.items() if known == dtype), "bfloat16")


def is_quantized(adapter: Adapter) -> bool:
    return any("scales" in layer.linear for layer in adapter.layers.values())


def write_for_mlx(target: Path, folder: ModelFolder, model: Model, precision: str) -> None:
    """Adapted layers are requantized only if `precision` is "quantized". Other layers stay as they are."""
    dtype_name = stored_dtype(model) if precision == "quantized" else precision
    quantization: Config = {}

    def tensors() -> Tensors:
        for name, module in _modules(model):
            base = module.linear if isinstance(module, LoraLinear) else module
            own = _own_arrays(base)
            if "scales" in base and (base is module or precision == "quantized"):
                quantization[name] = {"group_size": base.group_size, "bits": base.bits, "mode": base.mode}
            if base is not module:
                own = {key: own[key] for key in own.keys() & {"bias"}} | {"weight": module.merged_weight()}
                if name in quantization:
                    packed = mx.quantize(own["weight"].astype(DTYPES[dtype_name]), **quantization[name])
                    own |= dict(zip(("weight", "scales", "biases"), packed, strict=False))
            yield from ((_join(name, key), _cast(key, value, dtype_name)) for key, value in own.items())

    _write_shards(target, tensors(), "mlx")
    config = _unquantized(
        model.export_config(storage.read_json_object(folder.path / "config.json")), dtype_name
    )
    if quantization:
        usual = next(iter(quantization.values()))
        config["quantization"] = usual | {name: own for name, own in quantization.items() if own != usual}
        config["quantization_config"] = config["quantization"]
    _finish(target, folder, config)


def write_for_transformers(target: Path, folder: ModelFolder, model: Model, dtype_name: str) -> None:
    """Under the checkpoint's own names if transformers saved it, since converters know those best."""
    family = folder.family
    original = {names.to_mlx(family, name): name for name in read_tensors(folder)}
    is_converted = all(ours == theirs for ours, theirs in original.items())

    def tensors() -> Tensors:
        for name, module in _modules(model):
            if name == model.head_path and model.text["tie_word_embeddings"]:
                continue
            base = module.linear if isinstance(module, LoraLinear) else module
            own = {key: value for key, value in _own_arrays(base).items() if key not in ("scales", "biases")}
            if base is not module or "scales" in base:
                own["weight"] = dense_weight(base) if base is module else module.merged_weight()
            if isinstance(module, _CONVOLUTIONS):
                own["weight"] = mx.contiguous(mx.moveaxis(own["weight"], -1, 1))
            for key, value in own.items():
                ours = _join(name, key)
                value = value - offset if (offset := family.weight_offset(ours)) else value
                theirs = names.to_transformers(family, ours) if is_converted else original.get(ours)
                yield theirs or names.to_transformers(family, ours), _cast(key, value, dtype_name)

    _write_shards(target, tensors(), "pt")
    config = _unquantized(storage.read_json_object(folder.path / "config.json"), dtype_name)
    config["model_type"] = family.transformers_type or config["model_type"]
    for part in (config, config.get("text_config") or {}):
        part["tie_word_embeddings"] = model.text["tie_word_embeddings"]
    _finish(target, folder, config)


def _modules(model: Model) -> Iterator[tuple[str, nn.Module]]:
    """An adapted layer stands for the one that it wraps."""
    named = model.module.named_modules()
    wrapped = {id(module.linear) for _, module in named if isinstance(module, LoraLinear)}
    own = sorted((pair for pair in named if id(pair[1]) not in wrapped), key=lambda pair: pair[0])
    return progress.track(own, "Merging")


def _own_arrays(module: nn.Module) -> dict[str, mx.array]:
    return {key: value for key, value in tree_flatten(module.parameters()) if "." not in key}


def _join(module: str, key: str) -> str:
    return f"{module}.{key}" if module else key


def _cast(key: str, value: mx.array, dtype_name: str) -> mx.array:
    # A decay rate's logarithm is exponentiated twice, which half precision does not survive.
    is_narrowed = mx.issubdtype(value.dtype, mx.floating) and key != "A_log"
    return value.astype(DTYPES[dtype_name]) if is_narrowed else value


def _unquantized(config: Config, dtype_name: str) -> Config:
    kept = {key: value for key, value in config.items() if key not in ("quantization", "quantization_config")}
    return kept | {"dtype": dtype_name} | ({"torch_dtype": dtype_name} if "torch_dtype" in kept else {})


def _write_shards(target: Path, tensors: Iterable[tuple[str, mx.array]], kind: str) -> None:
    shards: list[list[str]] = []
    pending: dict[str, mx.array] = {}
    total = 0

    def flush() -> None:
        try:
            mx.save_safetensors(str(target / f"{len(shards)}.safetensors"), pending, {"format": kind})
        except RuntimeError as error:
            raise OSError(str(error)) from error
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > _SHARD_BYTES:
            flush()
        mx.eval(tensor)
        pending[name], total = tensor, total + tensor.nbytes
    flush()
    index: dict[str, str] = {}
    for number, members in enumerate(shards):
        name = (
            f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
            if len(shards) > 1
            else "model.safetensors"
        )
        (target / f"{number}.safetensors").rename(target / name)
        index |= dict.fromkeys(members, name)
    if len(shards) > 1:
        storage.write_json(
            target / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": index}
        )


def _finish(target: Path, folder: ModelFolder, config: Config) -> None:
    for file in folder.path.iterdir():
        is_companion = file.suffix in _COMPANIONS and not file.name.startswith((".", "adapter_"))
        if is_companion and file.is_file() and not file.name.endswith(".index.json"):
            shutil.copyfile(file, target / file.name)
    storage.write_json(target / "config.json", config)
