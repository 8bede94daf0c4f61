"""Writes a GGUF file and reads it back, with one module's weights in memory at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import xxhash
from gguf import GGMLQuantizationType, GGUFValueType

from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.export.gguf.tensors import Tensor
from mlx_stable.models.cpu_products import BLOCK_BYTES
from mlx_stable.models.weights import Weights


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a GGUF file. It is not memory-mapped, as mapped pages count as the process's memory."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    type: GGMLQuantizationType

    def raw_rows(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        size = _bytes(self.shape, self.type) // self.shape[0]
        raw = np.fromfile(self.path, np.uint8, (stop - start) * size, offset=self.offset + start * size)
        return raw.reshape(-1, size)

    def rows(self, rows: slice) -> np.ndarray:
        return gguf.dequantize(self.raw_rows(rows), self.type).reshape(-1, *self.shape[1:])


def row_blocks(shape: tuple[int, ...]) -> Iterator[slice]:
    size = max(BLOCK_BYTES // (4 * math.prod(shape[1:])), 1)
    return (slice(start, start + size) for start in range(0, shape[0], size))


def write(
    path: Path, writer: gguf.GGUFWriter, tensors: list[Tensor], kind: str, weights: Weights
) -> dict[str, StoredTensor]:
    """`writer` holds the metadata. Returns the tensors as the finished file stores them."""
    types = {tensor.name: _type_of(tensor, kind) for tensor in tensors}
    sizes = {tensor.name: _bytes(tensor.shape, types[tensor.name]) for tensor in tensors}
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for tensor in tensors:
        name = tensor.name
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), sizes[name], types[name])
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    digests = {}
    # The library's writer takes a whole tensor at once, and an embedding can be gigabytes.
    with path.open("ab") as file, events.phase(f"Writing {path.name}", sum(sizes.values())) as bar:
        writer.write_padding(file, file.tell())
        for tensor in tensors:
            needed = [tensor.origin.base] if tensor.origin else []
            digests[tensor.name] = weights.run(needed, partial(_append, file, tensor, types[tensor.name]))
            writer.write_padding(file, sizes[tensor.name])
            bar.advance(sizes[tensor.name])
    return _read_back(path, digests)


def _type_of(tensor: Tensor, kind: str) -> GGMLQuantizationType:
    if not tensor.may_be_rounded:
        return GGMLQuantizationType.F32
    wanted = GGMLQuantizationType[kind.upper()]
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return GGMLQuantizationType.F16 if tensor.shape[-1] % block else wanted


def _bytes(shape: tuple[int, ...], kind: GGMLQuantizationType) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, kind))


def _append(file: BinaryIO, tensor: Tensor, kind: GGMLQuantizationType) -> str:
    """Write a tensor in blocks of rows. Returns the hash of the bytes written."""
    digest = xxhash.xxh3_128()
    for rows in row_blocks(tensor.shape):
        values = tensor.rows(rows)
        if tensor.may_be_rounded and not np.abs(values).max() <= np.finfo(np.float16).max:
            raise InputError(f"{tensor.name} has values that float16 cannot hold. Use --format merged.")
        with np.errstate(all="ignore"):  # Near-zero blocks overflow on the way to a scale of zero.
            content = gguf.quantize(values, kind).tobytes()
        file.write(content)
        digest.update(content)
    return digest.hexdigest()


def _read_back(path: Path, digests: dict[str, str]) -> dict[str, StoredTensor]:
    stored = {
        one.name: StoredTensor(path, one.data_offset, tuple(one.shape[::-1].tolist()), one.tensor_type)
        for one in _TensorReader(path).tensors
    }
    found = {}
    for name, tensor in events.track(stored.items(), f"Checking {path.name}"):
        digest = xxhash.xxh3_128()
        for rows in row_blocks(tensor.shape):
            digest.update(tensor.raw_rows(rows).data)
        found[name] = digest.hexdigest()
    if found != digests:
        raise OSError(f"{path.name} does not read back as it was written")
    return stored


class _TensorReader(gguf.GGUFReader):
    """Skips metadata arrays. The library makes objects for each token: a gigabyte for a big vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        rest = np.asarray(self.data).data[int(orig_offs) :]
        kind = GGUFValueType(int.from_bytes(rest[:4], "little"))
        count = int.from_bytes(rest[4:12], "little")
        end = 12
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + int.from_bytes(rest[end : end + 8], "little")
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return end, [], [], [GGUFValueType.ARRAY]
