"""Attention masks. An array mask costs Metal its memory-saving backward pass, so each is a last resort."""

import mlx.core as mx
import numpy as np

from mlx_stable.models.ops import Mask


def causal(length: int, window: int | None = None, two_way: mx.array | None = None) -> Mask:
    """`two_way` numbers the runs of tokens that also see ahead within their run, and is 0 elsewhere.

    Padding is on the right, where causality already hides it from every real token.
    """
    if two_way is None and (window is None or window >= length):
        return "causal"
    distance = mx.arange(length)[:, None] - mx.arange(length)
    visible = distance >= 0 if two_way is None else (distance >= 0) | same_run(two_way)
    return visible if window is None else visible & (distance < window)


def same_run(two_way: mx.array) -> mx.array:
    return ((two_way[:, :, None] == two_way[:, None, :]) & (two_way[:, :, None] > 0))[:, None]


def number_runs(marked: np.ndarray) -> mx.array:
    starts = np.diff(marked.astype(np.int32), axis=1, prepend=0) > 0
    return mx.array((starts.cumsum(axis=1) * marked).astype(np.int32))
