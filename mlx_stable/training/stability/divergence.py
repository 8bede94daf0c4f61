"""Tells a run that has diverged from one that has met hard rows.

A high loss can mean either, so the same rows are also scored under the starting weights.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

from mlx_stable.adapters.base import Trainable
from mlx_stable.adapters.record import read_settings
from mlx_stable.core.errors import UnstableTrainingError
from mlx_stable.core.wording import plural
from mlx_stable.models import fast_paths
from mlx_stable.processing.batch import Batch
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.sampler import Sampler
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.checkpointing.state import Progress, State
from mlx_stable.training.objectives.base import Objective
from mlx_stable.training.scorer import mean_metrics

FAILURES_ALLOWED = 3
EXPLOSIONS_ALLOWED = 5
SETBACKS_ALLOWED = 25
"""The explosions allowed while the loss is still better than guessing, since a spike may pass."""
_SKIPPABLE_FRACTION = 0.05
_UPDATE_RATIO, _SAMPLE_RATIO = 1.5, 1.2
"""The ratios at which a loss is far worse. A sample is steadier than one update, so needs less."""
_MARGIN = 0.5
"""The least rise that counts, so that noise in a loss near zero does not."""
_SAMPLE_ROWS = 32


def _is_far_worse(loss: float, before: float, ratio: float) -> bool:
    return not loss <= max(ratio * before, before + _MARGIN)


@dataclass
class DivergenceWatch:
    objective: Objective
    adapter: Trainable
    start_weights: Any
    loader: Loader
    sampler: Sampler
    learning_rate: float

    def has_exploded(self, progress: Progress, rows: list[int], loss: float) -> bool:
        usual = progress.usual_loss or progress.first_loss
        if usual is None or self._cannot_judge or not _is_far_worse(loss, usual, _UPDATE_RATIO):
            return False
        sound_rows = [row for row in rows if row not in progress.faulty_rows]
        loader = self.loader.in_epoch(self.sampler.epoch_at(progress.position))
        before = self._loss(self.start_weights, sound_rows or rows, loader)
        if not (has_exploded := _is_far_worse(loss, before, _UPDATE_RATIO)) and math.isfinite(before):
            progress.usual_loss = (usual + before) / 2  # Hard rows are common here, so check less often.
        return has_exploded

    def require_stable(self, progress: Progress, last_fault: str, finished: bool) -> None:
        is_guessing = (progress.loss or 0) > math.log(self.objective.model.vocabulary_size)
        if progress.failures_in_a_row >= FAILURES_ALLOWED or (finished and progress.step == 0):
            count = plural(progress.failures_in_a_row, "update")
            cause = f"{count} in a row could not be made: {last_fault}"
            if progress.step:
                raise self._diverged(cause, "check that module's weights and the rows")
            raise UnstableTrainingError(
                f"Training diverged: {cause}. Check that module's weights, and download the model again "
                "if they are damaged."
            )
        if progress.explosions_in_a_row >= (EXPLOSIONS_ALLOWED if is_guessing else SETBACKS_ALLOWED):
            raise self._diverged(f"the loss exploded from {progress.first_loss:.3g} to {progress.loss:.3g}")
        if len(progress.faulty_rows) > max(FAILURES_ALLOWED, _SKIPPABLE_FRACTION * len(self.sampler.rows)):
            count = plural(len(progress.faulty_rows), "row")
            cause = f"{count} have gone non-finite, too many to skip. Most recently, {last_fault}"
            raise self._diverged(cause, "check that module's weights")

    def require_sound_ending(self, state: State, last_batch: Batch | None) -> None:
        """Check the final weights, which no update has scored. Many rows are scored only on a suspicion."""
        if self._cannot_judge:
            return
        progress = state.progress
        looks = self.objective.session.group.gather(last_batch and self._looks_sound(state, last_batch))
        if False in looks or True not in looks or progress.explosions_in_a_row:
            before, after = self._starting_loss, self._loss(state.weights, self._sample)
            if _is_far_worse(after, before, _SAMPLE_RATIO):
                progress.explosions_in_a_row += 1
                raise self._diverged(
                    f"on the same rows, the loss went from {before:.3g} at the start to {after:.3g}"
                )
        progress.explosions_in_a_row = 0

    def keep_last_good(self, run: Run, state: State) -> str:
        """Save the last good weights of a run that has diverged. Returns what to tell the user."""
        if self.adapter.is_updated_in_place:
            step = read_settings(run.path).get("step") if run.folder else None
            return f"{run.path} holds the model of step {step}." if step else "No model was written."
        candidates = state.adapter_weights(), (state.trusted_weights, state.progress.trusted_step)
        good = ((weights, step) for weights, step in candidates if step and not self._is_worse(weights))
        weights, step = next(good, (self.start_weights, 0))
        if state.progress.step == 0 or run.folder is None:
            return "No adapter was written here."
        run.save_result(weights)
        if step == 0:
            return f"No update was any good, so {run.path} holds the adapter as it began."
        return f"The last good adapter, from step {step}, is in {run.path}."

    def _is_worse(self, weights: Any) -> bool:
        if self._cannot_judge:
            return False
        return _is_far_worse(self._loss(weights, self._sample), self._starting_loss, _SAMPLE_RATIO)

    @property
    def _cannot_judge(self) -> bool:
        return not self.objective.loss_measures_quality

    def _diverged(self, cause: str, other_fix: str = "raise --warmup") -> UnstableTrainingError:
        lower = f"Lower --learning-rate (try {self.learning_rate / 10:g})"
        return UnstableTrainingError(f"Training diverged: {cause}. {lower}, or {other_fix}.")

    def _looks_sound(self, state: State, batch: Batch) -> bool:
        """By the validation of these weights if they were the best, and otherwise by one row."""
        progress = state.progress
        if _is_far_worse(progress.loss or 0, progress.usual_loss or progress.first_loss or 0, _SAMPLE_RATIO):
            return False
        if progress.best_step == progress.step and progress.best_loss and progress.baseline_loss:
            return not _is_far_worse(progress.best_loss, progress.baseline_loss, _SAMPLE_RATIO)

        def mean_loss() -> float:
            totals = self.objective.evaluate(batch.only(0))
            return float(totals["loss"] / totals["count"])

        def row_loss(weights: Any) -> float:
            with self.adapter.using(weights):
                return fast_paths.with_fallback(mean_loss)

        loss = row_loss(state.weights)
        return loss <= _MARGIN or not _is_far_worse(loss, row_loss(self.start_weights), _SAMPLE_RATIO)

    def _loss(self, weights: Any, rows: list[int], loader: Loader | None = None) -> float:
        with self.adapter.using(weights):
            loss = mean_metrics(self.objective, loader or self.loader, rows, "Comparing with the start")[
                "loss"
            ]
        return math.inf if loss is None else loss

    @cached_property
    def _starting_loss(self) -> float:
        return self._loss(self.start_weights, self._sample)

    @cached_property
    def _sample(self) -> list[int]:
        """The rows of the first updates, whose images are in the cache."""
        count = min(_SAMPLE_ROWS, len(self.sampler.rows))
        return list(islice(chain.from_iterable(self.sampler.updates()), count))
