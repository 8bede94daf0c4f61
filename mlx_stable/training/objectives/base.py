"""What every objective provides. Losses are sums, so that batches and ranks add up exactly into an update."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import mlx.core as mx

from mlx_stable.core.config import Options
from mlx_stable.data.supervision import Supervision
from mlx_stable.models.decoder import Inputs
from mlx_stable.models.log_probs import supervised_log_probs
from mlx_stable.processing.batch import Batch, collate
from mlx_stable.processing.loader import FetchedBatch, Loader
from mlx_stable.processing.split import Split
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.session.session import Session
from mlx_stable.tasks.base import Answer
from mlx_stable.training.update import Update

Totals = dict[str, mx.array]
"""Each metric summed over a batch, and the "count" that turns the sums into means."""
SumOverUpdate = Callable[[Callable[[Batch], Totals]], Totals]
"""Adds up a function's totals over all the batches of an update, on all ranks."""


class Objective(ABC):
    metrics: tuple[str, ...] = ("loss",)
    headline: ClassVar[str] = "loss"
    """The metric that the progress bar shows."""
    loss_measures_quality: ClassVar[bool] = True
    """Whether a lower loss means a better model, as validation and the divergence check assume."""
    loss_is_likelihood: ClassVar[bool] = False
    """Whether the loss is the mean negative log-likelihood of the answers, which answering finds too."""
    row_needs: ClassVar[Supervision] = Supervision()
    marked_part: ClassVar[str] = "what is learned"
    """The name for a row's supervised tokens, in the sample row that a run shows."""
    answers_per_row = 0
    """How many answers the objective samples for each row and trains on."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.options, self.model = session.options, session.model
        self.reference = session.adapter.installed if session.adapter else None
        """The reference weights: by default, the weights that the run starts from."""

    @classmethod
    def supervision(cls, options: Options) -> Supervision:
        return cls.row_needs

    def prepare(self, data: ValidatedData) -> None:  # noqa: B027 - most objectives need nothing
        """Called once before training."""

    def update(
        self, rows: list[int], fetched: Iterable[FetchedBatch], loader: Loader, position: int
    ) -> Update:
        """The update at this position in the run. By default its batches are the data set's own rows."""
        return Update(rows, fetched, loader)

    def update_inputs(self, split: Split, rows: list[int], total: SumOverUpdate) -> dict[str, Any]:
        """Inputs for the loss that depend on all of an update's rows. Each of its batches carries them."""
        return {}

    def constants(self, batch: Batch) -> Inputs:
        """What the loss needs besides the collated batch. No gradient flows through these."""
        return {name: mx.array(value, mx.float32) for name, value in batch.loss_inputs.items()}

    @abstractmethod
    def loss(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        """A batch's totals, from the log-probability of each supervised token."""

    def evaluate(self, batch: Batch) -> Totals:
        """The totals under the installed weights, with no gradient and no dropout."""
        inputs = self.constants(batch) | collate(self.model, batch)
        return self.loss(supervised_log_probs(self.model, inputs), inputs)

    def answer_metrics(self, split: Split, answers: list[Answer], position: int) -> dict[str, list[float]]:
        """Metrics of generated answers, for validation where the loss does not measure quality."""
        return {}

    def after_update(self, update: Update, metrics: dict[str, Any]) -> None: ...  # noqa: B027

    def as_reference(self) -> AbstractContextManager[None]:
        return self.session.adapter.using(self.reference) if self.session.adapter else nullcontext()
