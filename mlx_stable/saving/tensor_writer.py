"""Writes a model's safetensors files with one module's tensors in memory at a time.

The libraries' writers take a whole file's tensors at once, which would be gigabytes.
"""

import json
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_stable.core import events, storage
from mlx_stable.models.weights import Arrays, Weights

SHARD_BYTES = 4 * 10**9
_DTYPE_NAMES = {
    **{mx.float32: "F32", mx.float16: "F16", mx.bfloat16: "BF16", mx.bool_: "BOOL"},
    **{mx.uint8: "U8", mx.uint32: "U32", mx.int8: "I8", mx.int32: "I32", mx.int64: "I64"},
}

Source = tuple[list[nn.Module], Callable[[], Arrays]]
"""The modules to load, and a function that makes lazy tensors from them."""


def write_shards(target: Path, sources: list[Source], weights: Weights, kind: str) -> None:
    shards: list[list[Source]] = [[]]
    total = filled = 0
    for source in sources:
        size = sum(tensor.nbytes for tensor in source[1]().values())
        if filled and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(source)
        total, filled = total + size, filled + size
    index: dict[str, str] = {}
    with events.phase("Writing the model", total) as bar:
        for number, shard in enumerate(shards, 1):
            part = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
            name = f"model{part}.safetensors"
            index |= dict.fromkeys(_write(target / name, shard, weights, kind, bar), name)
    if len(shards) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": index}
        storage.write_json(target / "model.safetensors.index.json", listing)


def _write(path: Path, sources: list[Source], weights: Weights, kind: str, bar: events.Phase) -> list[str]:
    header, offsets = _header({name: tensor for _, make in sources for name, tensor in make().items()}, kind)
    with path.open("wb") as file:
        file.write(header)
        for modules, make in sources:
            for name, tensor in weights.run(modules, make).items():
                file.seek(len(header) + offsets[name])
                bar.advance(file.write(np.asarray(mx.contiguous(tensor).flatten().view(mx.uint8)).data))
    return list(offsets)


def _header(tensors: Arrays, kind: str) -> tuple[bytes, dict[str, int]]:
    """The widest dtypes go first, which keeps every tensor aligned."""
    entries: dict[str, object] = {"__metadata__": {"format": kind}}
    offsets, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].itemsize):
        offsets[name], end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offsets[name], end],
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
