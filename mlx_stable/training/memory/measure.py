"""Measures what one row costs in memory, by running one real layer of each kind on this device.

Formulas would have to follow every family and every kernel. Memory grows linearly with rows and tokens, so
one row of bounded length is enough, and measuring never needs more than a layer's worth itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_stable.adapters.lora import Adapter
from mlx_stable.models.base import Model
from mlx_stable.models.decoder import Inputs
from mlx_stable.models.images import ImagePlan, ImageRecipe, Size
from mlx_stable.models.layout import GrowingLayout
from mlx_stable.models.precision import Block
from mlx_stable.processing.batch import Batch, collate
from mlx_stable.processing.tokens import TokenizedRow
from mlx_stable.training.memory.layer_by_layer import HIDDEN, Stages, differentiate_layer, run_layer
from mlx_stable.training.objectives.log_probs import target_log_probs

LONGEST_MEASURED_ROW = 2048
MOST_MEASURED_PATCHES = 8192


@dataclass(frozen=True)
class Usage:
    kept: float = 0
    """What stays between the forward and the backward pass."""
    forward: float = 0
    peak: float = 0


@dataclass(frozen=True)
class RowFootprint:
    """In bytes, for one row."""

    inputs: float
    layer_inputs: float
    """What gradient checkpointing keeps of all the layers."""
    activations: float
    """What a plain backward pass keeps of them."""
    layer: float
    """The peak of the largest layer, forward and back."""
    forward: float
    """The same, forward only."""
    key_value_cache: float


@dataclass(frozen=True)
class ImageFootprint:
    """In bytes, for one image."""

    features: float = 0
    encoding: float = 0
    block_weights: float = 0
    """Those that must be loaded together when the tower is read from disk."""
    activations: float = 0
    """What the backward pass keeps, if the tower or the projector is trained."""


def in_use() -> int:
    mx.synchronize()
    return mx.get_active_memory()


@contextmanager
def without_running_ahead() -> Iterator[None]:
    """MLX allocates for work that it has only queued, until it reaches its memory limit."""
    previous = mx.set_memory_limit(0)
    try:
        yield
    finally:
        mx.set_memory_limit(previous)


def usage(build: Callable[[], tuple[Any, Any]]) -> Usage:
    """`build` gives lazy outputs, and their lazy gradients."""
    start = in_use()
    mx.reset_peak_memory()
    outputs, gradients = build()
    mx.eval(outputs)
    kept, forward = in_use() - start, mx.get_peak_memory() - start
    del outputs
    mx.eval(gradients)
    return Usage(kept, max(forward, kept), max(mx.get_peak_memory() - start, kept))


def measure_row(
    model: Model, trained: Adapter | None, row: TokenizedRow, tokens: int, supervised: int
) -> RowFootprint:
    """For a row with the images of `row`, and these many tokens. Without a `trained` adapter, forward only."""
    length = min(tokens, LONGEST_MEASURED_ROW)
    stand_in = _stand_in(row, length, supervised)
    start = in_use()
    features = {placed.image.digest: _blank_features(model, placed.plan) for placed in stand_in.images}
    inputs = collate(model, Batch([0], [stand_in], features), pack=False)
    mx.eval(inputs)
    held = in_use() - start
    hidden, context = model.enter_layers(inputs)
    arrays = {HIDDEN: hidden} | context.states
    mx.eval(arrays)
    held = max(held, in_use() - start)
    stages = Stages.of(model, trained.split(trained.installed) if trained else {})
    constant = () if stages.before else tuple(context.states)
    kinds: dict[Any, Usage] = {}
    layer_inputs = activations = 0.0
    for index, layer in enumerate(model.layers):
        blank = {
            name: mx.zeros_like(value) for name, value in run_layer(model, context, index, arrays).items()
        }
        mx.eval(blank)
        build: Callable[[], tuple[Any, Any]] = partial(
            _forward_only, partial(run_layer, model, context, index, arrays)
        )
        if is_trained := trained and index >= stages.first_trained_layer:
            wanted = stages.layers[index] | {
                name: value for name, value in arrays.items() if name not in constant
            }
            build = partial(differentiate_layer, model, trained, context, index, arrays, wanted, blank)
        kind = (
            _shapes(layer),
            model.window(index),
            bool(is_trained),
            tuple(value.shape for value in blank.values()),
        )
        if kind not in kinds:
            kinds[kind] = model.weights.run([layer], partial(usage, build))
        if is_trained:
            activations += kinds[kind].kept
            layer_inputs += sum(value.nbytes for value in blank.values())
        arrays = arrays | blank
    layer_peak = max(found.peak for found in kinds.values()) + 2 * hidden.nbytes
    forward = max(found.forward for found in kinds.values()) + 2 * hidden.nbytes
    sizes = held, layer_inputs, activations, layer_peak, forward, _key_value_cache(model, stand_in, features)
    return RowFootprint(*(size * tokens / length for size in sizes))


def measure_whole(run: Callable[[], Any]) -> RowFootprint:
    """For a model whose layers cannot be run apart. `run` gives a row's lazy totals."""
    peak = usage(lambda: ([], run())).peak
    return RowFootprint(0, 0, 0, peak, peak, 0)


def measure_head(model: Model, trained: Adapter | None, tokens: int) -> float:
    hidden, targets = mx.zeros((tokens, model.text["hidden_size"])), mx.zeros(tokens, mx.int32)
    after = Stages.of(model, trained.split(trained.installed)).after if trained else {}

    def loss(given: Inputs) -> mx.array:
        if trained:
            trained.assign({name: given[name] for name in after})
        return target_log_probs(model, model.decoder.norm(given[HIDDEN]), targets, trained is not None).sum()

    function = mx.value_and_grad(loss) if trained else loss
    with trained.using(trained.installed) if trained else nullcontext():
        build = partial(_forward_only, partial(function, after | {HIDDEN: hidden}))
        return model.weights.run(model.output_modules, partial(usage, build)).peak


def measure_image(model: Model, trained: Adapter | None, recipe: ImageRecipe, size: Size) -> ImageFootprint:
    """Only the first block of each kind is run. `trained` is an adapter that reaches the tower or projector."""
    plan = whole = recipe.plan(size)
    while patches(model, plan) > MOST_MEASURED_PATCHES and plan.tiles == 1 and min(size) > 1:
        plan = recipe.plan(size := (size[0] * 3 // 4 or 1, size[1] * 3 // 4 or 1))
    kinds: dict[Any, Usage] = {}
    peaks, kept, weights, start = [0.0], [0.0], [0], in_use()

    def around(module: nn.Module, block: Block, x: mx.array) -> mx.array:
        mx.eval(x, blank := mx.zeros_like(block(x)))
        held = in_use() - start - tables
        if (kind := (_shapes(module), x.shape)) not in kinds:
            build: Any = (
                partial(_with_gradients, module, block, x, blank) if trained else lambda: (block(x), [])
            )
            kinds[kind] = model.weights.run([module], partial(usage, build))
            weights.append(sum(leaf.nbytes + leaf.stored_bytes for leaf in model.weights.leaves([module])))
        peaks.append(held + kinds[kind].peak + x.nbytes)
        kept.append(kinds[kind].kept + 2 * x.nbytes)
        return blank

    tables = sum(leaf.nbytes for leaf in model.weights.leaves(model.position_tables) if not leaf.is_loaded)
    # The check before step 1 also runs each block in float32.
    with model.precision.wrapping(around), nullcontext() if trained else model.precision.widened():
        mx.eval(tiles := mx.zeros((plan.tiles, *plan.tile, 3)))
        mx.eval(model.image_features(tiles, plan))
    scale = patches(model, whole) / patches(model, plan)
    activations = sum(kept) * scale if trained else 0
    return ImageFootprint(
        _blank_features(model, whole).nbytes, max(peaks) * scale, max(weights) + tables, activations
    )


def _forward_only(run: Callable[[], Any]) -> tuple[Any, Any]:
    return run(), []


def _with_gradients(module: nn.Module, block: Block, x: mx.array, cotangent: mx.array) -> tuple[Any, Any]:
    own = module.trainable_parameters()

    def loss(x: mx.array, parameters: Any) -> mx.array:
        module.update(parameters)
        return (block(x) * cotangent).sum()

    result = mx.value_and_grad(loss, argnums=(0, 1))(x, own)
    module.update(own)
    return result


def _shapes(module: nn.Module) -> tuple[Any, ...]:
    return tuple((name, value.shape) for name, value in tree_flatten(module.parameters()))


def patches(model: Model, plan: ImagePlan) -> int:
    work = model.tower_work(plan)
    return work.sequences * work.tokens if work else 1


def _blank_features(model: Model, plan: ImagePlan) -> mx.array:
    """MLX is lazy, so this learns their shape without running the tower."""
    shape = model.encode_image(mx.zeros((plan.tiles, *plan.tile, 3)), plan).shape
    return mx.zeros(shape, model.precision.compute_dtype)


def _stand_in(row: TokenizedRow, length: int, supervised: int) -> TokenizedRow:
    """`row`, cut or filled up to `length` with a token of its answer. An image that does not fit becomes text."""
    images = tuple(placed for placed in row.images if placed.end < length)
    token_ids = np.full(length + 1, row.token_ids[row.supervised][-1])
    end = images[-1].end if images else 0
    token_ids[:end] = row.token_ids[:end]
    start = max(length + 1 - supervised, end, 1)
    stand_in = TokenizedRow(token_ids, np.arange(length + 1) >= start, images, (start,))
    return replace(stand_in, rejected=stand_in) if row.rejected else stand_in


def _key_value_cache(model: Model, row: TokenizedRow, features: dict[str, mx.array]) -> int:
    """What generation remembers of the row. Only shapes are needed, so nothing is evaluated."""
    length, layout = len(row.token_ids) - 1, GrowingLayout()
    layout.grow_to(length)
    sequences = Batch([0], [replace(row, rejected=None)], features).encode(model, [length])
    hidden, context = model.enter_layers(
        model.prepare(sequences, np.arange(length, dtype=np.int32)[None], None), layout
    )
    states = context.states
    for index in range(len(model.layers)):
        hidden, added = model.run_layer(index, context, None, hidden, states)
        states = states | added
    return sum(array.nbytes for array in layout.remembered)
