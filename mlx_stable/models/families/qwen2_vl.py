"""Qwen2-VL: images at their own resolution, and positions with three axes. Later Qwens build on it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_stable.errors import BadRow
from mlx_stable.models import encoder, masks, rotary
from mlx_stable.models.base import Config, EncodedSequence, Implemented, pad_rows
from mlx_stable.models.decoder import Attention, Context, Inputs
from mlx_stable.models.images import CLIP_COLOURS, ImagePlan, ImageRecipe, Size
from mlx_stable.models.merging import MergingModel

_MAX_ASPECT_RATIO = 200


class QwenRecipe(ImageRecipe):
    image_token = "<|image_pad|>"
    defaults: ClassVar[dict[str, Any]] = {
        **CLIP_COLOURS,
        "resample": 3,
        "patch_size": 14,
        "merge_size": 2,
        "size": {},
    }

    def unlimited_plan(self, size: Size) -> ImagePlan:
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            raise BadRow(f"an image is over {_MAX_ASPECT_RATIO} times as long as it is wide. Crop or pad it.")
        step, limits = self._step, self.settings["size"] | self.settings
        least = limits.get("min_pixels") or limits.get("shortest_edge", 56 * 56)
        most = limits.get("max_pixels") or limits.get("longest_edge", 28 * 28 * 1280)
        if self.max_tokens:
            most = min(most, self.max_tokens * step**2)
            least = min(least, most // 4)
        capped = self.capped(size)
        steps = [round(side / step) for side in capped]
        if math.prod(steps) * step**2 > most:
            steps = [max(math.floor(side / math.sqrt(math.prod(capped) / most) / step), 1) for side in capped]
        elif math.prod(steps) * step**2 < least:
            steps = [math.ceil(side * math.sqrt(least / math.prod(capped)) / step) for side in capped]
        return ImagePlan.whole(capped, (steps[0] * step, steps[1] * step))

    def run_length(self, plan: ImagePlan) -> int:
        return math.prod(plan.tile) // self._step**2

    @property
    def _step(self) -> int:
        return self.settings["patch_size"] * self.settings["merge_size"]


class Qwen2VL(MergingModel):
    recipe = QwenRecipe
    projector_paths: ClassVar[tuple[str, ...]] = ("vision_tower.merger",)
    names: ClassVar[dict[str, str]] = {
        "model.language_model.": "language_model.model.",
        "model.visual.": "vision_tower.",
        "lm_head.": "language_model.lm_head.",
    }
    older_names: ClassVar[dict[str, str]] = {"model.": "language_model.model.", "visual.": "vision_tower."}
    default_sections: ClassVar[list[int]] = [16, 24, 24]

    @classmethod
    def implemented(cls, config: Config) -> Implemented:
        return {
            "rope_type": (config["text_config"]["rope_parameters"]["rope_type"], ["default"]),
            "spatial_merge_size": (config["vision_config"]["spatial_merge_size"], [2]),
        }

    @classmethod
    def adapt_config(cls, config: Config) -> None:
        text = config["text_config"]
        text["rope_parameters"].setdefault("mrope_section", cls.default_sections)
        text["rope_scaling"] = text["rope_parameters"] | {"type": "default"}
        config["vision_config"]["model_type"] = config["model_type"]
        # mlx-vlm reads these models' text settings from the top level.
        config.update({key: value for key, value in text.items() if key not in config})

    @property
    def pooling(self) -> int:
        return self.vision["spatial_merge_size"]

    def frequency_axes(self, sections: list[int], count: int) -> np.ndarray:
        """Which of time, row and column drives each frequency."""
        return np.repeat([0, 1, 2], sections)

    def embed(self, rows: list[EncodedSequence], token_ids: np.ndarray) -> Inputs:
        rope = self.text["rope_parameters"]
        width = int(self.head_width(0) * rope.get("partial_rotary_factor", 1))
        rates = rotary.frequencies(width, rope["rope_theta"])
        positions = [
            rotary.multimodal_positions(
                row.token_ids == self.image_token_id,
                [
                    (down // self.pooling, across // self.pooling)
                    for down, across in map(self.patch_grid, row.plans)
                ],
            )
            for row in rows
        ]
        axes = mx.array(self.frequency_axes(rope["mrope_section"], len(rates)))
        angles = mx.array(pad_rows(positions, token_ids.shape[1]))[:, None, :, :][..., axes] * mx.array(rates)
        return super().embed(rows, token_ids) | {"angles": angles}

    def attention(self, index: int, context: Context) -> Attention:
        mask = masks.causal(context.layout.sources.shape[1], self.window(index))
        return Attention(self.head_width(index), rotary.by_angles(context.inputs["angles"]), mask)

    def encode_image(self, tiles: mx.array, plan: ImagePlan) -> mx.array:
        (hidden,) = self.tower_states(tiles, plan)
        merger = self.module.vision_tower.merger
        merged = self.merged(merger.ln_q(hidden), plan)
        return self.precision.run(merger, lambda x: merger.mlp[2](nn.gelu(merger.mlp[0](x))), merged)

    def merged(self, hidden: mx.array, plan: ImagePlan) -> mx.array:
        return encoder.squares(hidden.reshape(*self.patch_grid(plan), -1), self.pooling).flatten(1)

    def embed_patches(self, tiles: mx.array, plan: ImagePlan) -> mx.array:
        convolution = self.module.vision_tower.patch_embed.proj

        def block(x: mx.array) -> mx.array:
            # A still image is the same frame repeated, so the kernel's frames add up to one matrix.
            matrix = convolution.weight.astype(mx.float32).sum(axis=1).flatten(1).astype(x.dtype)
            return x @ matrix.T + convolution.get("bias", 0)

        patches = encoder.squares(tiles[0], self.vision["patch_size"]).flatten(1)
        return self.precision.run(convolution, block, patches)[None]

    def tower_states(self, tiles: mx.array, plan: ImagePlan, inner: Sequence[int] = ()) -> Iterator[mx.array]:
        """The (1, patches, width) states, in reading order, after each `inner` block and at the end."""
        hidden = self.embed_patches(tiles, plan)
        head_width = hidden.shape[-1] // self.vision["num_heads"]
        rates = rotary.frequencies(head_width // 2, self.vision["rope_parameters"]["rope_theta"])
        angles = rotary.grid_angles(*self.patch_grid(plan), rates, rates)
        for index, block in enumerate(self.module.vision_tower.blocks):
            hidden = hidden + self.tower_attention(index, block.attn, block.norm1(hidden), angles, plan)
            hidden = hidden + self.tower_mlp(block.mlp, block.norm2(hidden))
            if index in inner:
                yield hidden
        yield hidden

    def tower_attention(
        self, index: int, module: nn.Module, x: mx.array, angles: mx.array, plan: ImagePlan
    ) -> mx.array:
        style = Attention(2 * angles.shape[-1], rotary.by_angles(angles), None)
        return encoder.attention(self.precision, module, style, x)

    def tower_mlp(self, module: nn.Module, x: mx.array) -> mx.array:
        return encoder.mlp(self.precision, module, self.vision["hidden_act"], x)

    def processor_images(self, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        patch, side, grids = self.vision["patch_size"], self.pooling, arrays["image_grid_thw"]
        images = []
        for (_, rows, columns), flat in zip(
            grids, np.split(arrays["pixel_values"], grids.prod(axis=1).cumsum()[:-1]), strict=True
        ):
            frame = flat.reshape(rows // side, columns // side, side, side, 3, -1, patch, patch)[
                :, :, :, :, :, 0
            ]
            images.append(frame.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3))
        return images
