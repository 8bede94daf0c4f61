"""Keeps a run finite: scales the loss, repairs what it can, and stops what it cannot."""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Protocol

import mlx.core as mx
import numpy as np

from mlx_stable import console
from mlx_stable.errors import UnstableTrainingError
from mlx_stable.pipeline.batch import Batch
from mlx_stable.training.divergence import SAMPLE_RATIO, Comparison, is_far_worse
from mlx_stable.training.job import Job
from mlx_stable.training.state import State
from mlx_stable.training.step import Outcome
from mlx_stable.training.trace import Fault, tracing

MAX_LOSS_SCALE = 2.0**20
STEPS_BEFORE_GROWTH = 200
FAILURES_ALLOWED = 3
EXPLOSIONS_ALLOWED = 5
SETBACKS_ALLOWED = 25
"""A loss that is far worse, but still better than guessing, may be a spike that passes."""
_SKIPPABLE_FRACTION = 0.05


class EventSink(Protocol):
    def __call__(self, event: str, message: str, **details: object) -> None: ...


def warn_only(event: str, message: str, **details: object) -> None:
    """The `EventSink` of a command that keeps no log."""
    console.warn(message)


@dataclass
class Guard:
    job: Job
    state: State
    report: EventSink
    _last_fault: str = ""

    def __post_init__(self) -> None:
        self._comparison = Comparison(self.job)

    def update(self, rows: list[int], batches: Iterable[Batch]) -> Outcome | None:
        """Make the next update from `rows`, whose `batches` the loader has ready. None if it was skipped."""
        progress = self.state.progress
        loss_scale = progress.loss_scale
        try:
            outcome: Outcome | None = self._first_attempt(rows, batches)
            if outcome and not outcome.applied:
                outcome = self._recover(rows, outcome)
            has_exploded = outcome is not None and self._has_exploded(rows, outcome.metrics["loss"])
        except BaseException:
            progress.loss_scale = loss_scale  # The state is about to be saved, without half a repair.
            raise
        if outcome is not None:
            self._accept(outcome, has_exploded)
        else:
            progress.failures_in_a_row += 1
        progress.position += 1
        progress.promoted = sorted(self.job.model.precision.promoted)
        return outcome

    def require_stable(self, finished: bool = False) -> None:
        """Raise if the run has diverged."""
        progress, lower = self.state.progress, self._lower_the_rate
        is_guessing = (progress.loss or 0) > math.log(self.job.model.vocabulary_size)
        if progress.failures_in_a_row >= FAILURES_ALLOWED or (finished and progress.step == 0):
            count = console.plural(progress.failures_in_a_row, "update")
            cause = f"{count} in a row could not be made: {self._last_fault}"
            fix = (
                f"{lower}, or check that module's weights and the rows"
                if progress.step
                else "Check that module's weights, and download the model again if they are damaged"
            )
        elif progress.explosions_in_a_row >= (EXPLOSIONS_ALLOWED if is_guessing else SETBACKS_ALLOWED):
            cause, fix = (
                f"the loss exploded from {progress.first_loss:.3g} to {progress.loss:.3g}",
                f"{lower}, or raise --warmup",
            )
        elif len(progress.faulty_rows) > max(
            FAILURES_ALLOWED, _SKIPPABLE_FRACTION * len(self.job.order.rows)
        ):
            count = console.plural(len(progress.faulty_rows), "row")
            cause = f"{count} have gone non-finite, too many to skip. Most recently, {self._last_fault}"
            fix = f"{lower}, or check that module's weights"
        else:
            return
        raise UnstableTrainingError(f"Training diverged: {cause}. {fix}.")

    def require_sound_ending(self, last_batch: Batch | None) -> None:
        """Raise if the final weights, which no update has scored, are far worse than the starting ones."""
        progress, weights = self.state.progress, self.state.parameters.weights
        lowest, batches = progress.lowest_loss or 0.0, [last_batch] if last_batch else []
        looks = self.job.ranks.gather(
            self._comparison.looks_sound(weights, batches, lowest) if batches else None
        )
        if False in looks or True not in looks or progress.explosions_in_a_row:
            before, after = self._comparison.starting_sample_loss, self._comparison.sample_loss(weights)
            if is_far_worse(after, before, SAMPLE_RATIO):
                progress.explosions_in_a_row += 1
                raise UnstableTrainingError(
                    f"Training diverged: on the same rows, the loss went from {before:.3g} at the start "
                    f"to {after:.3g} at the end. {self._lower_the_rate}, or raise --warmup."
                )
        progress.explosions_in_a_row = 0

    def is_ruined(self, weights: mx.array) -> bool:
        return is_far_worse(
            self._comparison.sample_loss(weights), self._comparison.starting_sample_loss, SAMPLE_RATIO
        )

    @property
    def _lower_the_rate(self) -> str:
        return f"Lower --learning-rate (try {self.job.options.learning_rate / 10:g})"

    @property
    def is_sound(self) -> bool:
        """Whether the current weights are fit to be saved in place of older ones."""
        return not (self.state.progress.failures_in_a_row or self.state.progress.explosions_in_a_row)

    def _first_attempt(self, rows: list[int], batches: Iterable[Batch]) -> Outcome:
        if not self.job.options.detect_anomaly:
            return self.job.step(self.state, rows, batches)
        with tracing(self.job.model) as trace:
            outcome = self.job.step(self.state, rows, batches)
            fault, peaks = trace.first_fault(), trace.block_peaks()
        if fault is None and peaks:
            block = max(peaks, key=peaks.__getitem__)
            outcome.metrics.update(largest_activation=peaks[block], largest_activation_module=block)
        elif fault and outcome.applied:  # An infinity can vanish, as in a softmax, and leave a wrong loss.
            self.report(
                "anomaly",
                f"{fault}, though the loss and gradient are finite.",
                module=fault.module,
                phase=fault.phase,
            )
        return outcome

    def _has_exploded(self, rows: list[int], loss: float) -> bool:
        progress = self.state.progress
        usual = progress.usual_loss or progress.first_loss
        if usual is None or not is_far_worse(loss, usual):
            return False
        before = self._comparison.starting_loss(
            [row for row in rows if row not in progress.faulty_rows] or rows
        )
        if not (has_exploded := is_far_worse(loss, before)) and math.isfinite(before):
            progress.usual_loss = (usual + before) / 2  # Hard rows are common here, so look less often.
        return has_exploded

    def _accept(self, outcome: Outcome, has_exploded: bool) -> None:
        state, progress, loss = self.state, self.state.progress, outcome.metrics["loss"]
        if progress.first_loss is None:
            progress.first_loss = loss
        progress.lowest_loss = loss if progress.lowest_loss is None else min(loss, progress.lowest_loss)
        if has_exploded:
            progress.explosions_in_a_row += 1
        else:
            progress.explosions_in_a_row = 0
            state.trusted_weights, progress.trusted_step = state.parameters.weights, progress.step
        state.parameters = outcome.parameters
        self.job.adapter.install(state.parameters.weights)
        progress.step, progress.loss, progress.failures_in_a_row = progress.step + 1, loss, 0
        outcome.metrics["loss_scale"] = progress.loss_scale
        progress.steps_at_this_scale += 1
        if self.job.scales_loss and progress.steps_at_this_scale >= STEPS_BEFORE_GROWTH:
            progress.loss_scale, progress.steps_at_this_scale = (
                min(2 * progress.loss_scale, MAX_LOSS_SCALE),
                0,
            )

    def _recover(self, rows: list[int], outcome: Outcome) -> Outcome | None:
        if outcome.metrics["tokens"] == 0:
            self._last_fault = "the batch has no supervised token"
            self.report("step_skipped", f"Skipped an update: {self._last_fault}.", rows=self._numbers(rows))
            return None
        if (repaired := self._repair(rows, outcome)).applied:
            return repaired
        if (retried := self._attempt(rows)).applied:
            self.report(
                "retried", "The fault did not come back, which points to the hardware. The update was made."
            )
            return retried
        faulty = [row for row in rows if not self._attempt([row]).applied] if len(rows) > 1 else rows
        rest = [row for row in rows if row not in faulty]
        # When every row of a batch fails, the weights are the likelier cause.
        if faulty and (rest or len(rows) == 1):
            # A row may only have needed a repair that the truly faulty ones made look useless.
            faulty = [
                row
                for row in faulty
                if len(rows) == 1 or not self._repair([row], self._attempt([row])).applied
            ]
            self._skip_rows(faulty)
            rest = [row for row in rows if row not in faulty]
            if rest and (repaired := self._repair(rest, self._attempt(rest))).applied:
                return repaired
        self.report(
            "step_skipped", "Skipped an update that could not be made finite.", rows=self._numbers(rows)
        )
        return None

    def _repair(self, rows: list[int], outcome: Outcome) -> Outcome:
        """Lower the loss scale, then move blocks to float32, until the update is finite, or undo both."""
        progress, precision = self.state.progress, self.job.model.precision
        scale, promoted = progress.loss_scale, precision.promoted
        faults: list[Fault] = []
        while not outcome.applied:
            if math.isfinite(outcome.metrics["loss"]) and progress.loss_scale > 1:
                progress.loss_scale /= 2
            else:
                faults.append(fault := self._locate(rows))
                self._last_fault = f"{fault}, on {self._places(rows)}"
                self._report_fault("non_finite", f"{self._last_fault}.", fault, rows)
                if fault.block is None or precision.dtype_of(fault.block) == mx.float32:
                    progress.loss_scale, precision.promoted = scale, promoted
                    return outcome
                precision.promoted |= {fault.block}
                progress.loss_scale = scale
            outcome = self._attempt(rows)
        for fault in faults:
            self.report(
                "promoted",
                f"{fault.block} overflowed, so it runs in float32 from now on.",
                module=fault.block,
            )
        if progress.loss_scale != scale:
            progress.steps_at_this_scale = 0
            message = (
                f"The gradient overflowed, so the loss scale drops from {scale:g} to {progress.loss_scale:g}."
            )
            self.report("loss_scale", message, loss_scale=progress.loss_scale)
        return outcome

    def _attempt(self, rows: list[int]) -> Outcome:
        return self.job.step(self.state, rows, map(self.job.loader.load, self.job.batches(rows)))

    def _locate(self, rows: list[int]) -> Fault:
        """Every rank replays its own part, and all go by the first that finds something."""
        own = self._replay(rows)
        found = next(filter(None, self.job.ranks.gather(own and astuple(own))), None)
        return Fault(*found) if found else Fault("the optimizer's update", "backward", None, None)

    def _replay(self, rows: list[int]) -> Fault | None:
        for number, indices in enumerate(self.job.batches(rows)):
            with tracing(self.job.model) as trace:
                totals = self.job.step.batch_totals(self.state, rows, self.job.loader.load(indices), number)
                mx.eval(totals, trace.peaks)
            if fault := trace.first_fault():
                return fault
            if not mx.isfinite(totals["loss"]):
                return Fault("the loss", "forward", None, None)
            # Nothing asks for the gradient of the first layer's input, so only its weights show a fault.
            for name, matrix in self.job.adapter.split(totals["gradient"]).items():
                if not np.isfinite(np.array(matrix)).all():
                    return trace.fault_in(name.rpartition(".")[0])
        return None

    def _skip_rows(self, rows: list[int]) -> None:
        progress = self.state.progress
        progress.faulty_rows = sorted({*progress.faulty_rows, *rows})
        for row in rows:
            problem = self.job.loader.split.examples.problem(
                row, "skipped, as it goes non-finite on its own."
            )
            self.report("row_skipped", str(problem), file=problem.file, row=problem.row)

    def _report_fault(self, event: str, message: str, fault: Fault, rows: list[int]) -> None:
        self.report(
            event,
            message,
            module=fault.module,
            phase=fault.phase,
            input_peak=fault.input_peak,
            rows=self._numbers(rows),
        )

    def _numbers(self, rows: list[int]) -> list[int | None]:
        return [self.job.loader.split.examples.problem(row, "").row for row in sorted(rows)]

    def _places(self, rows: list[int]) -> str:
        file = self.job.loader.split.examples.problem(rows[0], "").file
        return f"{'rows' if len(rows) > 1 else 'row'} {', '.join(map(str, self._numbers(rows)))} of {file}"
