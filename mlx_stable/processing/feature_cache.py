"""Encoded images on disk."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_stable.core import events
from mlx_stable.models.precision import DTYPES
from mlx_stable.processing.disk_cache import DiskCache

_DTYPES = DTYPES | {"bool": mx.bool_}


@dataclass(frozen=True)
class StoredArray:
    """An array as NumPy, which a worker may hand to another thread. bfloat16 travels as raw bits."""

    bits: np.ndarray
    dtype: str

    @classmethod
    def of(cls, array: mx.array) -> "StoredArray":
        dtype = next(name for name, dtype in _DTYPES.items() if dtype == array.dtype)
        return cls(np.array(mx.contiguous(array).view(mx.uint8)), dtype)

    def to_device(self) -> mx.array:
        return mx.array(self.bits).view(_DTYPES[self.dtype])


class FeatureCache(DiskCache):
    def __init__(self, folder: Path, capacity_bytes: float) -> None:
        super().__init__(folder, capacity_bytes, ".features")
        self.is_accepting = True

    def get(self, key: str) -> StoredArray | None:
        if (entry := self.read_entry(key)) is None:
            return None
        header, values = entry
        return StoredArray(np.frombuffer(values, np.uint8).reshape(header["shape"]), header["dtype"])

    def put(self, key: str, features: StoredArray) -> None:
        header = {"shape": features.bits.shape, "dtype": features.dtype}
        if self.is_accepting and (refusal := self.write_entry(key, header, features.bits.tobytes())):
            self.is_accepting = False
            cause, fix = refusal
            events.warn(
                f"The feature cache in {self.folder} {cause}, "
                f"so further images are encoded on every use. {fix}."
            )
