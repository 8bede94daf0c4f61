"""Finds the blocks that half precision gets wrong, and moves them to float32."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

from mlx_stable.core import events
from mlx_stable.core.ranks import ProcessGroup
from mlx_stable.models import fast_paths
from mlx_stable.models.base import Model
from mlx_stable.models.log_probs import supervised_log_probs
from mlx_stable.models.precision import Block
from mlx_stable.processing.batch import Batch, collate
from mlx_stable.processing.features import FeatureSource

TOLERANCE = 0.1
"""A block's largest allowed mean relative error. Rounding gives a few hundredths at most, in bfloat16."""


def promote_inexact_blocks(
    features: FeatureSource, load_batches: Callable[[], Iterable[Batch]], group: ProcessGroup
) -> bool:
    """Returns whether a block was promoted. Every rank must call this, and all promote the same blocks."""
    model, precision = features.model, features.model.precision
    if precision.compute_dtype == mx.float32:
        return False

    def compare() -> dict[str, float]:
        with comparing(model) as errors, features.bypassing_cache():
            for batch in load_batches():
                mx.eval(supervised_log_probs(model, collate(model, batch)))
        return errors

    with events.phase(f"Checking {precision.dtype_name}"):
        errors = fast_paths.with_fallback(compare)
    before = precision.promoted
    for name, error in (pair for found in group.gather(errors) for pair in found.items()):
        if error > TOLERANCE and name not in precision.promoted:
            precision.promoted |= {name}
            symptom = "overflows" if error == np.inf else f"is {error:.0%} off"
            events.warn(
                f"{name} {symptom} in {precision.dtype_name}, so it runs in float32.", "promoted", module=name
            )
    return precision.promoted != before


@contextmanager
def comparing(model: Model) -> Iterator[dict[str, float]]:
    """Run each block in both the compute dtype and float32, and go on from the float32 result.

    One block is evaluated at a time, so only its weights are ever widened. Yields each block's error.
    """
    precision = model.precision
    errors: dict[str, float] = {}

    def observe(name: str, block: Block, x: mx.array) -> mx.array:
        mx.eval(narrow := precision.apply(name, block, x))
        wide = block(x)
        distances, sizes = (mx.sqrt(mx.square(value).sum(axis=-1)) for value in (narrow - wide, wide))
        # A token that is non-finite even in float32 is left to the guard.
        relative = mx.where(mx.isfinite(sizes), distances / mx.maximum(sizes, 1e-3), 0)
        error = float(relative.mean())
        errors[name] = max(errors.get(name, 0.0), error if np.isfinite(error) else np.inf)
        return wide

    precision.observer = observe
    try:
        yield errors
    finally:
        precision.observer = None
