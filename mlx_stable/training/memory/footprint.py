"""The peak memory of a strategy, put together from what was measured on the worst rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_stable.adapters.lora import Adapter
from mlx_stable.models import ops
from mlx_stable.models.images import Size
from mlx_stable.models.weights import Leaf
from mlx_stable.processing import pixels
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.split import Split
from mlx_stable.training.memory import measure
from mlx_stable.training.memory.layer_by_layer import Stages
from mlx_stable.training.memory.plan import Strategy, Way
from mlx_stable.training.objectives.base import Objective
from mlx_stable.training.objectives.log_probs import chunk_tokens
from mlx_stable.training.shards import BYTES_A_WEIGHT

_MARGIN, _TRANSIENT_MARGIN = 1.05, 0.08
_STATE_COPIES = 5
"""Of the adapter: its weights, two moments, the summed gradient and the last sound weights."""
_OPTIMIZER_COPIES = 9
_STAGE_COPIES = 4
"""Of a layer's gradient in full fine-tuning: as it is made, unscaled, joined into a message, and summed."""
_BUCKET_PADDING = 1.125


@dataclass(frozen=True)
class Peak:
    total: int
    transient: int
    """The part of it that comes and goes within a layer, a block or the optimizer."""
    cause: str
    """What sets it: "row", "image" or "adapter"."""


class Footprint:
    def __init__(
        self,
        objective: Objective,
        trained: Adapter | None,
        loader: Loader,
        others: list[Split],
        new_tokens: int,
        has_rates: bool,
        freezes: bool,
        sampled_rows: int = 0,
    ) -> None:
        """With nothing `trained`, it is for scoring. `others` are only scored, and `new_tokens` generated.

        If it is the generated answers that are trained on, `sampled_rows` are answered together.
        """
        model, split = objective.model, loader.split
        self.model, self.trains, self.trains_images = (
            model,
            trained is not None,
            trained is not None and not loader.features.encodes,
        )
        rows, self.features, self.generates = split.stats.rows, loader.features, new_tokens > 0
        self.tokens, self._scored = int(rows["tokens"].max()), int(rows["scored"].max())
        self.sampled_rows, self.shared_tokens, supervised = sampled_rows, 0, int(rows["supervised"].max())
        if sampled_rows:
            self.shared_tokens = self.tokens
            self.tokens, self._scored, supervised = self.tokens + new_tokens, new_tokens, new_tokens
        self.longest_row = split.examples.problem(rows["index"][rows["tokens"].argmax()], "")
        self._images = int(rows["images"].max())
        longest = max(int(one.stats.rows["tokens"].max()) for one in [split, *others])
        self._scoring_scale = longest / self.tokens if others or not trained else 0
        self._generation_scale = (longest + new_tokens) / self.tokens if new_tokens else 0
        self._adapter_bytes = trained.installed.nbytes if trained else 0
        self._state_bytes = (_STATE_COPIES + bool(others) + has_rates) * self._adapter_bytes
        self._stage_bytes = 0
        self._head = cache(partial(measure.measure_head, model, trained))
        self._image, self._resizing, self.largest_image = measure.ImageFootprint(), 0, self.longest_row

        worst = int(rows["index"][np.lexsort((rows["tokens"], rows["images"]))[-1]])
        self._of_rows: Callable[[int], measure.RowFootprint]
        if model.layers:
            shape = split.tokenize(worst), self.tokens, supervised
            self._of_rows = cache(partial(measure.measure_rows, model, trained, *shape))
        else:
            whole = measure.measure_whole(
                objective, trained, loader.load([int(rows["index"][rows["tokens"].argmax()])])
            )
            self._of_rows = lambda _: whole
        self.frozen_tokens = 0
        """The most that follow a frozen prefix."""
        if freezes:
            every = np.concatenate([one.stats.rows for one in [split, *others]])
            frozen = every[every["prefix"] > 0]
            self.frozen_tokens, prefix = (
                int((frozen["tokens"] - frozen["prefix"]).max()),
                int(frozen["prefix"].max()),
            )
            shape = shape[0], prefix + self.frozen_tokens, shape[2]
            self._of_frozen_rows = cache(partial(measure.measure_rows, model, trained, *shape, prefix=prefix))
        distinct = np.unique(np.concatenate([one.stats.images["content"] for one in [split, *others]]))
        self._distinct_images, self._patches = len(distinct), 1
        self._measure_images(trained if self.trains_images else None, loader, [split, *others])
        self._base = measure.in_use()

    def hold_whole_weights(self, trained: Adapter, ranks: int) -> None:
        """Count full fine-tuning's state. In one float32 process, the model's weights are the master ones."""
        is_shared = ranks == 1 and self.model.precision.compute_dtype == mx.float32
        self._state_bytes = (BYTES_A_WEIGHT - mx.float32.size * is_shared) * trained.size // ranks
        stages = Stages.of(self.model, trained.split(trained.installed)).from_last_to_first
        self._stage_bytes = mx.float32.size * max(sum(one.size for one in stage.values()) for stage in stages)
        self._adapter_bytes = mx.float32.size * max(map(math.prod, trained.shapes.values()))

    def _measure_images(self, trained: Adapter | None, loader: Loader, splits: list[Split]) -> None:
        recipe, found = loader.features.recipe, dict[Size, tuple[Split, int]]()
        for split in splits if recipe else ():
            sizes, first = np.unique(split.stats.images[["height", "width"]], return_index=True)
            found |= {size: (split, at) for size, at in zip(sizes.tolist(), first, strict=True)}
        if recipe and found:
            largest = max(found, key=lambda size: measure.patches(self.model, recipe.plan(size)))
            self._patches = measure.patches(self.model, recipe.plan(largest))
            self._image = measure.measure_image(self.model, trained, recipe, largest)
            self._resizing = max(pixels.working_bytes(size, recipe.plan(size)) for size in found)
            split, at = found[largest]
            self.largest_image = split.examples.problem(split.stats.images["index"][at], "")

    @property
    def encodes_images(self) -> bool:
        """Whether a frozen tower of ours has work to do."""
        return self._image.features > 0 and not self.trains_images

    @property
    def feature_bytes(self) -> float:
        """At most, for all the images."""
        return self._distinct_images * self._image.features

    def most_images_at_once(self, rows: int) -> int:
        """A CPU is kept busy by one, and a GPU by a few thousand patches. More would only take memory."""
        if ops.takes_cpu_routes() or not (self.encodes_images and self.model.batches_images):
            return 1
        return min(rows * self._images, self._distinct_images, measure.MOST_MEASURED_PATCHES // self._patches)

    @cached_property
    def decoder_bytes(self) -> int:
        return sum(self._part_bytes)

    def bytes_on_disk(self, strategy: Strategy) -> int:
        return sum(self._part_bytes[: strategy.parts_on_disk])

    @cached_property
    def parts(self) -> list[list[nn.Module]]:
        """What can be left on disk, in the order that it is: first what is needed for the shortest time."""
        head, layers = self.model.output_modules, self.model.layers
        inputs = [module for module in self.model.input_modules if not any(module is one for one in head)]
        return [part for part in (inputs, head, *([layer] for layer in layers)) if part] if layers else []

    def peak(self, strategy: Strategy, compiled: bool = False) -> Peak:
        image, rows, row = self._image, strategy.rows_at_once, self._row(strategy.rows_at_once)
        decoder = self.decoder_bytes - self.bytes_on_disk(strategy)
        tower = self._tower_bytes if strategy.keeps_tower else image.block_weights
        keeps_tower = strategy.keeps_tower and not strategy.encodes_first
        resident = self._base + self._state_bytes + decoder + (tower if keeps_tower else 0)
        reading, ends = self._reading[: strategy.parts_on_disk], len(self.parts) - len(self.model.layers)
        # The next layer is read while this one runs.
        end, layer = max(reading[:ends], default=0), 2 * max(reading[ends:], default=0)

        gradients, transients = _STAGE_COPIES * self._stage_bytes or self._adapter_bytes, list[float]()
        resident += int(self.sampled_rows * self._images * image.features)

        def training(row: measure.RowFootprint, rows: int, way: Way) -> list[tuple[str, float, float]]:
            is_whole, size = way == "whole", rows * (_BUCKET_PADDING if compiled else 1)
            layers, head = (
                row.plain if is_whole else row.checkpointed,
                self._head_bytes(rows) if self.parts else 0,
            )
            kept = size * row.inputs + image.activations * (rows * self._images if is_whole else 1)
            transients.extend([size * row.layer, head])
            return [
                ("row", gradients + layer, kept + size * layers.peak),
                ("row", gradients + end, kept + size * layers.kept + head),
                ("image", gradients, kept + encoding if self.trains_images else 0),
            ]

        images = strategy.images_at_once
        encoding = max(images * image.encoding, self._resizing + (images - 1) * image.tiles)
        batch = max(rows * self._images, images) * image.features
        scoring = self._scoring_scale * rows * (row.inputs + row.forward)
        # Besides the slots, generation holds the last prompt's past.
        pasts = self._generation_scale * (strategy.answers_at_once + 1) * row.key_value_cache
        logits = 3 * mx.float32.size * strategy.answers_at_once * self.model.vocabulary_size
        generating = pasts + self._generation_scale * (row.inputs + row.key_value_cache + row.forward)
        # What sets each moment's peak, the weights that it adds, and its activations.
        moments = training(row, rows, strategy.backward)
        if self.frozen_tokens:
            count = strategy.frozen_rows_at_once
            frozen = self._of_frozen_rows(self._measured_count(count))
            moments += training(frozen, count, strategy.way(frozen=True))
            batch = max(batch, count * (frozen.key_value_cache + self._images * image.features))
            moments.append(
                ("row", max(layer, end), batch + max(self._scoring_scale, 1) * (row.inputs + row.forward))
            )
        moments += [
            ("row", max(layer, end), max(scoring, generating + logits if self.generates else 0)),
            ("image", 0 if keeps_tower else image.block_weights, batch + pasts + encoding),
            ("image", tower - decoder, images * image.features + encoding)
            if strategy.encodes_first
            else ("image", 0, 0),
            ("adapter", _OPTIMIZER_COPIES * self._adapter_bytes, batch),
        ]
        resident += batch if strategy.looks_ahead else 0
        extra, cause = max(
            (weights + _MARGIN * activations, cause) for cause, weights, activations in moments
        )
        transient = max(*transients, encoding, 3 * gradients)
        return Peak(int(resident + extra + _TRANSIENT_MARGIN * transient), int(transient), cause)

    @cached_property
    def _part_bytes(self) -> list[int]:
        return [sum(leaf.nbytes for leaf in self._leaves(part)) for part in self.parts]

    @cached_property
    def _tower_bytes(self) -> int:
        return (
            sum(leaf.nbytes for leaf in self._leaves(self.model.visual_modules))
            if self._image.features
            else 0
        )

    @cached_property
    def _reading(self) -> list[int]:
        return [self._reading_bytes(part) for part in self.parts]

    def _leaves(self, modules: list[nn.Module]) -> list[Leaf]:
        """Without the pinned ones, which are in memory already."""
        return [leaf for leaf in self.model.weights.leaves(modules) if not leaf.is_pinned]

    def _reading_bytes(self, modules: list[nn.Module]) -> int:
        """A tensor that is cast or quantized as it is read exists in both forms for a moment."""
        leaves = self._leaves(modules)
        converted = max((leaf.stored_bytes for leaf in leaves if leaf.stored_bytes != leaf.nbytes), default=0)
        return sum(max(leaf.nbytes, leaf.stored_bytes) for leaf in leaves) + converted

    def _row(self, rows: int) -> measure.RowFootprint:
        return self._of_rows(self._measured_count(rows))

    def _measured_count(self, rows: int) -> int:
        """As large a batch as is safe, so that what a batch needs only once is not multiplied."""
        count = max(min(rows, measure.MOST_MEASURED_TOKENS // self.tokens), 1)
        return 2 ** (count.bit_length() - 1)

    def _head_bytes(self, rows: int) -> float:
        tokens, chunk = rows * self._scored, chunk_tokens(self.model.vocabulary_size)
        return (
            self._head(min(2 ** (tokens - 1).bit_length(), 2 * chunk))
            + 4 * mx.float32.size * tokens * self.model.text["hidden_size"]
        )
