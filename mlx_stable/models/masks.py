"""Attention masks, built a block of queries at a time because a whole mask is quadratic in size."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np


@dataclass(frozen=True)
class LazyMask:
    queries: int
    rows: Callable[[slice], mx.array]
    """Builds the boolean mask of a slice of queries over all the keys."""


@dataclass(frozen=True)
class PaddingApart:
    """The first `real` tokens see every token. The rest are padding, and see only those."""

    real: int


Mask = LazyMask | PaddingApart | mx.array | str | None
"""Boolean, "causal", or None for attention in both directions. Under a gradient, only the last two fuse."""


def causal(
    length: int, window: int | None = None, two_way: mx.array | None = None, past_window: bool = False
) -> Mask:
    """`two_way` numbers the runs of tokens that also see ahead within their run, and is 0 elsewhere.

    With `past_window`, a run sees all of itself even where the window is shorter. Padding is on the right,
    where causality already hides it from every real token.
    """
    if two_way is None and (window is None or window >= length):
        return "causal"

    def rows(queries: slice) -> mx.array:
        distance = mx.arange(length)[queries, None] - mx.arange(length)
        visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        if two_way is None:
            return visible
        own = two_way[:, None, queries, None]
        same_run = (own == two_way[:, None, None, :]) & (own > 0)
        return visible | (same_run if window is None or past_window else same_run & (distance < window))

    return LazyMask(length, rows)


def number_runs(marked: np.ndarray) -> mx.array:
    starts = np.diff(marked.astype(np.int32), axis=1, prepend=0) > 0
    return mx.array((starts.cumsum(axis=1) * marked).astype(np.int32))
