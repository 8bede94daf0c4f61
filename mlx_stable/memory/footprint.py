"""The peak memory of a strategy, put together from what was measured on the worst rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_stable.adapters.base import Trainable, TrainingBytes
from mlx_stable.core.config import Options
from mlx_stable.memory import measure
from mlx_stable.memory.plan import Strategy, Way
from mlx_stable.models import ops
from mlx_stable.models.images import Size
from mlx_stable.models.log_probs import chunk_tokens
from mlx_stable.models.weights import Leaf
from mlx_stable.processing import pixels
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.split import Split

_MARGIN, _TRANSIENT_MARGIN = 1.05, 0.08
_BUCKET_PADDING = 1.125
LARGEST_AUTOMATIC_BATCH = 32
"""Past this a laptop's GPU is already full, and a larger batch only means fewer updates."""


@dataclass(frozen=True)
class Peak:
    total: int
    transient: int
    """The part of it that comes and goes within a layer, a block or the optimizer."""
    cause: str
    """What sets it: "row", "image" or "adapter"."""


@dataclass(frozen=True)
class Workload:
    """What a plan must have room for."""

    loader: Loader
    answer_limit: int
    """The longest answer that is generated. 0 if none is."""
    trained: Trainable | None = None
    """None if the rows are only scored and answered."""
    others: Sequence[Split] = ()
    """Further rows, which are only scored and answered."""
    answers_per_row: int = 0
    """How many are sampled for each row, if those are what is trained on."""
    may_compile: bool = False


class Footprint:
    def __init__(self, work: Workload, options: Options, ranks: int) -> None:
        loader, trained, others, new_tokens = work.loader, work.trained, work.others, work.answer_limit
        self.work, self.features, self.model = work, loader.features, loader.features.model
        model, split, rows = self.model, loader.split, loader.split.stats.rows
        self.trains_images = trained is not None and trained.reaches_images
        self.tokens, self._scored = int(rows["tokens"].max()), int(rows["scored"].max())
        self.shared_tokens, self._sampled_rows, supervised = 0, 0, int(rows["supervised"].max())
        if work.answers_per_row:
            self._sampled_rows = (
                LARGEST_AUTOMATIC_BATCH if options.batch_size == "auto" else options.batch_size
            )
            self.shared_tokens, self.tokens = self.tokens, self.tokens + new_tokens
            self._scored = supervised = new_tokens
        self.longest_row = split.examples.problem(rows["index"][rows["tokens"].argmax()], "")
        self._images = int(rows["images"].max())
        longest = max(int(one.stats.rows["tokens"].max()) for one in [split, *others])
        self._scoring_scale = longest / self.tokens if others or not trained else 0
        self._generation_scale = (longest + new_tokens) / self.tokens if new_tokens else 0
        extra_copies = bool(others) + (options.lora_plus_ratio != 1)
        self._training = trained.training_bytes(ranks, extra_copies) if trained else TrainingBytes(0, 0, 0)
        self._head = cache(partial(measure.measure_head, model, trained))
        self._image, self._resizing, self.largest_image = measure.ImageFootprint(), 0, self.longest_row

        worst = int(rows["index"][np.lexsort((rows["tokens"], rows["images"]))[-1]])
        self._of_rows: Callable[[int], measure.RowFootprint]
        if model.layers:
            shape = split.tokenize(worst), self.tokens, supervised
            self._of_rows = cache(partial(measure.measure_rows, model, trained, *shape))
        else:
            batch = loader.load([int(rows["index"][rows["tokens"].argmax()])])
            one_row = measure.measure_forward_as_one(model, trained, batch)
            self._of_rows = lambda _: one_row
        self.frozen_tokens = 0
        """The most that follow a frozen prefix."""
        if trained and options.freeze_image_tokens:
            every = np.concatenate([one.stats.rows for one in [split, *others]])
            frozen = every[every["prefix"] > 0]
            self.frozen_tokens = int((frozen["tokens"] - frozen["prefix"]).max())
            prefix = int(frozen["prefix"].max())
            shape = shape[0], prefix + self.frozen_tokens, shape[2]
            self._of_frozen_rows = cache(partial(measure.measure_rows, model, trained, *shape, prefix=prefix))
        distinct = np.unique(np.concatenate([one.stats.images["content"] for one in [split, *others]]))
        self._distinct_images, self._patches = len(distinct), 1
        self._measure_images(trained if self.trains_images else None, loader, [split, *others])
        self._base = measure.in_use() - model.weights.unpinned_bytes

    def _measure_images(self, trained: Trainable | None, loader: Loader, splits: list[Split]) -> None:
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

    def peak(self, strategy: Strategy) -> Peak:
        image, rows, row = self._image, strategy.rows_at_once, self._row(strategy.rows_at_once)
        decoder = self.decoder_bytes - self.bytes_on_disk(strategy)
        tower = self._tower_bytes if strategy.keeps_tower else image.block_weights
        keeps_tower = strategy.keeps_tower and not strategy.encodes_first
        resident = self._base + self._training.state + decoder + (tower if keeps_tower else 0)
        reading, ends = self._reading[: strategy.parts_on_disk], len(self.parts) - len(self.model.layers)
        # The next layer is read while this one runs.
        end, layer = max(reading[:ends], default=0), 2 * max(reading[ends:], default=0)

        gradients, transients = self._training.gradients, list[float]()
        resident += int(self._sampled_rows * self._images * image.features)

        def training(row: measure.RowFootprint, rows: int, way: Way) -> list[tuple[str, float, float]]:
            is_plain, size = way == "plain", rows * (_BUCKET_PADDING if self.work.may_compile else 1)
            layers = row.plain if is_plain else row.checkpointed
            head = self._head_bytes(rows) if self.parts else 0
            kept = size * row.inputs + image.activations * (rows * self._images if is_plain else 1)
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
            ("row", max(layer, end), max(scoring, generating + logits if self.work.answer_limit else 0)),
            ("image", 0 if keeps_tower else image.block_weights, batch + pasts + encoding),
            ("image", tower - decoder, images * image.features + encoding)
            if strategy.encodes_first
            else ("image", 0, 0),
            ("adapter", self._training.optimizer, batch),
        ]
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
