"""Frozen prefixes for --freeze-image-tokens: a row's past through its last image, with the adapter off.

A prefix never changes, so it is computed once with no backward pass, and kept in the feature cache.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_stable.core import events, storage
from mlx_stable.models.base import EncodedSequence
from mlx_stable.models.past import Past
from mlx_stable.models.prefill import prefill
from mlx_stable.processing.feature_cache import StoredArray
from mlx_stable.processing.features import FeatureSource
from mlx_stable.processing.tokens import TokenizedRow

PREFIX_VERSION = 1
"""Part of every cache key. Raise it when a decoder's forward changes its result."""
_MOST_PREFETCHED_BYTES = 2**25
"""A prefix above this size is read only on use, as the workers hold several batches at a time."""


@dataclass(frozen=True)
class StoredPrefix:
    arrays: dict[str, StoredArray]
    length: int
    position: int

    def to_device(self) -> Past:
        return Past({name: one.to_device() for name, one in self.arrays.items()}, self.length, self.position)


class PrefixSource:
    def __init__(
        self,
        features: FeatureSource,
        without_adapter: Callable[[], AbstractContextManager[None]],
        feature_bytes: float,
    ) -> None:
        """Prefixes leave `feature_bytes` of the cache for image features, which cost more to recompute."""
        self._features, self._without_adapter = features, without_adapter
        self._room = features.cache.room() - feature_bytes if features.cache else 0
        self._counted: set[str] = set()
        self._is_accepting = True

    def key(self, row: TokenizedRow) -> str:
        images = [self._features.key(placed) for placed in row.images]
        tokens = storage.digest(row.token_ids[: row.prefix_length].tobytes())
        return storage.digest_values(PREFIX_VERSION, self._features.decoder_key(), tokens, images)

    def prefetch(self, key: str) -> StoredPrefix | bool:
        """The stored prefix, or else whether the cache seems to have it. Runs in a worker."""
        cache = self._features.cache
        with self._features.stopwatch("read"):
            if (size := cache.entry_bytes(key) if cache else 0) > _MOST_PREFETCHED_BYTES:
                return True
            return (size > 0 and self._stored(key)) or False

    def load(self, key: str, fetched: StoredPrefix | bool) -> Past | None:
        with self._features.stopwatch("cache_read"):
            if (stored := fetched if isinstance(fetched, StoredPrefix) else self._stored(key)) is None:
                return None
            self._count(key, (past := stored.to_device()).nbytes)
            return past

    def compute(self, key: str, sequence: EncodedSequence) -> Past:
        """Runs the prefill of one row alone, so that a prefix never depends on its batch."""
        model, stopwatch = self._features.model, self._features.stopwatch
        with stopwatch("image_tokens"), self._without_adapter():
            _, (past,) = prefill(model, [sequence])
            is_finite = mx.stack([mx.isfinite(array).all() for array in past.arrays.values()]).all()
            mx.eval(past.arrays, is_finite)
        if is_finite:
            with stopwatch("cache_write"):
                self._write(key, past)
        return past

    def _count(self, key: str, size: int) -> None:
        if key not in self._counted:
            self._counted.add(key)
            self._room -= size

    def _stored(self, key: str) -> StoredPrefix | None:
        if not self._features.cache or (entry := self._features.cache.read_entry(key)) is None:
            return None
        header, values = entry
        arrays, start = {}, 0
        for name, dtype, shape in header["arrays"]:
            bits = np.frombuffer(values, np.uint8, math.prod(shape), start)
            arrays[name], start = StoredArray(bits.reshape(shape), dtype), start + bits.size
        return StoredPrefix(arrays, header["length"], header["position"])

    def _write(self, key: str, past: Past) -> None:
        if not ((cache := self._features.cache) and self._is_accepting):
            return
        if past.nbytes <= self._room:
            stored = {name: StoredArray.of(array) for name, array in past.arrays.items()}
            shapes = [(name, one.dtype, one.bits.shape) for name, one in stored.items()]
            header = {"arrays": shapes, "length": past.length, "position": past.position}
            if cache.write_entry(key, header, *(one.bits.tobytes() for one in stored.values())) is None:
                self._count(key, past.nbytes)
                return
        self._is_accepting = False
        events.note(
            f"The cache has no room for more frozen image tokens ({past.nbytes / 1e6:,.1f} MB a row), so the "
            "rest are computed on every use. Free some disk space, or raise --cache-size-gb."
        )
