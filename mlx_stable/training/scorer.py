"""An objective's mean metrics over rows, with no gradient. Validation, `eval` and the guard all use it."""

import math
from contextlib import closing
from dataclasses import dataclass, replace

import mlx.core as mx

from mlx_stable import progress
from mlx_stable.processing.loader import Loader
from mlx_stable.training.distributed import ProcessGroup
from mlx_stable.training.objectives.base import Objective


@dataclass
class Scorer:
    objective: Objective
    loader: Loader
    group: ProcessGroup
    rows_at_once: int

    def __call__(self, rows: list[int], label: str) -> dict[str, float | None]:
        """Under the installed weights. A metric that is not finite is None."""
        objective, loader = self.objective, self.loader
        mean_supervised = loader.split.stats.mean_supervised(rows)
        totals = {name: mx.array(0.0) for name in (*objective.metrics, "count")}
        own = self.group.own_batches(rows, self.rows_at_once * self.group.size)
        with closing(loader.prefetch(own)) as batches:
            for fetched in progress.track(batches, label, len(own)):
                added = objective.evaluate(replace(loader.assemble(fetched), mean_supervised=mean_supervised))
                if not mx.isfinite(added["loss"]):
                    with objective.model.precision.widened(), loader.features.bypassing_cache():
                        batch = replace(loader.assemble(fetched), mean_supervised=mean_supervised)
                        added = objective.evaluate(batch)
                totals = {name: totals[name] + value for name, value in added.items()}
                mx.eval(totals)
        totals = self.group.all_sum(totals)
        count = totals.pop("count")
        means = {name: float(total / count) for name, total in totals.items()}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}
