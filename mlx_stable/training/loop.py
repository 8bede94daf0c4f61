"""The training loop."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import mlx.core as mx

from mlx_stable import console
from mlx_stable.adapters.files import save_adapter
from mlx_stable.errors import InputError, Interrupted, UnstableTrainingError
from mlx_stable.pipeline.batch import Batch
from mlx_stable.pipeline.loader import FetchedBatch
from mlx_stable.pipeline.stopwatch import DATA_STAGES
from mlx_stable.training import host, run_folder
from mlx_stable.training.checkpoints import Checkpoints
from mlx_stable.training.guard import Guard
from mlx_stable.training.job import Job
from mlx_stable.training.preflight import preflight
from mlx_stable.training.reporter import Callback, Reporter
from mlx_stable.training.run_folder import RunFolder
from mlx_stable.training.state import State
from mlx_stable.training.validation import Validator


class Output:
    """The adapter and checkpoints in a run's folder."""

    def __init__(self, folder: RunFolder, job: Job, provenance: dict[str, Any]) -> None:
        self.folder, self._adapter, self._provenance = folder, job.adapter, provenance
        self.checkpoints = Checkpoints(
            folder.path / run_folder.CHECKPOINTS, job.adapter, provenance, job.options.keep_checkpoints
        )

    def checkpoint(self, state: State) -> None:
        with self.folder.writing():
            self.checkpoints.save(state, self.folder.sync_log())

    def deliver(self, weights: mx.array) -> None:
        with self.folder.writing():
            save_adapter(self.folder.path, self._adapter, weights, self._provenance)


class Run:
    def __init__(self, job: Job, state: State, output: Output | None, callbacks: list[Callback]) -> None:
        self.job, self.state, self.progress, self.output = job, state, state.progress, output
        job.adapter.install(state.parameters.weights)
        job.model.precision.promoted = frozenset(self.progress.promoted)
        self.reporter = Reporter(job, state, callbacks)
        self.guard = Guard(job, state, self.reporter.event)
        self.validator = Validator(job, state, self.reporter)
        self._last_batch: Batch | None = None
        self._saved_at = time.monotonic()
        job.ranks.before_giving_up = self._save_after_failure

    def to_the_end(self, extensions: list[dict[str, int]]) -> dict[str, Any]:
        started, job, progress = time.perf_counter(), self.job, self.progress
        if job.options.resume:
            console.note(
                f"Resuming after step {progress.step}."
                if progress.position
                else "There is no checkpoint yet, so the run starts from the beginning."
            )
        if progress.position == 0:
            self._begin()
        elif extensions and extensions[-1]["position"] == progress.position:
            self._extend(extensions[-1]["earlier_total"])
        try:
            with host.deferring_signals() as stop, self.reporter.showing_progress():
                self._loop(stop)
        except UnstableTrainingError as error:
            raise UnstableTrainingError(f"{error} {self._keep_last_good(str(error))}") from None
        except Interrupted:
            raise
        except InputError as error:
            error.args = (f"{error} {self._save_after_failure()}".strip(),)
            raise
        except BaseException:
            console.note(self._save_after_failure())
            raise
        self._conclude()
        return {
            "steps": progress.step,
            "loss": progress.loss,
            "baseline_validation_loss": progress.baseline_loss,
            "validation_loss": progress.best_loss,
            "seen_in_training": self.validator.seen_in_training,
            "adapter_step": self._deliverable()[1],
            "stopped_early": self.validator.has_stalled,
            "seconds": time.perf_counter() - started,
            "images_encoded": job.bench.features.encoded,
            "cache_hits": job.bench.features.hits,
            "skipped_rows": len(job.bench.data.problems) + len(progress.faulty_rows),
            "float32_modules": progress.promoted,
        }

    def _begin(self) -> None:
        for problem in self.job.bench.data.problems:
            self.reporter.record("bad_row", **asdict(problem))
        for warning in self.job.bench.data.warnings:
            self.reporter.record("data_warning", **asdict(warning))
        preflight(self.job, self.reporter.event)
        if self.validator.is_due(finished=False):
            self.validator.validate()
        self.job.bench.stopwatch.take()

    def _extend(self, earlier_total: int) -> None:
        optimizer, step = self.job.step.optimizer, self.progress.step
        before = replace(optimizer, total_steps=earlier_total).learning_rate(step - 1)
        self.progress.validations_without_gain = 0
        message = (
            f"The run is extended from {earlier_total:,} to {optimizer.total_steps:,} updates. It follows "
            f"the {optimizer.schedule} schedule of the longer run from here, so the learning rate goes from "
            f"{before:.2g} to {optimizer.learning_rate(step):.2g}. AdamW's state carries on."
        )
        self.reporter.record("extended", message=message)
        console.note(message)

    def _loop(self, stop: host.StopRequest) -> None:
        job, progress = self.job, self.progress
        batches = (
            batch for rows in job.order.updates(progress.position) for batch in job.batches(rows.tolist())
        )
        updates = job.order.updates(progress.position)
        # A rank that is never given a row would search for its first batch for ever.
        is_idle = job.ranks.rank >= min(job.plan.rows_at_once, len(job.order.rows))
        with closing(job.loader.prefetch(() if is_idle else batches)) as fetched:
            while True:
                if progress.step and self.validator.is_due(self._is_finished()):
                    self.validator.validate()
                    self._checkpoint(stop)
                if self._is_finished():
                    break
                started = time.monotonic()
                self._update(next(updates).tolist(), fetched)
                self.guard.require_stable(self._is_finished())
                self._checkpoint(stop, time.monotonic() - started)
        self.guard.require_sound_ending(self._last_batch)
        self._save()

    def _checkpoint(self, stop: host.StopRequest, update_seconds: float = 0.0) -> None:
        """Save if it is time to, and stop if a signal asked for that."""
        job, progress = self.job, self.progress
        will_validate = self.validator.is_due(self._is_finished())
        if self._is_finished() and not will_validate:
            return
        if number := max(job.ranks.gather(stop.number or 0)):
            self._save()
            self.reporter.record("interrupted")
            raise Interrupted(number, f"Saved step {progress.step}; --resume continues from it.")
        # One more update must not take the unsaved work past the limit.
        is_late = time.monotonic() - self._saved_at + update_seconds >= 60 * job.options.save_minutes
        is_due = progress.step % job.options.save_every == 0 and not will_validate
        if (is_late or is_due) and self.guard.is_sound:
            self._save()

    def _is_finished(self) -> bool:
        # --steps counts updates made, while --epochs counts data used.
        done = self.progress.step if self.job.options.steps else self.progress.position
        return done >= self.job.total_steps or self.validator.has_stalled

    def _update(self, rows: list[int], fetched: Iterator[FetchedBatch]) -> None:
        job, stopwatch = self.job, self.job.bench.stopwatch
        started, rate = stopwatch.clock(), job.step.optimizer.learning_rate(self.progress.step)
        outcome = self.guard.update(rows, map(self._assemble, islice(fetched, len(job.batches(rows)))))
        stages = stopwatch.take()
        if outcome is not None:
            self.reporter.step(
                {
                    "step": self.progress.step,
                    "epoch": self.progress.position / job.order.updates_per_epoch,
                    **outcome.metrics,
                    "learning_rate": rate,
                    "step_seconds": stopwatch.clock() - started,
                    "data_wait_seconds": stages["wait"],
                    "data_seconds": sum(stages[name] for name in DATA_STAGES),
                    "image_seconds": stages["preprocess"] + stages["vision_tower"],
                    "communication_seconds": stages["communication"],
                    "peak_memory_bytes": mx.get_peak_memory(),
                }
            )

    def _assemble(self, fetched: FetchedBatch) -> Batch:
        self._last_batch = None
        self._last_batch = self.job.loader.assemble(fetched)
        return self._last_batch

    def _deliverable(self) -> tuple[mx.array, int]:
        """The best weights by validation, or else the latest sound ones, with their step."""
        state, progress = self.state, self.progress
        if progress.best_step is not None:
            return state.best_weights, progress.best_step
        if self.guard.is_sound:
            return state.parameters.weights, progress.step
        return state.trusted_weights, progress.trusted_step

    def _save(self) -> None:
        if self.output:
            self.output.checkpoint(self.state)
            self.output.deliver(self._deliverable()[0])
        self._saved_at = time.monotonic()

    def _save_after_failure(self) -> str:
        """Returns what to tell the user. The failure itself matters more than a second one here."""
        if self.output and self.progress.position:
            with suppress(InputError):
                self._save()
                return f"Saved step {self.progress.step}; --resume continues from it."
        return ""

    def _conclude(self) -> None:
        progress, step = self.progress, self._deliverable()[1]
        if self.validator.has_stalled:
            self.reporter.event(
                "stopped_early", f"Stopped early: validation has not improved since step {step}."
            )
        if progress.best_loss is not None and progress.best_loss >= (progress.baseline_loss or float("inf")):
            message = "The adapter is no better on the validation data than the model that it started from."
            self.reporter.event("no_gain", f"{message} Try a lower --learning-rate, or more data.")
        self.reporter.record("finished", adapter_step=step)
        if self.output:
            console.note(f"Saved the adapter of step {step} to {self.output.folder.path}.")

    def _keep_last_good(self, message: str) -> str:
        self.reporter.record("diverged", message=message)
        state, progress = self.state, self.progress
        candidates = [self._deliverable(), (state.trusted_weights, progress.trusted_step)]
        weights, step = next(
            (pair for pair in candidates if not pair[1] or not self.guard.is_ruined(pair[0])),
            (self.job.initial_state().parameters.weights, 0),
        )
        if progress.step == 0 or self.output is None:
            return "No adapter was written here."
        self.output.deliver(weights)
        if step == 0:
            return f"No update was any good, so {self.output.folder.path} holds the adapter as it began."
        return f"The last good adapter, from step {step}, is in {self.output.folder.path}."
