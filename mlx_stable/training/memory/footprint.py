"""The peak memory of a strategy, put together from what was measured on the worst rows."""

from dataclasses import dataclass
from functools import cache, cached_property, partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_stable import progress
from mlx_stable.adapters.lora import Adapter
from mlx_stable.models.images import Size
from mlx_stable.models.weights import Leaf
from mlx_stable.processing import pixels
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.split import Split
from mlx_stable.training.memory import measure
from mlx_stable.training.memory.backward import Backward
from mlx_stable.training.memory.plan import Strategy
from mlx_stable.training.objectives.base import Objective
from mlx_stable.training.objectives.log_probs import chunk_tokens

_MARGIN = 1.1
_STATE_COPIES, _GRADIENT_COPIES, _OPTIMIZER_COPIES = 6, 3, 9
"""Of the adapter: the moments, kept weights and summed gradient; a new gradient's pieces; AdamW's results."""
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
    ) -> None:
        """Without a `trained` adapter it is for scoring. `others` are only scored, and `new_tokens` generated."""
        model, split = objective.model, loader.split
        self.model, self.trains, self.trains_images = (
            model,
            trained is not None,
            trained is not None and not loader.features.encodes,
        )
        rows = split.stats.rows
        self.tokens, self._scored = int(rows["tokens"].max()), int(rows["scored"].max())
        self.longest_row = split.examples.problem(rows["index"][rows["tokens"].argmax()], "")
        self._images = int(rows["images"].max())
        longest = max(int(one.stats.rows["tokens"].max()) for one in [split, *others])
        self._scoring_scale = longest / self.tokens if others or not trained else 0
        self._generation_scale = (longest + new_tokens) / self.tokens if new_tokens else 0
        self._adapter_bytes = trained.installed.nbytes if trained else 0
        self._head = cache(partial(measure.measure_head, model, trained))
        self._image, self._resizing, self.largest_image = measure.ImageFootprint(), 0, self.longest_row

        worst = int(rows["index"][np.lexsort((rows["tokens"], rows["images"]))[-1]])
        with progress.phase("Measuring memory"), measure.without_running_ahead():
            if model.layers:
                self._row = measure.measure_row(
                    model, trained, split.tokenize(worst), self.tokens, int(rows["supervised"].max())
                )
            else:
                batch = loader.load([int(rows["index"][rows["tokens"].argmax()])])
                run = (
                    partial(Backward(objective, trained), trained.installed, batch, 1.0, mx.random.key(0))
                    if trained
                    else partial(objective.evaluate, batch)
                )
                self._row = measure.measure_whole(run)
            self._measure_images(trained if self.trains_images else None, loader, [split, *others])
        self._base = measure.in_use()

    def _measure_images(self, trained: Adapter | None, loader: Loader, splits: list[Split]) -> None:
        recipe, found = loader.features.recipe, dict[Size, tuple[Split, int]]()
        for split in splits if recipe else ():
            sizes, first = np.unique(split.stats.images[["height", "width"]], return_index=True)
            found |= {size: (split, at) for size, at in zip(sizes.tolist(), first, strict=True)}
        if recipe and found:
            largest = max(found, key=lambda size: measure.patches(self.model, recipe.plan(size)))
            self._image = measure.measure_image(self.model, trained, recipe, largest)
            self._resizing = max(pixels.working_bytes(size, recipe.plan(size)) for size in found)
            split, at = found[largest]
            self.largest_image = split.examples.problem(split.stats.images["index"][at], "")

    @property
    def encodes_images(self) -> bool:
        """Whether a frozen tower of ours has work to do."""
        return self._image.features > 0 and not self.trains_images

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

    def peak(self, strategy: Strategy, compiled: bool = False, with_head: bool = True) -> Peak:
        """Measuring the head takes a moment, so a strategy that is too large even without it can skip that."""
        row, image, rows = self._row, self._image, strategy.rows_at_once
        decoder = self.decoder_bytes - self.bytes_on_disk(strategy)
        tower = self._tower_bytes if strategy.keeps_tower else image.block_weights
        keeps_tower = strategy.keeps_tower and not strategy.encodes_first
        resident = self._base + _STATE_COPIES * self._adapter_bytes + decoder + (tower if keeps_tower else 0)
        reading, ends = self._reading[: strategy.parts_on_disk], len(self.parts) - len(self.model.layers)
        # The next layer is read while this one runs.
        end, layer = max(reading[:ends], default=0), 2 * max(reading[ends:], default=0)

        is_whole, size = strategy.backward == "whole", rows * (_BUCKET_PADDING if compiled else 1)
        kept = size * (row.inputs + (row.activations if is_whole else row.layer_inputs))
        kept += image.activations * (rows * self._images if is_whole else 1)
        working, head = size * row.layer, self._head_bytes(rows) if with_head and self.parts else 0
        encoding, features = max(image.encoding, self._resizing), rows * self._images * image.features
        gradients = _GRADIENT_COPIES * self._adapter_bytes
        scoring = self._scoring_scale * rows * (row.inputs + row.forward)
        generating = self._generation_scale * (row.inputs + row.key_value_cache + row.forward)
        # What sets each moment's peak, the weights that it adds, and its activations.
        moments = [
            ("row", gradients + layer, kept + working),
            ("row", gradients + end, kept + head),
            ("row", max(layer, end), max(scoring, generating)),
            ("image", 0 if keeps_tower else image.block_weights, features + encoding),
            ("image", gradients, kept + encoding if self.trains_images else 0),
            ("image", tower - decoder, image.features + encoding)
            if strategy.encodes_first
            else ("image", 0, 0),
            ("adapter", _OPTIMIZER_COPIES * self._adapter_bytes, features),
        ]
        extra, cause = max(
            (weights + _MARGIN * activations, cause) for cause, weights, activations in moments
        )
        return Peak(int(resident + extra), int(max(working, head, encoding, gradients)), cause)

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

    def _head_bytes(self, rows: int) -> float:
        tokens, chunk = rows * self._scored, chunk_tokens(self.model.vocabulary_size)
        with measure.without_running_ahead():
            return (
                self._head(min(tokens, 2 * chunk))
                + 4 * mx.float32.size * tokens * self.model.text["hidden_size"]
            )
