"""Checks on a real batch before step 1, for faults that give a finite and wrong loss."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

from mlx_stable import console, progress
from mlx_stable.adapters.lora import Adapter
from mlx_stable.models import fast_paths
from mlx_stable.models.base import EncodedSequence, Model
from mlx_stable.models.precision import Block
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.split import Split
from mlx_stable.training.callbacks import Log
from mlx_stable.training.distributed import ProcessGroup
from mlx_stable.training.memory.backward import Backward
from mlx_stable.training.objectives.base import Objective

TOLERANCE = 0.1
"""A block's mean relative error from float32. Rounding alone gives a few hundredths at most, in bfloat16."""
_UNTRAINED_FRACTION = 0.01


def verify_forward(objective: Objective, adapter: Adapter, loader: Loader) -> None:
    """On the shortest row that has an image."""
    rows = loader.split.stats.rows
    index = int(rows["index"][np.lexsort((rows["tokens"], rows["images"] == 0))[0]])

    def sample() -> EncodedSequence:
        batch = loader.load([index])
        return batch.encode(objective.model, [len(row.token_ids) for row in batch.sequences])[0]

    def gradients() -> dict[str, np.ndarray]:
        totals = Backward(objective, adapter)(adapter.installed, loader.load([index]), 1.0, mx.random.key(0))
        return adapter.matrices(totals["gradient"])

    objective.model.verify_forward(sample, gradients)


def promote_inexact_blocks(
    objective: Objective, loader: Loader, group: ProcessGroup, rows: list[int], log: Log
) -> None:
    precision = objective.model.precision
    if precision.compute_dtype == mx.float32:
        return

    def compare() -> dict[str, float]:
        with comparing(objective.model) as errors, loader.features.bypassing_cache():
            for indices in group.own_batches(rows, len(rows)):
                mx.eval(objective.evaluate(loader.load(indices)))
        return errors

    with progress.phase(f"Checking {precision.dtype_name}"):
        errors = fast_paths.with_fallback(compare)
    for name, error in (pair for found in group.gather(errors) for pair in found.items()):
        if error > TOLERANCE and name not in precision.promoted:
            precision.promoted |= {name}
            symptom = "overflows" if error == np.inf else f"is {error:.0%} off"
            log.warn(
                "promoted", f"{name} {symptom} in {precision.dtype_name}, so it runs in float32.", module=name
            )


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
        # A token that is non-finite in float32 too is the guard's to deal with.
        relative = mx.where(mx.isfinite(sizes), distances / mx.maximum(sizes, 1e-3), 0)
        error = float(relative.mean())
        errors[name] = max(errors.get(name, 0.0), error if np.isfinite(error) else np.inf)
        return wide

    precision.observer = observe
    try:
        yield errors
    finally:
        precision.observer = None


def warn_of_untrained_tokens(model: Model, split: Split, log: Log) -> None:
    """Base models leave chat tokens' embeddings near zero, and a norm then blows up their gradient."""

    def lengths(token_ids: np.ndarray) -> np.ndarray:
        chunks = np.array_split(token_ids, len(token_ids) // 4096 + 1)
        vectors = (model.embedding(mx.array(chunk)).astype(mx.float32) for chunk in chunks)
        return np.concatenate([np.array(mx.sqrt(mx.square(chunk).sum(axis=-1))) for chunk in vectors])

    supervised = np.array(sorted(split.stats.supervised_ids), np.int32)
    spread = np.linspace(0, model.vocabulary_size - 1, 512).astype(np.int32)
    own, usual = model.weights.run([model.embedding], lambda: (lengths(supervised), lengths(spread)))
    untrained = supervised[own < _UNTRAINED_FRACTION * np.nanmedian(usual)]
    if len(untrained):
        tokens = [split.require_tokenizer().decode(token_id[None]) for token_id in untrained]
        message = (
            f"These supervised tokens have untrained embeddings: {console.excerpt(tokens, 200)}. "
            "LoRA cannot teach it those. Use the model's Instruct version."
        )
        log.warn("untrained_tokens", message, tokens=tokens)
