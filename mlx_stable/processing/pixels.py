"""Resize, pad, tile and normalise in MLX, on the default device, from uint8."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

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
    padding = [(0, rows * height - len(canvas)), (0, columns * width - canvas.shape[1]), (0, 0)]
    canvas = mx.pad(canvas, padding)
    tiles = canvas.reshape(rows, height, columns, width, 3).swapaxes(1, 2).flatten(0, 1)
    if plan.thumbnail:
        tiles = mx.concatenate([tiles, resize(image, plan.tile, recipe.resample)[None]])
    return (tiles.astype(mx.float32) * recipe.rescale - mx.array(recipe.mean)) / mx.array(recipe.std)


def working_bytes(size: Size, plan: ImagePlan) -> int:
    """The most that `preprocess` holds: the photo, its 8-bit results, and a strip or the float32 tiles."""
    passes = [(old, new) for old, new in pairwise([size, *plan.resizes]) if old != new]
    areas = (max(old[0] * new[1], new[0] * old[1], math.prod(new)) for old, new in passes)
    result = 3 * max(areas, default=0)
    photo, tiles = 3 * math.prod(size), 3 * plan.tiles * math.prod(plan.tile)
    return photo + max(3 * result + 3 * min(STRIP_BYTES, 8 * max(photo, result)), result + 10 * tiles)


def resize(image: mx.array, size: Size, resample: Resampling) -> mx.array:
    """Pillow's antialiased resize: one axis, then the other, each rounded to 8 bits."""
    height, width, _ = image.shape
    # Each pass clips, so order matters. Pillow resizes the height first when the height shrinks far more.
    if height - size[0] > max(2 * (width - size[1]), 0):
        image = _resize_first_axis(image, size[0], resample)
    if width != size[1]:
        image = _resize_first_axis(image.swapaxes(0, 1), size[1], resample).swapaxes(0, 1)
    return _resize_first_axis(image, size[0], resample)


def _resize_first_axis(image: mx.array, length: int, resample: Resampling) -> mx.array:
    if len(image) == length:
        return image
    lines, weights = _bands(len(image), length, resample)
    step, strips = max(STRIP_BYTES // (12 * max(lines.size, length)), 1), []
    sources, mixes = mx.array(lines), mx.array(weights)
    for start in range(0, image.shape[1], step):
        bands = mx.contiguous(image[:, start : start + step]).flatten(1)[sources].astype(mx.float32)
        # Casting truncates, so adding a half first rounds as Pillow does.
        mixed = (mixes @ bands).flatten(0, 1)[:length] + 0.5
        strips.append(mx.clip(mixed, 0, 255).astype(mx.uint8).reshape(length, -1, 3))
        del bands, mixed
        if image.shape[1] > step:
            mx.eval(strips[-1])
    return mx.concatenate(strips, axis=1)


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
