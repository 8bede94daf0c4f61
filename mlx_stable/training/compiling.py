"""Whether to compile the step, and how coarsely to round its shapes.

Compiling saves building each pass's graph in Python, and costs the padding that keeps the shapes few.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from mlx_stable.adapters.base import Trainable
from mlx_stable.adapters.lora import linear_weights
from mlx_stable.core.errors import InputError
from mlx_stable.models.base import Model
from mlx_stable.models.layout import WORTH_PACKING
from mlx_stable.models.precision import on_cpu
from mlx_stable.processing.buckets import FINEST, Buckets
from mlx_stable.processing.sampler import in_batches
from mlx_stable.session.session import Session
from mlx_stable.training.backward import MAX_COMPILED_SHAPES
from mlx_stable.training.objectives.base import Objective

_SAMPLED_UPDATES = 500
_SECONDS_TO_BUILD_A_LAYER = 0.001
_SECONDS_A_MULTIPLY_ADD = 1e-12
"""Forward and back, on a laptop's GPU of 4 TFLOP/s."""
_BUILDS_A_TRACE, _BUILDS_TO_START = 5, 45
"""What a trace costs, and what Metal's compiling of the fused kernels costs, in graphs built."""
_MOST_SHAPES = MAX_COMPILED_SHAPES * 2 // 3
"""Leave part of the trace cache free, since the rows' statistics do not show every shape."""


class _Shape(NamedTuple):
    rows: int
    width: int
    tokens: int
    targets: int
    prefix: int


def may_compile(choice: str, objective: Objective, adapter: Trainable) -> bool:
    # A compiled step is handed its embeddings and image features, so no gradient would reach behind them.
    reaches_inputs = adapter.reaches_images or any("embed_tokens" in name for name in adapter.shapes)
    if choice == "on" and reaches_inputs:
        raise InputError("--compile on needs a frozen tower, projector and embedding. Leave it out.")
    is_ruled_out = adapter.model.is_fallback or adapter.is_updated_in_place or objective.answers_per_row
    return choice == "on" or (choice == "auto" and not (reaches_inputs or is_ruled_out or on_cpu()))


def choose_buckets(
    session: Session, rows: np.ndarray, schedule: Iterable[list[list[int]]], steps: int, frozen: bool
) -> Buckets | None:
    """The buckets that save most time, or None if none saves any. `schedule` has each update's batches."""
    model, strategy = session.model, session.memory.plan.strategy
    size = strategy.frozen_rows_at_once if frozen else strategy.rows_at_once
    updates = list(islice(schedule, _SAMPLED_UPDATES))
    parts = (part for batch in chain.from_iterable(updates) for part in in_batches(batch, size))
    # A rank may have no row of its own in any update.
    batches = [rows[np.searchsorted(rows["index"], part)] for part in islice(parts, _SAMPLED_UPDATES)] or [
        rows[:1]
    ]
    passes = steps * sum(-(-len(batch) // size) for own in updates for batch in own) / len(updates)
    after_prefix = (rows["tokens"] - rows["prefix"])[rows["prefix"] > 0].max(initial=0)
    coarsest = Buckets(1, int(rows["tokens"].max()), int(rows["prefix"].max()), int(after_prefix))
    build = _SECONDS_TO_BUILD_A_LAYER * len(model.layers)
    unpadded = _mean_seconds(model, [_shape(batch, frozen, None) for batch in batches])
    savings = {}
    for buckets in (replace(coarsest, per_doubling=FINEST >> n) for n in range(FINEST.bit_length())):
        shapes = [_shape(batch, frozen, buckets) for batch in batches]
        if len(set(shapes)) <= _MOST_SHAPES or buckets == coarsest:
            padding = _mean_seconds(model, shapes) - unpadded
            # With more shapes than the cache holds, that share of the passes is traced again.
            traces = len(set(shapes)) + passes * max(1 - MAX_COMPILED_SHAPES / len(set(shapes)), 0)
            savings[buckets] = passes * (build - padding) - build * (
                _BUILDS_TO_START + _BUILDS_A_TRACE * traces
            )
    best = max(savings, key=savings.__getitem__)
    return best if session.options.compile == "on" or savings[best] > 0 else None


def _shape(batch: np.ndarray, frozen: bool, buckets: Buckets | None) -> _Shape:
    """About what `collate` makes of rows with these statistics."""
    prefixes = batch["prefix"] * frozen
    lengths, distinct = batch["tokens"] - prefixes, np.unique(batch["group"], return_index=True)[1]
    shared = 0 if frozen else batch["prefix"].sum() - batch["prefix"][distinct].sum()
    width, tokens = int(lengths.max()), int(lengths.sum() - shared)
    targets, prefix = int(batch["supervised"].sum()), int(prefixes.max())
    if buckets:
        width, tokens = buckets.width(width, prefix > 0), buckets.tokens(tokens)
        targets, prefix = buckets.targets(targets), buckets.prefix(prefix)
    grid = len(batch) * width
    return _Shape(len(batch), width, tokens if tokens <= WORTH_PACKING * grid else grid, targets, prefix)


def _mean_seconds(model: Model, shapes: list[_Shape]) -> float:
    rows, width, tokens, targets, prefix = np.array(shapes, float).T
    attention = rows * width * (width + 2 * prefix) * len(model.layers)
    work = tokens * linear_weights(*model.layers)
    work += model.text["hidden_size"] * (attention + targets * model.vocabulary_size)
    return float(work.mean()) * _SECONDS_A_MULTIPLY_ADD
