"""Where a batch's tokens live.

The residual stream is a flat list of tokens, with no padding and with shared prefixes stored once.
Only attention needs rows, so it spreads the list over a right-padded (rows, length) grid, runs with
`mask="causal"`, and collects the list again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_stable.models import autograd, masks
from mlx_stable.models.masks import Mask

WORTH_PACKING = 0.9
"""Packing adds gathers around attention, so it pays only if it keeps at most this share of the grid."""

Attend = Callable[[mx.array, mx.array, mx.array, Mask], mx.array]


@dataclass
class TokenLayout:
    sources: mx.array
    """(rows, length): which token fills each cell of the grid. -1 is padding."""
    cells: mx.array | None
    """For each token, its first cell in the flattened grid. None when the list is the grid itself."""
    leaders: mx.array | None = None
    """(leading rows, length), filled with row indices. Only these rows own tokens before `length`."""
    offset: int | mx.array = 0
    """The position of each row's first token, for the rotation."""
    past: dict[str, mx.array] = field(default_factory=dict)
    """The layers' arrays for the earlier tokens. See `Past`."""
    present: dict[str, mx.array] | None = None
    """In a prefill, gathers the arrays of the next `Past`."""
    row_lengths: mx.array | None = None
    """In a prefill of unequal rows, each row's length without its padding."""

    def spread(self, tokens: mx.array) -> mx.array:
        if self.cells is None:
            return tokens.reshape(*self.sources.shape, -1)
        return _spread(tokens, self.sources, self.cells)

    def collect(self, grid: mx.array, only: mx.array | None = None) -> mx.array:
        """The token list from a grid, or just the tokens that `only` indexes."""
        flat = grid.flatten(0, 1)
        if self.cells is None:
            return select(flat, only)
        return flat[select(self.cells, only)]

    def attend(
        self, attend: Attend, queries: mx.array, keys: mx.array, values: mx.array, mask: Mask
    ) -> mx.array:
        """Attention over the grid. Only the cells that `collect` reads are valid."""
        if self.leaders is None or not isinstance(mask, str):
            return attend(queries, keys, values, mask)
        rows, length = self.leaders[:, 0], self.leaders.shape[1]
        first_queries, first_keys, first_values = (x[:, :, :length][rows] for x in (queries, keys, values))
        early = attend(first_queries, first_keys, first_values, mask)
        grid = mx.zeros((len(queries), *early.shape[1:]), dtype=early.dtype)
        grid[rows] = early
        # "causal" aligns to the last key, so the later queries need no array mask.
        return mx.concatenate([grid, attend(queries[:, :, length:], keys, values, mask)], axis=1)

    def indices(self) -> mx.array:
        """(rows or 1, length): each cell's place in its whole row."""
        return mx.arange(self.sources.shape[1])[None]

    def last(self, grid: mx.array, count: int = 1) -> mx.array:
        """The `count` cells before each row's padding. `grid` may have further cells at its start."""
        if self.row_lengths is None:
            return grid[:, -count:]
        ends = self.row_lengths[:, None] + (grid.shape[1] - self.sources.shape[1])
        return grid[mx.arange(len(grid))[:, None], ends + mx.arange(-count, 0)]

    def zero_padding(self, grid: mx.array) -> mx.array:
        if self.row_lengths is None:
            return grid
        return mx.where(mx.arange(grid.shape[1])[:, None] < self.row_lengths[:, None, None], grid, 0)

    def causal(
        self, window: int | None = None, two_way: mx.array | None = None, past_window: bool = False
    ) -> Mask:
        return masks.causal(self.sources.shape[1], window, two_way, past_window)

    def earlier(self, name: str) -> mx.array | None:
        """A small array of the past, such as a recurrent state, for each row."""
        return self.past.get(name)

    def extend(self, name: str, new: mx.array) -> mx.array:
        """The earlier tokens' keys or values, followed by `new`."""
        if name in self.past:
            new = mx.concatenate([self.past[name].astype(new.dtype), new], axis=2)
        return self.remember(name, new)

    def once(self, name: str, compute: Callable[[], mx.array]) -> mx.array:
        """Reuse or compute a value that depends only on the images."""
        return self.past[name] if name in self.past else self.remember(name, compute())

    def remember(self, name: str, value: mx.array) -> mx.array:
        if self.present is not None:
            self.present[name] = value
        return value


def select(tokens: mx.array, only: mx.array | None) -> mx.array:
    return tokens if only is None else tokens[only]


def pack_rows(marks: list[np.ndarray], most_shared: list[int], width: int) -> tuple[np.ndarray, np.ndarray]:
    """`TokenLayout`'s sources and cells. A row reuses the longest beginning that an earlier row has computed.

    Rows that begin with equal `marks` have equal states there.
    """
    lengths = np.array([len(row) for row in marks])
    grid = np.array([np.pad(row, (0, width - len(row))) for row in marks])
    sources = np.full(grid.shape, -1, np.int32)
    cells: list[int] = []
    for index, (length, most) in enumerate(zip(lengths, most_shared, strict=True)):
        agrees = np.logical_and.accumulate(grid[:index, :most] == grid[index, :most], axis=1)
        common = np.minimum(agrees.sum(axis=1), lengths[:index])
        if shared := int(common.max(initial=0)):
            sources[index, :shared] = sources[common.argmax(), :shared]
        sources[index, shared:length] = np.arange(len(cells), len(cells) + length - shared)
        cells += range(index * width + shared, index * width + length)
    return sources, np.array(cells, np.int32)


def pad_rows(rows: list[np.ndarray], length: int) -> np.ndarray:
    """Padding is never seen or scored, so zeros serve and no pad token is needed."""
    padded = np.zeros((len(rows), length, *rows[0].shape[1:]), np.int32)
    for line, row in zip(padded, rows, strict=True):
        line[: len(row)] = row
    return padded


@autograd.CustomFunction
def _spread(tokens: mx.array, sources: mx.array, cells: mx.array) -> mx.array:
    return tokens[sources]


@_spread.vjp
def _spread_gradient(primals: Any, cotangent: mx.array, _: Any) -> tuple[mx.array, ...]:
    # The default gradient is a scatter-add, which on a GPU sums in half precision and in no fixed order.
    # Copies of a token share a column of the grid, so one small product for each column adds them up.
    _, sources, cells = primals
    same_token = (sources.T[:, :, None] == sources.T[:, None, :]).astype(cotangent.dtype)
    totals = (same_token @ cotangent.swapaxes(0, 1)).swapaxes(0, 1).flatten(0, 1)
    is_real = sources.flatten()[cells] == mx.arange(cells.size)
    return mx.where(is_real[:, None], totals[cells], 0), mx.zeros_like(sources), mx.zeros_like(cells)
