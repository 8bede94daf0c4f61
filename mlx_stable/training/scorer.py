"""An objective's mean metrics on rows, with no gradient. Validation, `eval` and the guard all use it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_stable.core import events
from mlx_stable.processing.batch import Batch
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.sampler import in_batches
from mlx_stable.session.session import Session
from mlx_stable.training.objectives.base import Objective, Totals


def sum_over(
    session: Session, batches: Callable[[], Iterable[Batch]], function: Callable[[Batch], Totals]
) -> Totals:
    """The sum of `function` over this rank's `batches` and over the ranks."""

    def own_sums() -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for totals in map(function, batches()):
            mx.eval(totals)
            for name, value in totals.items():
                sums[name] += float(value)
        return sums

    by_rank = session.group.gather(session.memory.retrying(own_sums))
    return {name: mx.array(sum(own.get(name, 0.0) for own in by_rank)) for name in set().union(*by_rank)}


def mean_metrics(
    objective: Objective, loader: Loader, rows: list[int], label: str
) -> dict[str, float | None]:
    """Score `rows` as one update, under the installed weights. A non-finite metric is None."""
    session = objective.session
    loss_inputs: dict[str, Any] = {}

    def batches() -> Iterator[Batch]:
        strategy, group = session.memory.plan.strategy, session.group
        size = strategy.frozen_rows_at_once if loader.prefixes else strategy.rows_at_once
        own = list(in_batches(rows[group.rank :: group.size], size))
        with closing(loader.prefetch(own)) as fetched:
            for part in events.track(fetched, label, len(own)):
                yield replace(loader.assemble(part), loss_inputs=loss_inputs)

    def evaluate(batch: Batch) -> Totals:
        mx.eval(totals := objective.evaluate(batch))
        if not mx.isfinite(totals["loss"]):
            with objective.model.precision.widened(), loader.features.bypassing_cache():
                reloaded = replace(loader.load(batch.indices), loss_inputs=loss_inputs)
                mx.eval(totals := objective.evaluate(reloaded))
        return totals

    loss_inputs |= objective.update_inputs(loader.split, rows, partial(sum_over, session, batches))
    totals = sum_over(session, batches, evaluate)
    if not totals:
        return dict.fromkeys(objective.metrics)
    means = {name: float(totals[name] / totals["count"]) for name in objective.metrics}
    return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}
