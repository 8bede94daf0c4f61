"""Checks on a real batch before step 1, for faults that give a finite and wrong loss."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

from mlx_stable import console
from mlx_stable.models.base import Model
from mlx_stable.models.precision import Block
from mlx_stable.training.guard import EventSink
from mlx_stable.training.job import Job
from mlx_stable.training.ranks import Ranks
from mlx_stable.training.workbench import Workbench

TOLERANCE = 0.1
"""A block's mean relative error from float32. Rounding alone gives a few hundredths at most, in bfloat16."""
_UNTRAINED_FRACTION = 0.01


def preflight(job: Job, report: EventSink) -> None:
    _warn_of_untrained_tokens(job, report)
    first_batch = next(job.order.updates())[: job.plan.rows_at_once].tolist()
    promote_inexact_blocks(job.bench, job.ranks, first_batch, report)


def promote_inexact_blocks(bench: Workbench, ranks: Ranks, rows: list[int], report: EventSink) -> None:
    precision = bench.model.precision
    if precision.compute_dtype == mx.float32:
        return
    with comparing(bench.model) as errors, bench.features.bypassing_cache():
        for indices in ranks.batches(rows, len(rows)):
            mx.eval(bench.forward.evaluate(bench.loader("train").load(indices)))
    for name, error in (pair for found in ranks.gather(errors) for pair in found.items()):
        if error > TOLERANCE and name not in precision.promoted:
            precision.promoted |= {name}
            symptom = "overflows" if error == np.inf else f"is {error:.0%} off"
            report(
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
        narrow, wide = precision.apply(name, block, x), block(x)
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


def _warn_of_untrained_tokens(job: Job, report: EventSink) -> None:
    """Base models leave chat tokens' embeddings near zero, and a norm then blows up their gradient."""

    def lengths(token_ids: np.ndarray) -> np.ndarray:
        chunks = np.array_split(token_ids, len(token_ids) // 4096 + 1)
        vectors = (job.model.embedding(mx.array(chunk)).astype(mx.float32) for chunk in chunks)
        return np.concatenate([np.array(mx.sqrt(mx.square(chunk).sum(axis=-1))) for chunk in vectors])

    supervised = np.array(sorted(job.bench.data.surveys["train"].supervised_ids), np.int32)
    typical = np.nanmedian(lengths(np.linspace(0, job.model.vocabulary_size - 1, 512).astype(np.int32)))
    untrained = supervised[lengths(supervised) < _UNTRAINED_FRACTION * typical]
    if len(untrained):
        tokens = [job.loader.split.tokenizer.decode(token_id[None]) for token_id in untrained]
        message = (
            f"These supervised tokens have untrained embeddings: {console.excerpt(tokens, 200)}. "
            "LoRA cannot teach it those. Use the model's Instruct version."
        )
        report("untrained_tokens", message, tokens=tokens)
