"""Where a batch's tokens live.

The residual stream is a flat list of tokens, with no padding and with shared prefixes stored once.
Only attention needs rows, so it spreads the list over a right-padded (rows, length) grid, runs with
`mask="causal"`, and collects the list again.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx


@dataclass(frozen=True)
class TokenLayout:
    sources: mx.array
    """(rows, length): which token fills each cell of the grid. -1 is padding."""
    cells: mx.array | None
    """For each token, its first cell in the flattened grid. None when the list is the grid itself."""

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


def select(tokens: mx.array, only: mx.array | None) -> mx.array:
    return tokens if only is None else tokens[only]


@mx.custom_function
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
