"""The key-value cache of generation, in arrays that are allocated ahead and written in place."""

from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlx_stable.models.layout import TokenLayout
from mlx_stable.models.masks import Mask
from mlx_stable.models.past import Past, is_by_token, widen

_GROWTH = 64
"""The cache grows by this many tokens at a time, as most answers end long before their limit."""


class KeyValueCache:
    """Each row has a slot, which the next row takes over when the answer ends."""

    def __init__(self, slots: int) -> None:
        self.arrays: dict[str, mx.array] = {}
        self._lengths, self._positions, self._limits = np.zeros((3, slots), np.int32)

    def put(self, slot: int, past: Past, new_tokens: int) -> None:
        if slot == len(self._lengths):
            self.keep([*range(slot), 0])  # The new slot starts as a copy, which is overwritten whole.
        self._lengths[slot], self._positions[slot] = past.length, past.position
        self._limits[slot] = past.length + new_tokens
        for name in self.arrays.keys() - past.arrays.keys():
            self.arrays[name][slot] = 0
        for name, array in past.arrays.items():
            if name not in self.arrays:
                empty_shape = (len(self._lengths), array.shape[1], 0, *array.shape[3:])
                self.arrays[name] = mx.zeros(empty_shape, array.dtype)
            self._reserve(name, array.shape[2])
            self.arrays[name][slot : slot + 1] = widen(array, self.arrays[name].shape[2])

    def keep(self, slots: list[int]) -> None:
        width = int(self._limits[slots].max())  # A long row that has left need not keep the others wide.
        self.arrays = {
            name: (array[:, :, :width] if is_by_token(name) else array)[mx.array(slots)]
            for name, array in self.arrays.items()
        }
        self._lengths = self._lengths[slots]
        self._positions = self._positions[slots]
        self._limits = self._limits[slots]

    def advance(self, counts: np.ndarray) -> TokenLayout:
        """The layout of this many more tokens in each slot. A forward pass with it fills the cache."""
        length = int(counts.max())
        width, is_ragged = int(self._lengths.max()) + length, counts.min() < length
        for name in filter(is_by_token, self.arrays):
            self._reserve(name, width)
        # Padding repeats the row's last token. No real token sees it, and the next step writes over it.
        columns = np.arange(length)
        sources = (counts.cumsum() - counts)[:, None] + np.minimum(columns, counts[:, None] - 1)
        layout = _NextTokensLayout(
            mx.array(sources, mx.int32),
            mx.array(np.flatnonzero(columns < counts[:, None])) if is_ragged else None,
            row_lengths=mx.array(counts, mx.int32) if is_ragged else None,
            offset=mx.array(self._positions),
            past=self.arrays,
            present=self.arrays,
            lengths=mx.array(self._lengths),
            width=width,
            is_even=self._lengths.min() == width - length,
        )
        self._lengths += counts
        self._positions += counts
        return layout

    def take_back(self, slots: list[int]) -> None:
        """Forget the last token of these slots, whose keys and values the next step writes over."""
        self._lengths[slots] -= 1
        self._positions[slots] -= 1

    def _reserve(self, name: str, size: int) -> None:
        if size > self.arrays[name].shape[2]:
            room = min(size + _GROWTH, int(self._limits.max())) if is_by_token(name) else size
            self.arrays[name] = widen(self.arrays[name], max(room, size))


@dataclass(kw_only=True)
class _NextTokensLayout(TokenLayout):
    lengths: mx.array
    width: int
    """The length of the longest row, with its new tokens."""
    is_even: bool
    _written: set[str] = field(default_factory=set)
    _masks: dict[int | None, mx.array] = field(default_factory=dict)

    def indices(self) -> mx.array:
        return self.lengths[:, None] + super().indices()

    def causal(
        self, window: int | None = None, two_way: mx.array | None = None, past_window: bool = False
    ) -> Mask:
        if self.is_even and (window is None or window >= self.width):
            return None if self.sources.shape[1] == 1 else "causal"
        if window not in self._masks:
            distance = self.indices()[:, None, :, None] - mx.arange(self.width)
            self._masks[window] = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        return self._masks[window]

    @cached_property
    def _places(self) -> tuple[mx.array, mx.array]:
        """The slot and the column of each new token."""
        return mx.arange(len(self.lengths))[:, None], self.indices()

    def extend(self, name: str, new: mx.array) -> mx.array:
        if name not in self._written:  # Layers may share their keys and values.
            self._written.add(name)
            if self.is_even:
                self.past[name][:, :, self.width - new.shape[2] : self.width] = new
            else:
                rows, columns = self._places
                self.past[name][rows, :, columns] = new.swapaxes(1, 2)
        return self.past[name][:, :, : self.width].astype(new.dtype)
