"""What every objective provides. Losses are sums, so that batches and ranks add up exactly into an update."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from itertools import islice, tee
from typing import ClassVar

import mlx.core as mx

from mlx_stable.adapters.lora import Adapter
from mlx_stable.config import Options
from mlx_stable.models.base import Model
from mlx_stable.models.decoder import Inputs
from mlx_stable.options import ObjectiveOptions
from mlx_stable.processing.batch import Batch, collate
from mlx_stable.processing.loader import FetchedBatch, Loader
from mlx_stable.processing.score_cache import ScoreCache
from mlx_stable.processing.split import Split
from mlx_stable.processing.tokens import Supervision
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.tasks.base import Answer
from mlx_stable.training.objectives.log_probs import target_log_probs
from mlx_stable.training.update import Update

Totals = dict[str, mx.array]
"""Each metric summed over a batch, and the "count" that turns the sums into means."""


class Objective(ABC):
    metrics: tuple[str, ...] = ("loss",)
    supervision: ClassVar[Supervision] = Supervision()
    uses_beta: ClassVar[bool] = False

    def __init__(
        self, options: ObjectiveOptions, model: Model, adapter: Adapter | None, scores: ScoreCache
    ) -> None:
        self.options, self.model, self.adapter, self.scores = options, model, adapter, scores
        self.reference_weights = adapter.installed if adapter else None
        """What an objective compares with, if it does: the adapter's weights as they are now."""

    def prepare(self, options: Options, data: ValidatedData) -> None:  # noqa: B027 - most need nothing
        """Before training, and before any weight is read."""

    def rewards(self, split: Split, answers: list[Answer], position: int) -> list[float]:
        """Of generated answers, if it learns from rewards."""
        return []

    def updates(
        self,
        loader: Loader,
        schedule: Iterable[list[int]],
        own_batches: Callable[[list[int]], list[list[int]]],
        start: int = 0,
    ) -> Generator[Update, None, None]:
        """An update for each list of rows in `schedule`, whose first is at position `start` in the run.

        These are the data set's own rows. An objective that generates its batches overrides this.
        """
        with closing(self.fetched(loader, schedule, own_batches)) as updates:
            for rows, fetched in updates:
                yield Update(rows, fetched, loader)

    @staticmethod
    def fetched(
        loader: Loader, schedule: Iterable[list[int]], own_batches: Callable[[list[int]], list[list[int]]]
    ) -> Generator[tuple[list[int], Iterable[FetchedBatch]], None, None]:
        """Each update's rows, with this rank's part of them, which `own_batches` gives."""
        current, ahead = tee(schedule)
        with closing(loader.prefetch(batch for rows in ahead for batch in own_batches(rows))) as fetched:
            for rows in current:
                yield rows, islice(fetched, len(own_batches(rows)))

    def constants(self, batch: Batch) -> Inputs:
        """What the loss needs besides the collated batch. No gradient flows through them."""
        return {}

    @abstractmethod
    def loss(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        """From the log-probability of each supervised token."""

    def evaluate(self, batch: Batch) -> Totals:
        """Under the installed weights, with no gradient and no dropout."""
        inputs = self.constants(batch) | collate(self.model, batch)
        return self.loss(self.log_probs(inputs), inputs)

    def log_probs(self, inputs: Inputs) -> mx.array:
        hidden = self.model.hidden_states(inputs, inputs["logit_positions"])
        score = partial(target_log_probs, self.model, hidden, inputs["targets"], differentiable=False)
        return self.model.weights.run(self.model.output_modules, score)
