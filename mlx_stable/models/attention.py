"""Attention whose memory grows linearly with the length.

Metal's fused kernel keeps no scores. Everything else goes in blocks of queries, whose scores the backward
pass recomputes.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_stable.models import autograd, fast_paths, ops
from mlx_stable.models.masks import LazyMask, Mask, PaddingApart
from mlx_stable.models.precision import on_cpu

BLOCK_SCORES = 2**22
_LEAST_QUERIES = 32
_KEPT_KEYS = 128
"""Up to this many keys, the scores are smaller than the activations around them, so they are kept."""
_FUSED_WIDTHS = (64, 72, 80, 96, 128, 192, 256)
_WIDEST_WITHOUT_GRADIENT = 128
"""With no gradient, Metal mostly leaves wider heads unfused, and would hold all their scores."""
_VECTOR_KERNEL_QUERIES = 8
"""Up to this many queries, Metal takes a kernel that has no gradient, unless the mask is an array."""

Attend = Callable[..., mx.array]


def attend(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    mask: Mask,
    scale: float | None = None,
    cap: float | None = None,
) -> mx.array:
    """Takes (rows, heads, tokens, head width) and joins the heads. Queries align to the last key."""
    if isinstance(mask, PaddingApart):
        real, padding = mx.split(queries, [mask.real], axis=2)
        of_real = attend(real, keys, values, None, scale, cap)
        of_padding = attend(padding, keys[:, :, : mask.real], values[:, :, : mask.real], None, scale, cap)
        return mx.concatenate([of_real, of_padding], axis=1)
    whole = partial(_attend, scale=scale or queries.shape[-1] ** -0.5, cap=cap)
    is_fused = cap is None and _has_kernel(queries.shape[-1], mask)
    has_few_scores = math.prod(queries.shape[:3]) * keys.shape[2] <= BLOCK_SCORES
    is_small = queries.shape[2] == 1 or (keys.shape[2] <= _KEPT_KEYS and has_few_scores)
    if (is_fused and not isinstance(mask, LazyMask)) or (is_small and not ops.widens(queries)):
        output = whole(queries, keys, values, _mask_of(mask, queries.shape[2], slice(None), slice(0, None)))
    else:
        # A fused block holds only its mask, which all heads share.
        output = _in_blocks(whole, queries, keys, values, mask, 1 if is_fused else queries.shape[1])
    return output.swapaxes(1, 2).flatten(2)


def _has_kernel(head_width: int, mask: Mask) -> bool:
    fits = (
        isinstance(mask, str | None) if autograd.needs_gradient() else head_width <= _WIDEST_WITHOUT_GRADIENT
    )
    return fits and not on_cpu() and head_width in _FUSED_WIDTHS and fast_paths.take("attention")


def _mask_of(mask: Any, length: int, rows: slice, queries: slice) -> mx.array | str | None:
    if isinstance(mask, LazyMask):
        first = mask.queries - length
        mask = mask.rows(slice(first + queries.start, first + (queries.stop or length)))
    elif isinstance(mask, mx.array) and mask.shape[-2] > 1:
        mask = mask[..., queries, :]
    return mask[rows] if isinstance(mask, mx.array) and mask.ndim == 4 and len(mask) > 1 else mask


def _in_blocks(
    whole: Attend, queries: mx.array, keys: mx.array, values: mx.array, mask: Mask, heads: int
) -> mx.array:
    """A block holds `heads` values for each pair of a query and a key."""
    count, _, length, _ = queries.shape
    seen = keys.shape[2]
    rows_a_block = max(BLOCK_SCORES // (heads * length * seen), 1)
    step = max(BLOCK_SCORES // (heads * seen), _LEAST_QUERIES)
    groups = [slice(start, start + rows_a_block) for start in range(0, count, rows_a_block)]
    blocks = [slice(start, min(start + step, length)) for start in range(0, length, step)]

    def block_call(arrays: Any, rows: slice, block: slice, after: list[mx.array]) -> tuple[Any, Any]:
        """A block's function and inputs. They wait for `after`, so only one block holds scores."""
        visible = slice(seen - length + block.stop if isinstance(mask, str) else seen)
        own = [arrays[0][rows, :, block], arrays[1][rows, :, visible], arrays[2][rows, :, visible]]
        tied: Any = mx.depends(own, after) if after else own
        return partial(whole, mask=_mask_of(mask, length, rows, block)), tied

    def join(pieces: list[mx.array]) -> mx.array:
        starts = range(0, len(pieces), len(blocks))
        return mx.concatenate([mx.concatenate(pieces[at : at + len(blocks)], axis=2) for at in starts])

    @autograd.CustomFunction
    def attention(*arrays: mx.array) -> mx.array:
        pieces: list[mx.array] = []
        for rows in groups:
            for block in blocks:
                function, own = block_call(arrays, rows, block, pieces[-1:])
                pieces.append(function(*own))
        return join(pieces)

    @attention.vjp
    def gradient(arrays: Any, cotangent: mx.array, _: Any) -> tuple[mx.array, ...]:
        pieces, sums = [], []
        after = [cotangent]
        for rows in groups:
            totals = [mx.zeros(array[rows].shape, mx.float32) for array in arrays[1:]]
            for block in blocks:
                function, own = block_call(arrays, rows, block, after)
                _, (piece, *added) = mx.vjp(function, own, [cotangent[rows, :, block]])
                unseen = [(0, 0), (0, 0), (0, seen - added[0].shape[2]), (0, 0)]
                totals = [total + mx.pad(more, unseen) for total, more in zip(totals, added, strict=True)]
                pieces.append(piece)
                after = [piece, *totals]
            sums.append(totals)
        summed = [mx.concatenate(list(own)).astype(keys.dtype) for own in zip(*sums, strict=True)]
        # Compute the three gradients together: a pending one would keep the last block's scores alive.
        return tuple(mx.depends([join(pieces), *summed], after))

    return attention(queries, keys, values)


def _attend(
    queries: mx.array, keys: mx.array, values: mx.array, mask: Any, scale: float, cap: float | None
) -> mx.array:
    if ops.widens(queries):
        wide = [array.astype(mx.float32) for array in (queries, keys, values)]
        return _attend(wide[0], wide[1], wide[2], mask, scale, cap).astype(queries.dtype)
    if cap is not None:  # MLX's fused attention cannot cap its scores.
        return _attend_unfused(queries * scale, keys, values, mask, cap)
    is_tower = keys.shape[1] == queries.shape[1] and (mask is None or getattr(mask, "ndim", 0) == 2)
    if is_tower and queries.shape[2] > 1 and ops.has_slow_exp(queries):
        return _attend_head_by_head(queries * scale, keys, values, mask)
    if not fast_paths.take("attention"):
        return _attend_unfused(queries * scale, keys, values, mask, None)
    return _fused(mx.fast.scaled_dot_product_attention, queries, keys, values, scale=scale, mask=mask)


def _fused(
    kernel: Attend, queries: mx.array, keys: mx.array, *rest: Any, mask: Any = None, **options: Any
) -> mx.array:
    if queries.shape[2] <= _VECTOR_KERNEL_QUERIES and autograd.needs_gradient():
        mask = _as_array(mask, queries.shape[2], keys.shape[2])
    return kernel(queries, keys, *rest, mask=mask, **options)


@contextmanager
def differentiable_everywhere() -> Iterator[None]:
    """Make a fallback model's calls to MLX's attention avoid the kernel that has no gradient."""
    kernel = mx.fast.scaled_dot_product_attention
    mx.fast.scaled_dot_product_attention = partial(_fused, kernel)
    try:
        yield
    finally:
        mx.fast.scaled_dot_product_attention = kernel


def _as_array(mask: mx.array | str | None, queries: int, keys: int) -> mx.array:
    if isinstance(mask, mx.array):
        return mask
    if mask is None:
        return mx.ones((queries, keys), mx.bool_)
    return mx.tri(queries, keys, keys - queries, mx.bool_)


def _attend_unfused(
    queries: mx.array, keys: mx.array, values: mx.array, mask: Any, cap: float | None
) -> mx.array:
    keys, values = (mx.repeat(x, queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    scores = ops.soft_cap((queries @ keys.swapaxes(2, 3)).astype(mx.float32), cap)
    if mask is not None:  # The lowest finite score keeps a wholly masked row finite.
        visible = _as_array(mask, queries.shape[2], keys.shape[2])
        scores = mx.where(visible, scores, mx.finfo(mx.float32).min)
    return mx.softmax(scores, axis=-1).astype(values.dtype) @ values


def _attend_head_by_head(
    queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | None
) -> mx.array:
    # The scores of a single head fit in the CPU's cache.
    outputs = []
    for head in range(queries.shape[1]):
        scores = queries[:, head] @ keys[:, head].swapaxes(1, 2)
        scores = scores if mask is None else mx.where(mask, scores, -math.inf)
        weights = ops.exp(scores - mx.stop_gradient(scores.max(axis=-1, keepdims=True)))
        outputs.append((weights @ values[:, head]) / weights.sum(axis=-1, keepdims=True))
    return mx.stack(outputs, axis=1)
