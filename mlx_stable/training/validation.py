"""Validates during a run, and keeps track of the best weights."""

import time
from dataclasses import asdict, dataclass

import numpy as np

from mlx_stable import console
from mlx_stable.training import scoring
from mlx_stable.training.job import Job
from mlx_stable.training.reporter import Reporter
from mlx_stable.training.state import State

_ROLE = "validation"


@dataclass
class Validator:
    job: Job
    state: State
    reporter: Reporter

    def is_due(self, finished: bool) -> bool:
        progress, every = self.state.progress, self.job.options.validate_every
        if _ROLE not in self.job.bench.data.surveys or progress.validated_step == progress.step:
            return False
        on_schedule = (
            progress.step % every == 0 if every else progress.position % self.job.order.updates_per_epoch == 0
        )
        return finished or on_schedule

    @property
    def has_stalled(self) -> bool:
        patience = self.job.options.early_stopping
        return patience is not None and self.state.progress.validations_without_gain >= patience

    @property
    def seen_in_training(self) -> int | None:
        data = self.job.bench.data
        return data.seen_in_training(_ROLE) if _ROLE in data.surveys else None

    def validate(self) -> None:
        job, progress, started = self.job, self.state.progress, time.perf_counter()
        metrics = scoring.mean_metrics(
            job.bench, _ROLE, job.bench.by_length(_ROLE), job.plan.rows_at_once, job.ranks
        )
        loss = metrics["loss"]
        # The baseline is never delivered: that would be no adapter at all.
        is_best = (
            bool(progress.step)
            and loss is not None
            and (progress.best_loss is None or loss < progress.best_loss)
        )
        figures = ", ".join(
            f"{name} {'not finite' if v is None else f'{v:.4f}'}" for name, v in metrics.items()
        )
        if seen := self.seen_in_training:
            figures += f", with {console.plural(seen, 'row')} seen in training"
        console.note(f"Validation after step {progress.step}: {figures}{' (best so far)' * is_best}")
        samples = self._samples() if job.ranks.is_leader and (is_best or progress.step == 0) else []
        # Only now, so that a failure above leaves a state from which a resume validates again.
        progress.validated_step = progress.step
        if progress.step == 0:
            progress.baseline_loss = loss
        elif is_best:
            progress.best_loss, progress.best_step, progress.validations_without_gain = loss, progress.step, 0
            self.state.best_weights = self.state.parameters.weights
        else:
            progress.validations_without_gain += 1
        job.bench.stopwatch.take()  # None of this was a step's time.
        self.reporter.record(
            "validation",
            **{f"validation_{name}": value for name, value in metrics.items()},
            is_best=is_best,
            samples=[asdict(sample) for sample in samples],
            seconds=time.perf_counter() - started,
        )

    def _samples(self) -> list[scoring.Answer]:
        rows = self.job.bench.data.surveys[_ROLE].rows["index"]
        chosen = rows[np.linspace(0, len(rows) - 1, min(self.job.options.samples, len(rows))).astype(int)]
        samples = list(scoring.answers(self.job.bench, _ROLE, chosen.tolist(), brief=True))
        for sample in samples:
            console.note(
                f"  row {sample.row}: {console.excerpt(sample.answer)} for {console.excerpt(sample.expected)}"
            )
        return samples
