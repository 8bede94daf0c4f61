"""Tells a run that has ruined its adapter from one that has met hard rows.

A high loss alone cannot say which it is. So the same rows are scored under the weights that the run began
with, and only the difference counts.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

import mlx.core as mx

from mlx_stable.pipeline.batch import Batch
from mlx_stable.training import scoring
from mlx_stable.training.job import Job

_RATIO = 1.5
SAMPLE_RATIO = 1.2
"""A sample of many rows is steadier than one batch, so less is enough."""
_MARGIN = 0.5
"""The margin keeps noise around a loss that is near zero from counting."""
_SAMPLE_ROWS = 32


def is_far_worse(loss: float, before: float, ratio: float = _RATIO) -> bool:
    return loss > max(ratio * before, before + _MARGIN)


@dataclass
class Comparison:
    job: Job

    def loss(self, weights: mx.array, rows: list[int]) -> float:
        with self.job.adapter.using(weights):
            job = self.job
            loss = scoring.mean_metrics(job.bench, "train", rows, job.plan.rows_at_once, job.ranks)["loss"]
        return math.inf if loss is None else loss

    def starting_loss(self, rows: list[int]) -> float:
        return self.loss(self._start_weights, rows)

    @cached_property
    def starting_sample_loss(self) -> float:
        return self.starting_loss(self._sample)

    def sample_loss(self, weights: mx.array) -> float:
        return self.loss(weights, self._sample)

    def looks_sound(self, weights: mx.array, batches: Iterable[Batch], lowest_loss: float) -> bool:
        """A quick look at batches that are already loaded, which spares a healthy run the sample."""
        for batch in batches:
            loss = self._batch_loss(weights, batch)
            if not math.isfinite(loss) or is_far_worse(loss, lowest_loss):
                return False
            if loss > _MARGIN and is_far_worse(
                loss, self._batch_loss(self._start_weights, batch), SAMPLE_RATIO
            ):
                return False
        return True

    def _batch_loss(self, weights: mx.array, batch: Batch) -> float:
        with self.job.adapter.using(weights):
            mean_supervised = self.job.step.survey.mean_supervised(list(batch.indices))
            totals = self.job.bench.forward.evaluate(batch, mean_supervised)
            return float(totals["loss"] / totals["count"])

    @property
    def _start_weights(self) -> mx.array:
        return self.job.initial_state().parameters.weights

    @cached_property
    def _sample(self) -> list[int]:
        """The rows of the first updates, whose images are in the cache."""
        count = min(_SAMPLE_ROWS, len(self.job.order.rows))
        return [int(row) for row in islice(chain.from_iterable(self.job.order.updates()), count)]
