"""A training run, from options to adapter."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_stable import config, console, storage
from mlx_stable.adapters.files import save_adapter
from mlx_stable.errors import InputError, Interrupted, UnstableTrainingError
from mlx_stable.pipeline.loader import FetchedBatch, in_batches
from mlx_stable.training import host, manifest, run_folder
from mlx_stable.training.checkpoints import Checkpoints
from mlx_stable.training.guard import Guard
from mlx_stable.training.job import Job
from mlx_stable.training.preflight import preflight
from mlx_stable.training.reporter import Reporter
from mlx_stable.training.run_folder import RunFolder


def train(keywords: Mapping[str, Any]) -> dict[str, Any]:
    given = config.gather(keywords, config.TRAINING_GROUPS)
    options = config.Options(**given)
    with run_folder.claim(Path(options.output_path).expanduser()) as folder, host.staying_awake():
        saved, today = None, date.today()
        if folder.holds_a_run and options.resume:
            saved = manifest.read(folder)
            options, today = manifest.options_for_resume(saved, given), date.fromisoformat(saved["date"])
        elif folder.holds_a_run and not options.overwrite:
            raise InputError(
                f"{folder.path} already holds a run. Pass --resume to continue it, --overwrite to replace it, "
                "or another --output-path."
            )
        job = Job.prepare(options, today)
        current = manifest.describe(job, today)
        if saved is not None:
            manifest.require_same_inputs(saved, current)
        else:
            # Only now, with every input accepted, does an older run make way.
            with folder.writing():
                folder.clear()
                storage.write_json(folder.path / run_folder.RUN_FILE, current)
        with host.managing_device(job.plan):
            return Run(job, folder, manifest.provenance(current)).to_the_end()


class Run:
    def __init__(self, job: Job, folder: RunFolder, provenance: dict[str, Any]) -> None:
        self.job, self.folder, self.provenance = job, folder, provenance
        self.checkpoints = Checkpoints(
            folder.path / run_folder.CHECKPOINTS, job.adapter, provenance, job.options.keep_checkpoints
        )
        with folder.writing():
            self.state, log_bytes = self.checkpoints.load_latest() or (job.initial_state(), 0)
            folder.cut_log(log_bytes)
        self.progress = self.state.progress
        job.adapter.install(self.state.parameters.weights)
        job.model.precision.promoted = frozenset(self.progress.promoted)
        self.reporter = Reporter(job, folder, self.state)
        self.guard = Guard(job, self.state, self.reporter.event)

    def to_the_end(self) -> dict[str, Any]:
        started = time.perf_counter()
        if self.job.options.resume:
            console.note(
                f"Resuming after step {self.progress.step}."
                if self.progress.position
                else "There is no checkpoint yet, so the run starts from the beginning."
            )
        if self.progress.position == 0:
            self._begin()
        try:
            with host.deferring_signals() as stop, self.reporter.showing_progress():
                self._loop(stop)
        except UnstableTrainingError as error:
            raise UnstableTrainingError(f"{error} {self._keep_last_good(str(error))}") from None
        console.note(f"Saved the adapter to {self.folder.path}.")
        return {
            "steps": self.progress.step,
            "loss": self.progress.loss,
            "output_path": str(self.folder.path),
            "seconds": time.perf_counter() - started,
            "images_encoded": self.job.loader.features.encoded,
            "cache_hits": self.job.loader.features.hits,
            "skipped_rows": len(self.job.data.problems) + len(self.progress.faulty_rows),
            "float32_modules": self.progress.promoted,
        }

    def _begin(self) -> None:
        for problem in self.job.data.problems:
            self.reporter.record("bad_row", **asdict(problem))
        for warning in self.job.data.warnings:
            self.reporter.record("data_warning", **asdict(warning))
        preflight(self.job, self.reporter.event)

    def _loop(self, stop: host.StopRequest) -> None:
        job, progress = self.job, self.progress
        batches = (
            batch
            for rows in job.order.updates(progress.position)
            for batch in in_batches(rows, job.plan.batch_size)
        )
        with closing(job.loader.prefetch(batches)) as fetched:
            for rows in job.order.updates(progress.position):
                if self._is_finished():
                    break
                self._update(rows.tolist(), fetched)
                self.guard.require_stable(self._is_finished())
                if self._is_finished():
                    break
                if stop.number is not None:
                    self._save()
                    raise Interrupted(stop.number, f"Saved step {progress.step}; --resume continues from it.")
                if progress.step % job.options.save_every == 0 and self.guard.is_sound:
                    self._save()
        self._save()

    def _is_finished(self) -> bool:
        # --steps counts updates made, while --epochs counts data used.
        return (
            self.progress.step if self.job.options.steps else self.progress.position
        ) >= self.job.total_steps

    def _update(self, rows: list[int], fetched: Iterator[FetchedBatch]) -> None:
        job, stopwatch = self.job, self.job.loader.stopwatch
        started, rate = stopwatch.clock(), job.step.optimizer.learning_rate(self.progress.step)
        batches = map(job.loader.assemble, islice(fetched, -(-len(rows) // job.plan.batch_size)))
        outcome = self.guard.update(rows, batches)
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
                    "image_seconds": stages["preprocess"] + stages["vision_tower"],
                    "peak_memory_bytes": mx.get_peak_memory(),
                }
            )

    def _save(self) -> None:
        with self.folder.writing():
            self.checkpoints.save(self.state, self.folder.sync_log())
            weights = self.state.parameters.weights if self.guard.is_sound else self.state.trusted_weights
            save_adapter(self.folder.path, self.job.adapter, weights, self.provenance)

    def _keep_last_good(self, message: str) -> str:
        self.reporter.record("diverged", message=message)
        if self.progress.step == 0:
            return "No update was made, so there is no adapter."
        with self.folder.writing():
            save_adapter(self.folder.path, self.job.adapter, self.state.trusted_weights, self.provenance)
        return f"The last good adapter, from step {self.progress.trusted_step}, is in {self.folder.path}."
