"""Recovers an update that went non-finite: by a lower loss scale, by float32, or by leaving out a row."""

import math
from dataclasses import astuple, dataclass

import mlx.core as mx

from mlx_stable.core import events
from mlx_stable.data.dataset import Examples
from mlx_stable.models import fast_paths
from mlx_stable.models.base import Model
from mlx_stable.training.checkpointing.state import State
from mlx_stable.training.stability.trace import Fault, tracing
from mlx_stable.training.step import Outcome, Step
from mlx_stable.training.update import Update


@dataclass
class Guard:
    model: Model
    step: Step
    examples: Examples
    last_fault: str = ""

    def recover(self, state: State, update: Update, failed: Outcome) -> Outcome | None:
        """Retry a non-finite update with repairs. Returns None if the update must be skipped."""
        if failed.metrics["tokens"] == 0:
            self.last_fault = "the batch has no supervised token"
            events.warn(
                f"Skipped an update: {self.last_fault}.", "step_skipped", rows=self._row_numbers(update)
            )
            return None
        if (repaired := self._repair(state, update, failed)).is_finite:
            return repaired
        if (retried := self.step(state, update)).is_finite:
            message = "The fault did not come back, which points to the hardware. The update was made."
            events.warn(message, "retried")
            return retried
        if (without_faulty_rows := self._leave_out_faulty_rows(state, update)) is None:
            message = "Skipped an update that could not be made finite."
            events.warn(message, "step_skipped", rows=self._row_numbers(update))
        return without_faulty_rows

    def traced_step(self, state: State, update: Update) -> Outcome:
        """The step of --detect-anomaly, which adds the largest activation to the metrics."""
        with tracing(self.model) as trace:
            totals = self.step.forward_backward(state, update)
            fault, peaks = trace.first_fault(), trace.block_peaks()
        outcome = self.step.optimizer_step(state, update, totals)
        # An infinity can vanish, as in a softmax, and leave a finite and wrong loss.
        if fault and outcome.is_finite:
            message = f"{fault}, though the loss and gradient are finite."
            events.warn(message, "anomaly", module=fault.module, phase=fault.phase)
        if peaks and not fault:
            block = max(peaks, key=peaks.__getitem__)
            outcome.metrics.update(largest_activation=peaks[block], largest_activation_module=block)
        return outcome

    def _leave_out_faulty_rows(self, state: State, update: Update) -> Outcome | None:
        rows = faulty = update.rows
        if len(rows) > 1:
            faulty = [row for row in rows if not self.step(state, update.only([row])).is_finite]
            if len(faulty) in (0, len(rows)):  # When every row fails, the weights are the likelier cause.
                return None
            # A row may only need a repair, which failed earlier because of the truly faulty rows.
            faulty = [row for row in faulty if not self._repair(state, update.only([row])).is_finite]
        state.progress.faulty_rows = sorted({*state.progress.faulty_rows, *faulty})
        for row in faulty:
            problem = self.examples.problem(row, "skipped, as it goes non-finite on its own.")
            events.warn(str(problem), "row_skipped", file=problem.file, row=problem.row)
        rest = [row for row in rows if row not in faulty]
        return repaired if rest and (repaired := self._repair(state, update.only(rest))).is_finite else None

    def _repair(self, state: State, update: Update, outcome: Outcome | None = None) -> Outcome:
        """Lower the loss scale, then move blocks to float32, until the update is finite, or undo both."""
        progress, precision = state.progress, self.model.precision
        scale, promoted = progress.loss_scale, precision.promoted
        outcome = outcome or self.step(state, update)
        try:
            while not outcome.is_finite:
                if math.isfinite(outcome.metrics["loss"]) and progress.loss_scale > 1:
                    progress.loss_scale /= 2
                elif (block := self._locate(state, update).block) and precision.dtype_of(block) != mx.float32:
                    progress.loss_scale, precision.promoted = scale, precision.promoted | {block}
                else:
                    return outcome
                outcome = self.step(state, update)
        finally:
            if not outcome.is_finite:
                progress.loss_scale, precision.promoted = scale, promoted
        for block in sorted(precision.promoted - promoted):
            events.warn(f"{block} overflowed, so it runs in float32 from now on.", "promoted", module=block)
        if (lowered := progress.loss_scale) != scale:
            progress.steps_at_this_scale = 0
            message = f"The gradient overflowed, so the loss scale drops from {scale:g} to {lowered:g}."
            events.note(message, "loss_scale", loss_scale=lowered)
        return outcome

    def _locate(self, state: State, update: Update) -> Fault:
        """Report the fault. Every rank replays its own batches, and the first fault found is used."""
        own = fast_paths.with_fallback(lambda: self._replay(state, update))
        found = next(filter(None, self.step.group.gather(own and astuple(own))), None)
        fault = Fault(*found) if found else Fault("the optimizer's update", "backward")
        numbers, file = self._row_numbers(update), self.examples.problem(update.rows[0], "").file
        rows = f"{'rows' if len(numbers) > 1 else 'row'} {', '.join(map(str, numbers))}"
        self.last_fault = f"{fault}, on {rows} of {file}"
        details = {"module": fault.module, "phase": fault.phase, "input_peak": fault.input_peak}
        events.warn(f"{self.last_fault}.", "non_finite", **details, rows=numbers)
        return fault

    def _replay(self, state: State, update: Update) -> Fault | None:
        batches = self.step.batches(update, state)
        while True:
            with tracing(self.model) as trace:  # The vision tower runs as the next batch is made.
                if (pair := next(batches, None)) is None:
                    return None
                loss, gradient_peaks = self.step.replay(state, *pair)
                mx.eval(loss, gradient_peaks, trace.peaks)
            if fault := trace.first_fault():
                return fault
            if not mx.isfinite(loss):
                return Fault("the loss", "forward")
            # Nothing asks for the gradient of the first layer's input, so only its weights show a fault.
            for name, peak in gradient_peaks.items():
                if not mx.isfinite(peak):
                    return trace.fault_in(name.rpartition(".")[0])

    def _row_numbers(self, update: Update) -> list[int | None]:
        return [self.examples.problem(row, "").row for row in sorted(update.rows)]
