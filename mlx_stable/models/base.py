"""What a model family provides, and the forward pass that all of them share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.nn.utils import checkpoint

from mlx_stable.errors import InputError
from mlx_stable.models import decoder
from mlx_stable.models.decoder import Context, Inputs
from mlx_stable.models.images import ImagePlan, ImageRecipe
from mlx_stable.models.layout import TokenLayout
from mlx_stable.models.precision import Precision


@dataclass
class Row:
    """One unpadded sequence with its encoded images."""

    token_ids: np.ndarray
    features: list[mx.array] = field(default_factory=list)
    plans: list[ImagePlan] = field(default_factory=list)
    visible_tiles: np.ndarray | None = None
    """(tokens, images, tiles), when a processor has already said which token sees which tile."""


@dataclass(frozen=True)
class TowerWork:
    """The size of a vision tower's work on one image, for estimates of time and memory."""

    sequences: int
    tokens: int
    """Patches in each sequence."""
    features: int
    """Vectors that come out."""
    width: int
    heads: int
    layers: int


class Model(ABC):
    """An mlx-vlm module tree behind a stateless forward pass. The tree's own `__call__` is never used."""

    recipe: ClassVar[type[ImageRecipe]]
    renames: ClassVar[dict[str, str]]
    """Prefixes of checkpoint weight names, and what mlx-vlm calls them. The first match applies."""
    decoder_path: ClassVar[str]
    """The module with `embed_tokens`, `layers` and `norm`."""
    images_reach_earlier_tokens: ClassVar[bool] = False

    def __init__(self, module: nn.Module, config: dict[str, Any], dtype_name: str) -> None:
        self.module, self.config = module, config
        self.precision = Precision(module, dtype_name)
        self.decoder = dict(module.named_modules())[self.decoder_path]
        self.head = module.language_model.lm_head
        self.vocabulary_size: int = config["text_config"]["vocab_size"]

    @classmethod
    def adapt_config(cls, config: dict[str, Any]) -> None:
        """Add the keys that mlx-vlm spells differently from transformers."""

    @abstractmethod
    def encode_image(self, tiles: mx.array, plan: ImagePlan) -> mx.array:
        """Features for the decoder, from normalised tiles of shape (tiles, height, width, 3)."""

    @abstractmethod
    def tower_work(self, plan: ImagePlan) -> TowerWork: ...

    @abstractmethod
    def attach_images(self, rows: list[Row], inputs: Inputs) -> None:
        """Put the rows' features into `inputs`, whose "embeddings" are still (rows, length, width)."""

    @abstractmethod
    def read_processor_images(self, rows: list[Row], arrays: dict[str, np.ndarray], real: np.ndarray) -> None:
        """Encode a transformers processor's pixels into `rows`. `real` marks the tokens that are not padding."""

    def layer(self, layer: nn.Module, hidden: mx.array, context: Context, only: mx.array | None) -> mx.array:
        return decoder.causal_layer(layer, hidden, context, only)

    def cross_attended_tokens(self, layer: nn.Module, images: int, tower: TowerWork | None) -> int:
        """How many image features `layer` projects and attends to, besides the row's own tokens."""
        return 0

    def adapter_targets(self) -> list[str]:
        """Every projection in the decoder's layers."""
        return sorted(
            name
            for name, module in self.module.named_modules()
            if name.startswith(f"{self.decoder_path}.layers.")
            and isinstance(module, nn.Linear | nn.QuantizedLinear)
        )

    def prepare(self, rows: list[Row], sources: np.ndarray, cells: np.ndarray | None) -> Inputs:
        """The decoder's inputs, laid out as `TokenLayout` describes."""
        token_ids = np.empty(sources.shape, np.int32)
        for padded, row in zip(token_ids, rows, strict=True):
            # Padding is never seen or scored, so any real token serves and no pad token is needed.
            padded[:] = row.token_ids[0]
            padded[: len(row.token_ids)] = row.token_ids
        inputs = {
            "embeddings": self.decoder.embed_tokens(mx.array(token_ids)).astype(mx.float32),
            "sources": mx.array(sources),
        }
        if cells is not None:
            inputs["cells"] = mx.array(cells)
        if any(row.features for row in rows):
            self.attach_images(rows, inputs)
        inputs["embeddings"] = _layout(inputs).collect(inputs["embeddings"])
        return inputs

    def hidden_states(
        self, inputs: Inputs, only: mx.array | None = None, recompute: bool = False
    ) -> mx.array:
        """Final, normalised states of every token, or of those that `only` indexes.

        With `recompute`, the backward pass runs each layer again instead of keeping its activations.
        """
        text = self.config["text_config"]
        context = Context(
            self.precision, _layout(inputs), inputs, text["num_attention_heads"], text["num_key_value_heads"]
        )
        hidden = inputs["embeddings"]
        for layer in self.decoder.layers:
            is_last = layer is self.decoder.layers[-1]
            run = partial(self.layer, layer, context=context, only=only if is_last else None)
            hidden = (checkpoint(layer, run) if recompute else run)(hidden)
        return self.decoder.norm(hidden)

    def project(self, hidden: mx.array) -> mx.array:
        """Float32 logits."""
        return self.precision.run(self.head, self.head, hidden)

    def logits(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        """Logits for a transformers processor's output."""
        token_ids = arrays.get("input_ids")
        if token_ids is None or token_ids.ndim != 2:
            raise InputError("logits() needs input_ids of shape (rows, tokens).")
        real = arrays.get("attention_mask", np.ones_like(token_ids)).astype(bool)
        rows = [Row(ids[keep]) for ids, keep in zip(token_ids, real, strict=True)]
        if "pixel_values" in arrays:
            self.read_processor_images(rows, arrays, real)
        sources = np.arange(real.size, dtype=np.int32).reshape(real.shape)
        right_padded = np.arange(real.shape[1]) < real.sum(axis=1, keepdims=True)
        hidden = self.hidden_states(self.prepare(rows, sources, None), mx.array(sources[right_padded]))
        logits = np.zeros((*real.shape, self.vocabulary_size), np.float32)
        logits[real] = np.array(self.project(hidden))
        return logits


def _layout(inputs: Inputs) -> TokenLayout:
    return TokenLayout(inputs["sources"], inputs.get("cells"))


def replace_image_tokens(rows: list[Row], inputs: Inputs, image_token_id: int) -> None:
    """`attach_images` for families whose features take the place of image tokens."""
    shape = inputs["embeddings"].shape
    places = []
    for index, row in enumerate(rows):
        positions = np.flatnonzero(row.token_ids == image_token_id)
        available = sum(len(features) for features in row.features)
        if row.features and len(positions) != available:
            raise InputError(
                f"A row has {len(positions)} image tokens for {available} image features. "
                "The model's processor settings do not match its config.json."
            )
        if row.features:
            places.append(positions + index * shape[1])
    embeddings = inputs["embeddings"].flatten(0, 1)
    features = mx.concatenate([features.astype(mx.float32) for row in rows for features in row.features])
    embeddings[mx.array(np.concatenate(places))] = features
    inputs["embeddings"] = embeddings.reshape(shape)
