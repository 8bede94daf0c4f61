"""Gets an image's features: from the cache, or by decoding, MLX preprocessing and the vision tower."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_stable.core import storage
from mlx_stable.data import images
from mlx_stable.models import autograd, fast_paths
from mlx_stable.models.base import Model
from mlx_stable.models.images import ImagePlan, ImageRecipe
from mlx_stable.processing import pixels
from mlx_stable.processing.feature_cache import FeatureCache, StoredArray
from mlx_stable.processing.stopwatch import Stopwatch
from mlx_stable.processing.tokens import PlacedImage

FEATURES_VERSION = 1
"""Part of every cache key. Raise it when preprocessing or a tower's forward changes its result."""


@dataclass(frozen=True)
class FetchedImage:
    key: str
    content: StoredArray | np.ndarray
    """Cached features, or else decoded pixels."""


@dataclass(frozen=True)
class Tiles:
    """An image that is ready for the tower."""

    key: str
    plan: ImagePlan
    pixels: mx.array


class FeatureSource:
    def __init__(
        self,
        model: Model,
        recipe: ImageRecipe | None,
        cache: FeatureCache | None,
        weights_id: str,
        stopwatch: Stopwatch,
        encodes: bool = True,
    ) -> None:
        """Without `encodes`, images stop at tiles, for an adapter that trains the tower or projector."""
        self.model, self.recipe = model, recipe
        self.encodes = encodes
        self.cache = cache if encodes else None
        self.encoded = self.hits = 0
        self.images_at_once = 1
        """How many images go through the tower together. The memory plan sets this."""
        self.stopwatch = stopwatch
        self._quantized = [str(pair) for pair in model.quantized_at_load.items() if model.is_visual(pair[0])]
        self._settings = storage.digest_values(
            (FEATURES_VERSION, images.DECODER_VERSION, weights_id, model.precision.dtype_name),
            recipe and (int(recipe.resample), recipe.rescale, recipe.mean, recipe.std),
        )
        self.weights_key = storage.digest_values(
            self._settings, list(map(str, model.quantized_at_load.items()))
        )
        """A hash of the base model's weights, as they are loaded."""

    def fetch(self, placed: PlacedImage) -> FetchedImage:
        """Reads an image's cached features, or else decodes the image. Runs in a worker."""
        key, source = self.key(placed), placed.image.source
        with self.stopwatch("read"):
            if self.cache and (stored := self.cache.get(key)):
                return FetchedImage(key, stored)
            content = placed.image.verified_bytes()
        with self.stopwatch("decode"):
            return FetchedImage(key, images.decode(content, source.label))

    def load(self, placed: PlacedImage, fetched: FetchedImage | None) -> mx.array | Tiles:
        """Puts a fetched image on the device, as cached features or as tiles."""
        # The key changes if a block of the tower has been promoted since the fetch.
        if fetched is None or fetched.key != self.key(placed):
            fetched = self.fetch(placed)
        content = fetched.content
        with self.stopwatch("cache_read"):
            if isinstance(content, np.ndarray) and self.cache:  # An earlier batch may have stored it by now.
                content = self.cache.get(fetched.key) or content
            if isinstance(content, StoredArray):
                self.hits += 1
                return content.to_device()
        assert self.recipe is not None
        with self.stopwatch("preprocess"):
            tiles = pixels.preprocess(content, placed.plan, self.recipe, placed.image.view)
            mx.eval(tiles)
        return Tiles(fetched.key, placed.plan, tiles) if self.encodes else tiles

    def encode(self, group: list[Tiles]) -> list[mx.array]:
        """Encodes images of one shape in one pass through the tower."""
        with self.stopwatch("vision_tower"):
            encoded, are_finite = fast_paths.with_fallback(partial(self._run_tower, group))
        self.encoded += len(group)
        with self.stopwatch("cache_write"):
            for image, features, is_finite in zip(group, encoded, are_finite, strict=True):
                if self.cache and is_finite:
                    self.cache.put(image.key, StoredArray.of(features))
        return encoded

    @autograd.no_grad()
    def _run_tower(self, group: list[Tiles]) -> tuple[list[mx.array], list[mx.array]]:
        """Each image's features, and whether they are finite."""
        joined = self.model.image_features(mx.concatenate([one.pixels for one in group]), group[0].plan)
        # The tower's last product was in the compute dtype, so narrowing nearly always loses nothing.
        wide = mx.split(joined, len(group))
        narrow = [features.astype(self.model.precision.compute_dtype) for features in wide]
        are_exact = [mx.array_equal(*pair) for pair in zip(narrow, wide, strict=True)]
        mx.eval(are_exact, are_finite := [mx.isfinite(features).all() for features in wide])
        return [narrow[n] if is_exact else wide[n] for n, is_exact in enumerate(are_exact)], are_finite

    def keep_nothing(self) -> None:
        """Stops writing to the cache, since photos seen once would evict the training photos."""
        if self.cache:
            self.cache.is_accepting = False

    @contextmanager
    def bypassing_cache(self) -> Iterator[None]:
        """Turns the cache off, for checks that must run the tower or that change its precision."""
        cache, self.cache = self.cache, None
        try:
            yield
        finally:
            self.cache = cache

    def decoder_key(self) -> str:
        """A hash of everything in the base model that the decoder's results depend on."""
        return storage.digest_values(self.weights_key, sorted(self.model.precision.promoted))

    def key(self, placed: PlacedImage) -> str:
        altered = sorted(filter(self.model.is_visual, self.model.precision.promoted)) + self._quantized
        return storage.digest_values(self._settings, altered, placed.image.identity, placed.plan)
