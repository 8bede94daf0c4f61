"""Mean metrics and answers for rows, with no gradient. Validation, `eval` and the guard all use it."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx

from mlx_stable import progress
from mlx_stable.inference.answers import answer_rows
from mlx_stable.processing.loader import FetchedBatch, Loader
from mlx_stable.processing.sampler import in_batches
from mlx_stable.tasks.base import Answer
from mlx_stable.training.distributed import ProcessGroup
from mlx_stable.training.memory.manager import MemoryManager
from mlx_stable.training.objectives.base import Objective, Totals


@dataclass
class Scorer:
    objective: Objective
    loader: Loader
    group: ProcessGroup
    memory: MemoryManager

    def __call__(self, rows: list[int], label: str) -> dict[str, float | None]:
        """Under the installed weights. A metric that is not finite is None."""
        totals = self.group.all_sum(self.memory.retrying(partial(self._own_totals, rows, label)))
        count = totals.pop("count")
        means = {name: float(total / count) for name, total in totals.items()}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}

    def answer(
        self,
        rows: list[int],
        max_new_tokens: int,
        label: str,
        choices: Sequence[str] = (),
        brief: bool = False,
    ) -> list[Answer]:
        """On this rank alone."""

        def attempt() -> list[Answer]:
            at_once = self.memory.plan.strategy.answers_at_once
            return answer_rows(self.loader, rows, max_new_tokens, at_once, label, choices, brief)

        return self.memory.retrying(attempt)

    def _own_totals(self, rows: list[int], label: str) -> Totals:
        objective, loader, mean_supervised = (
            self.objective,
            self.loader,
            self.loader.split.stats.mean_supervised(rows),
        )

        def evaluate(fetched: FetchedBatch) -> Totals:
            return objective.evaluate(replace(loader.assemble(fetched), mean_supervised=mean_supervised))

        totals = {name: mx.array(0.0) for name in (*objective.metrics, "count")}
        strategy = self.memory.plan.strategy
        size = strategy.frozen_rows_at_once if loader.prefixes else strategy.rows_at_once
        own = list(in_batches(rows[self.group.rank :: self.group.size], size))
        with closing(loader.prefetch(own)) as batches:
            for fetched in progress.track(batches, label, len(own)):
                mx.eval(added := evaluate(fetched))
                if not mx.isfinite(added["loss"]):
                    with objective.model.precision.widened(), loader.features.bypassing_cache():
                        added = evaluate(fetched)
                totals = {name: totals[name] + value for name, value in added.items()}
                mx.eval(totals)
        return totals
