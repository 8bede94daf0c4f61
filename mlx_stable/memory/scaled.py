"""A footprint for rows that were not known when the plan was made."""

import math
from collections.abc import Sequence
from dataclasses import replace

from mlx_stable.memory import measure
from mlx_stable.memory.footprint import Footprint
from mlx_stable.models.prefill import BRANCH_TOKENS
from mlx_stable.processing import pixels
from mlx_stable.processing.tokens import PlacedImage


class ScaledFootprint(Footprint):
    """The figures of a planned row, in proportion to a new row's tokens and patches. Nothing is measured."""

    def __init__(self, planned: Footprint, tokens: int, images: Sequence[PlacedImage], width: int) -> None:
        """The new row's prompt has `tokens`. Each slot of the key-value cache holds up to `width`."""
        vars(self).update(vars(planned))
        self._scoring_scale = 0
        self._generation_scale = width / self.tokens
        self._reading_scale = max(tokens, BRANCH_TOKENS) / self.tokens
        self._images = len(images)
        if not (images and self.features.recipe):
            return
        image = planned._image
        share = max(measure.patches(self.model, placed.plan) for placed in images) / self._patches
        scaled = replace(
            image, features=share * image.features, encoding=share * image.encoding, tiles=share * image.tiles
        )
        self._of_image = lambda: scaled
        decoded = sum(3 * math.prod(placed.image.size) for placed in images)
        self._resizing = decoded + max(pixels.working_bytes(one.image.size, one.plan) for one in images)
