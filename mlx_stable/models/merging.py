"""The common way to show a decoder an image: its features take the place of image tokens."""

from abc import ABC, abstractmethod
from typing import ClassVar

import mlx.core as mx
import numpy as np

from mlx_stable.core.errors import InputError
from mlx_stable.models import encoder
from mlx_stable.models.base import EncodedSequence, Model, NumpyArrays, TowerWork
from mlx_stable.models.decoder import Inputs
from mlx_stable.models.images import ImagePlan


class MergingModel(Model, ABC):
    names: ClassVar[dict[str, str]] = {
        "model.language_model.": "language_model.model.",
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.multi_modal_projector.": "multi_modal_projector.",
        "lm_head.": "language_model.lm_head.",
    }
    older_names: ClassVar[dict[str, str]] = {
        "model.vision_tower.vision_model.": "vision_tower.vision_model.",
        "vision_tower.": "vision_tower.vision_model.",
    }

    @abstractmethod
    def encode_image(self, tiles: mx.array, plan: ImagePlan) -> mx.array:
        """Features of shape (image tokens, width), one image after another."""

    @property
    def image_token_id(self) -> int:
        return self.config["image_token_id" if "image_token_id" in self.config else "image_token_index"]

    @property
    def pooling(self) -> int:
        """The side of the square of patches that makes one token."""
        return 1

    @property
    def patch_size(self) -> int:
        return self.vision["patch_size"]

    def patch_grid(self, plan: ImagePlan) -> tuple[int, int]:
        return plan.tile[0] // self.patch_size, plan.tile[1] // self.patch_size

    def squares(self, hidden: mx.array, plan: ImagePlan) -> mx.array:
        """The squares of patches that each make a token. Several images count as one tall image."""
        return encoder.squares(hidden.reshape(-1, self.patch_grid(plan)[1], hidden.shape[-1]), self.pooling)

    def tower_work(self, plan: ImagePlan) -> TowerWork:
        rows, columns = self.patch_grid(plan)
        return TowerWork(
            plan.tiles,
            rows * columns,
            plan.tiles * rows * columns // self.pooling**2,
            self.vision.get("embed_dim") or self.vision["hidden_size"],
            self.vision.get("num_heads") or self.vision["num_attention_heads"],
            self.vision.get("depth") or self.vision["num_hidden_layers"],
        )

    @property
    def filler_id(self) -> int:
        """The id embedded in place of the image token, which may lie past the end of the table."""
        filler = self.text.get("pad_token_id") or 0
        return filler if 0 <= filler < self.vocabulary_size else 0

    def embed(self, rows: list[EncodedSequence], token_ids: np.ndarray) -> Inputs:
        return super().embed(rows, np.where(token_ids == self.image_token_id, self.filler_id, token_ids))

    def attach_images(self, rows: list[EncodedSequence], token_ids: np.ndarray, inputs: Inputs) -> None:
        inputs["embeddings"] = self.place(self.joined_features(rows), token_ids, inputs["embeddings"])

    def joined_features(self, rows: list[EncodedSequence]) -> mx.array:
        for row in rows:
            slots, available = (row.token_ids == self.image_token_id).sum(), sum(map(len, row.features))
            if slots != available:
                raise InputError(
                    f"A row has {slots} image tokens for {available} image features. "
                    "The model's processor settings do not match its config.json."
                )
        return mx.concatenate([features.astype(mx.float32) for row in rows for features in row.features])

    def place(self, features: mx.array, token_ids: np.ndarray, grid: mx.array) -> mx.array:
        flat = grid.flatten(0, 1)
        flat[mx.array(np.flatnonzero(token_ids == self.image_token_id))] = features
        return flat.reshape(grid.shape)

    def processor_images(self, arrays: NumpyArrays) -> list[np.ndarray]:
        """Each image of a processor's output, as (height, width, 3)."""
        return list(arrays["pixel_values"].transpose(0, 2, 3, 1))

    def attach_pixels(self, rows: list[EncodedSequence], arrays: NumpyArrays, real: np.ndarray) -> None:
        images = self.processor_images(arrays) if "pixel_values" in arrays else []
        for row in rows:
            while images and sum(map(len, row.features)) < (row.token_ids == self.image_token_id).sum():
                image = images.pop(0)
                row.plans.append(ImagePlan.single_tile((image.shape[0], image.shape[1])))
                row.features.append(self.encode_image(mx.array(image[None], mx.float32), row.plans[-1]))
        if images:
            raise InputError("pixel_values has more images than input_ids has image tokens for.")
