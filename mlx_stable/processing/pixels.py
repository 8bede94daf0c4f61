"""Resize, pad, tile and normalise in MLX, on the default device, from uint8."""

import math
from collections.abc import Callable
from functools import lru_cache

import mlx.core as mx
import numpy as np
from PIL.Image import Resampling

from mlx_stable.models.images import ImagePlan, ImageRecipe, Size

_BAND = 32
"""Output lines that share one small weight matrix. A single dense matrix would be almost all zeros."""
STRIP_BYTES = 2**23
"""A large photo is widened to float32 only this much at a time."""


def _bicubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)


_FILTERS: dict[Resampling, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    Resampling.BILINEAR: (1, lambda x: 1 - x),
    Resampling.BICUBIC: (2, _bicubic),
    Resampling.LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def preprocess(pixels: np.ndarray, plan: ImagePlan, recipe: ImageRecipe) -> mx.array:
    """(height, width, 3) uint8 -> (tiles, tile height, tile width, 3) float32."""
    image = mx.array(pixels)
    for size in plan.resizes:
        image = resize(image, size, recipe.resample)
    (rows, columns), (height, width) = plan.grid, plan.tile
    canvas = image[plan.crop[0] :, plan.crop[1] :][: rows * height, : columns * width]
    canvas = mx.pad(
        canvas, [(0, rows * height - len(canvas)), (0, columns * width - canvas.shape[1]), (0, 0)]
    )
    tiles = canvas.reshape(rows, height, columns, width, 3).swapaxes(1, 2).flatten(0, 1)
    if plan.thumbnail:
        tiles = mx.concatenate([tiles, resize(image, plan.tile, recipe.resample)[None]])
    return (tiles.astype(mx.float32) * recipe.rescale - mx.array(recipe.mean)) / mx.array(recipe.std)


def working_bytes(size: Size, plan: ImagePlan) -> int:
    """The most that `preprocess` holds: three 8-bit copies and a strip, or else the tiles in float32."""
    sizes = [size, *plan.resizes]
    largest = 3 * max(height for height, _ in sizes) * max(width for _, width in sizes)
    tiles = 3 * plan.tiles * math.prod(plan.tile)
    return max(3 * largest + 4 * min(STRIP_BYTES, 4 * largest), largest + 10 * tiles)


def resize(image: mx.array, size: Size, resample: Resampling) -> mx.array:
    """Pillow's antialiased resize: one axis, then the other, each rounded to 8 bits."""
    height, width, _ = image.shape
    # Each pass clips, so the order matters. Pillow takes the height first when that shrinks far more.
    if height - size[0] > max(2 * (width - size[1]), 0):
        image = _resize_first_axis(image, size[0], resample)
    if width != size[1]:
        image = _resize_first_axis(image.swapaxes(0, 1), size[1], resample).swapaxes(0, 1)
    return _resize_first_axis(image, size[0], resample)


def _resize_first_axis(image: mx.array, length: int, resample: Resampling) -> mx.array:
    if len(image) == length:
        return image
    lines, weights = _bands(len(image), length, resample)
    source, strips = mx.contiguous(image.flatten(1)), []
    step = max(STRIP_BYTES // (4 * source.shape[1] * max(lines.shape[1], _BAND)), 1)
    for start in range(0, len(lines), step):
        bands = source[mx.array(lines[start : start + step])].astype(mx.float32)
        # Casting truncates, so adding a half first rounds as Pillow does.
        mixed = (mx.array(weights[start : start + step]) @ bands).flatten(0, 1) + 0.5
        strips.append(mx.clip(mixed, 0, 255).astype(mx.uint8))
        if len(lines) > step:
            mx.eval(strips[-1])
    return mx.concatenate(strips)[:length].reshape(length, *image.shape[1:])


@lru_cache(maxsize=32)
def _bands(source: int, target: int, resample: Resampling) -> tuple[np.ndarray, np.ndarray]:
    """For each band, the source lines that it reads and its weights over them."""
    support, kernel = _FILTERS[resample]
    stretch = max(source / target, 1)
    outputs = np.minimum(np.arange(-(-target // _BAND) * _BAND), target - 1).reshape(-1, _BAND)
    centres = (outputs + 0.5) * source / target
    first = np.maximum(np.floor(centres[:, 0] - support * stretch), 0).astype(int)
    last = np.minimum(np.ceil(centres[:, -1] + support * stretch), source).astype(int)
    lines = first[:, None] + np.arange((last - first).max())
    distances = np.abs(lines[:, None, :] + 0.5 - centres[:, :, None]) / stretch
    weights = np.where((distances < support) & (lines[:, None, :] < source), kernel(distances), 0)
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.minimum(lines, source - 1).astype(np.int32), weights.astype(np.float32)
