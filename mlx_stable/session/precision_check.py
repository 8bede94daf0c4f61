"""Finds the blocks that half precision gets wrong, and moves them to float32."""

from collections.abc import Callable, Container, Iterable, Iterator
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
from mlx_stable.processing.result_cache import ResultCache

TOLERANCE = 0.1
"""A block's largest allowed mean relative error. Rounding gives a few hundredths at most, in bfloat16."""


def promote_inexact_blocks(
    features: FeatureSource,
    load_batches: Callable[[], Iterable[Batch]],
    group: ProcessGroup,
    results: ResultCache,
    adapter_digest: str,
) -> bool:
    """Returns whether a block was promoted. Every rank must call this, and all promote the same blocks.

    Inexact blocks are remembered. A pass is not, since overflow also depends on the photos.
    """
    model, precision = features.model, features.model.precision
    remembered = results.get(key := results.key("inexact blocks", adapter_digest)) or {}

    def compare() -> dict[str, float]:
        with comparing(model, precision.promoted.union(remembered)) as errors, features.bypassing_cache():
            for batch in load_batches():
                mx.eval(supervised_log_probs(model, collate(model, batch)))
        return errors

    with events.phase(f"Checking {precision.dtype_name}"):
        errors = fast_paths.with_fallback(compare)
    inexact = {name: error for name, error in (errors | remembered).items() if error > TOLERANCE}
    if inexact != remembered:
        results.put(key, inexact)
    before = precision.promoted
    for name, error in (pair for found in group.gather(inexact) for pair in found.items()):
        if name not in precision.promoted:
            precision.promoted |= {name}
            symptom = "overflows" if error == np.inf else f"is {error:.0%} off"
            events.warn(
                f"{name} {symptom} in {precision.dtype_name}, so it runs in float32.", "promoted", module=name
            )
    return precision.promoted != before


@contextmanager
def comparing(model: Model, settled: Container[str] = ()) -> Iterator[dict[str, float]]:
    """Run each block in both the compute dtype and float32, and go on from the float32 result.

    One block is evaluated at a time, so only its weights are ever widened. Yields each block's error.
    The `settled` blocks run only in float32.
    """
    precision = model.precision
    errors: dict[str, float] = {}

    def observe(name: str, block: Block, x: mx.array) -> mx.array:
        if name in settled:
            mx.eval(wide := block(x))
            return wide
        narrow = precision.apply(name, block, x)
        wide = block(mx.depends(x, [narrow]))  # In turn, so that only one holds its activations.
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
