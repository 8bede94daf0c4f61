"""A training run, from top to bottom: `load`, `train`, `train_step`."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from itertools import chain, islice, pairwise

from mlx_stable import console, progress
from mlx_stable.adapters.files import read_whole_record
from mlx_stable.errors import InputError, Interrupted, UnstableTrainingError
from mlx_stable.inference.model import InferenceModel
from mlx_stable.models import fast_paths
from mlx_stable.processing import row_text
from mlx_stable.processing.stopwatch import DATA_STAGES
from mlx_stable.results import TrainResult
from mlx_stable.tasks import describe_task
from mlx_stable.training import freezing, host
from mlx_stable.training.callbacks import Callback
from mlx_stable.training.checkpointing import manifest
from mlx_stable.training.checkpointing.checkpoints import Checkpoints
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.checkpointing.run_folder import CHECKPOINTS
from mlx_stable.training.checkpointing.whole_checkpoints import WholeCheckpoints
from mlx_stable.training.components import Components
from mlx_stable.training.stability import loss_scale
from mlx_stable.training.update import Update
from mlx_stable.training.validation import deciding
from mlx_stable.training.whole_step import WholeStep

_PLAIN_LINES = 50
"""Progress lines for a whole run, when the output is a file and not a terminal."""
_COMPARED_ROWS = 32


class Trainer(Components):
    @classmethod
    def of(cls, run: Run, inference: InferenceModel | None = None) -> "Trainer":
        return cls(run.options, run.group, run.today, run.recorded_plan, run.settled, inference)

    def load(self, run: Run) -> None:
        """Start the run's folder, or take up its latest checkpoint."""
        plan, run.options = self.memory.plan, self.options
        resolved = {"batch_size": plan.batch_size, "compile": "on" if self.step.compiles else "off"}
        current = manifest.describe(
            self.options, run.today, self.inference, self.data, resolved, self.group.size
        )
        current["plan"], self.memory.on_change = plan.to_json(), lambda plan: run.record(plan=plan.to_json())
        provenance = manifest.provenance(current, self.model, self.data, self.answer_limit)
        usual = run.path / CHECKPOINTS, self.adapter, provenance, self.options.keep_checkpoints
        checkpoints = (
            WholeCheckpoints(*usual, self.step.shards)
            if isinstance(self.step, WholeStep)
            else Checkpoints(*usual)
        )
        self.state = run.start(current, checkpoints, self.state, self.sampler.updates_per_epoch)
        self.adapter.install(self.state.weights)
        self.model.precision.promoted = frozenset(self.state.progress.promoted)
        if self.options.full_fine_tuning:  # A kill may have come between the checkpoint and the model.
            run.save_adapter(self.state.adapter_weights()[0])

    def train(self, run: Run, callbacks: Sequence[Callback]) -> TrainResult:
        started = time.perf_counter()
        with self._training(run, callbacks):
            self._loop(run)
            self._compare_with_frozen()
        return self._conclude(run, time.perf_counter() - started)

    def train_part(
        self, run: Run, callbacks: Sequence[Callback], share: float
    ) -> tuple[float | None, float | None]:
        """Pause at a checkpoint after this share of the run. Returns the validation loss, and any score."""
        assert self.validator is not None
        with self._training(run, callbacks):
            self._loop(run, leaving=self.total_steps - math.ceil(share * self.total_steps))
            figures = deciding(self.validator.measure(self.state.progress.position))
        self.log.record("paused")
        return figures

    @contextmanager
    def _training(self, run: Run, callbacks: Sequence[Callback]) -> Iterator[None]:
        """Whatever goes wrong inside, the work so far is saved."""
        state = self.state
        self.log.callbacks, self.log.step = callbacks, state.progress.step
        self.group.before_giving_up = lambda: run.save_after_failure(state)
        with self.memory.in_force():
            self._begin(run)
            self._log_fallbacks(run)
            try:
                with host.deferring_signals() as self.stop:
                    yield
            except UnstableTrainingError as error:
                raise UnstableTrainingError(f"{error} {self._keep_last_good(run, str(error))}") from None
            except Interrupted:
                raise
            except InputError as error:
                error.args = (f"{error} {run.save_after_failure(state)}".strip(),)
                raise
            except BaseException:
                console.note(run.save_after_failure(state))
                raise

    def _loop(self, run: Run, leaving: int = 0) -> None:
        """Until the run is finished, or only `leaving` updates are left."""
        state, last_batch = self.state, None
        every = max(self.total_steps // _PLAIN_LINES, 1)
        first_pass = state.progress.step + self.sampler.updates_per_epoch
        with (
            closing(self.updates()) as updates,
            progress.phase("step", self.total_steps, state.progress.step) as bar,
        ):
            pairs = pairwise(updates)
            while True:
                if state.progress.step and self.validator and self._will_validate:
                    self.validator.validate(state)
                    self._checkpoint(run)
                if self._is_finished:
                    break
                if self._updates_left <= leaving and state.progress.is_sound:
                    return run.save(state)
                started, last_batch, (update, upcoming) = time.monotonic(), None, next(pairs)
                if status := self.train_step(update, upcoming if self._updates_left > 1 else None):
                    if (cache := self.loader.features.cache) and cache.is_accepting:
                        bar.spent_once(self.log.latest["image_seconds"], first_pass)
                    bar.advance(status=status)
                    if state.progress.step in (1, self.total_steps) or state.progress.step % every == 0:
                        bar.print_line()
                last_batch = update.last_batch
                self.divergence.require_stable(state.progress, self.guard.last_fault, self._is_finished)
                self._checkpoint(run, time.monotonic() - started)
        self.divergence.require_sound_ending(state, last_batch)
        return run.save(state)

    def train_step(self, update: Update, upcoming: Update | None = None) -> str | None:
        """Make one update and log it. Returns its figures, or None if it had to be skipped."""
        state, stopwatch = self.state, self.step.stopwatch
        stopwatch.take()
        started, rate = stopwatch.clock(), self.optimizer.learning_rate(state.progress.step)
        with self.guard.detecting_anomalies(self.options.detect_anomaly) as findings:
            totals = self.step.forward_backward(state, update, upcoming)
        attempt = self.step.optimizer_step(state, update, totals)
        self.guard.report_anomalies(findings, attempt)
        outcome = attempt if attempt.applied else self.guard.recover(state, update, attempt)
        state.progress.promoted = sorted(self.model.precision.promoted)
        if outcome is None:
            state.skip()
            return None

        loss, scale = outcome.metrics["loss"], state.progress.loss_scale
        state.accept(
            outcome.optimizer_state, loss, self.divergence.has_exploded(state.progress, update.rows, loss)
        )
        loss_scale.count_good_step(state.progress, self.model.precision.dtype_name)
        self.step.commit(state)
        stages = stopwatch.take()
        if example := update.example():
            self.log.record("group", **example)
        return self.log.update(
            {
                "step": state.progress.step,
                "epoch": state.progress.position / self.sampler.updates_per_epoch,
                **outcome.metrics,
                "loss_scale": scale,
                "learning_rate": rate,
                "step_seconds": stopwatch.clock() - started,
                "data_wait_seconds": stages["wait"],
                "data_seconds": sum(stages[name] for name in DATA_STAGES),
                "image_seconds": stages["preprocess"] + stages["vision_tower"] + stages["image_tokens"],
                "communication_seconds": stages["communication"],
                "peak_memory_bytes": self.memory.peak_so_far(),
            }
        )

    @property
    def _has_stalled(self) -> bool:
        patience = self.options.early_stopping
        return patience is not None and self.state.progress.validations_without_gain >= patience

    @property
    def _updates_left(self) -> int:
        # --steps counts updates made, while --epochs counts data used.
        return self.total_steps - (
            self.state.progress.step if self.options.steps else self.state.progress.position
        )

    @property
    def _is_finished(self) -> bool:
        return self._updates_left <= 0 or self._has_stalled

    @property
    def _will_validate(self) -> bool:
        return self.validator is not None and self.validator.is_due(self.state.progress, self._is_finished)

    def _begin(self, run: Run) -> None:
        counters = self.state.progress
        if counters.position:
            console.note(f"Resuming after step {counters.step}.")
        elif self.options.resume:
            console.note("There is no checkpoint yet, so the run starts from the beginning.")
        if run.extended_from:
            counters.validations_without_gain = 0
            self.log.note("extended", self.optimizer.describe_extension(run.extended_from, counters.step))
        size = f"{self.adapter.size:,} weights on {console.plural(len(self.sampler.rows), 'row')}"
        length, dtype = console.plural(self.total_steps, "update"), self.model.precision.dtype_name
        console.note(f"Training {size}: {length}, {dtype} on {self.group.devices}.")
        console.note(describe_task(self.data.task, self.options.task))
        console.note(self.describe_plan())
        host.advise_of_the_watchdog()
        if counters.position == 0:
            for event, found in (("bad_row", self.data.problems), ("data_warning", self.data.warnings)):
                for problem in found:
                    self.log.record(event, **asdict(problem))
            marked = (
                "the place of the sampled answers"
                if self.objective.supervision.samples
                else "what is learned"
            )
            console.note(f"A row, with {marked} in [[double brackets]]:")
            console.stderr.print(row_text.marked(self.loader.split, self.loader.split.stats.spread(1)[0]))
            if self.frozen_steps:
                freezing.remark_on_rows(self.loader.split.stats.rows, self.log)
            self.check_first_batch()
        remaining = islice(
            self.sampler.updates(counters.position),
            min(self.total_steps - counters.step, 2 * self.sampler.updates_per_epoch),
        )
        held_out = [self.validator.scorer.loader] if self.validator else []
        self.memory.encode_first(
            [
                (self.loader, list(chain.from_iterable(remaining))),
                *((one, one.split.stats.by_length()) for one in held_out),
            ]
        )
        if counters.position == 0 and self.validator:
            self.validator.validate(self.state)

    def _checkpoint(self, run: Run, update_seconds: float = 0.0) -> None:
        """Save if it is time to, and stop if a signal asked for that."""
        counters = self.state.progress
        self._log_fallbacks(run)
        if self._is_finished and not self._will_validate:
            return
        if number := max(self.group.gather(self.stop.number or 0)):
            run.save(self.state)
            self.log.record("interrupted")
            raise Interrupted(number, f"Saved step {counters.step}; --resume continues from it.")
        is_due = counters.step % self.options.save_every == 0 and not self._will_validate
        is_due = (is_due or run.is_overdue(update_seconds)) and counters.is_sound
        if self.options.full_fine_tuning:  # Every rank saves together, and no copy of the best is kept.
            is_due = self.group.gather(is_due)[0] or counters.best_step == counters.step
        if is_due:
            run.save(self.state)

    def _log_fallbacks(self, run: Run) -> None:
        for name in run.share_fast_paths():
            self.log.record("fallback", message=fast_paths.describe(name), fast_path=name)

    def _compare_with_frozen(self) -> None:
        weights, step = self.state.adapter_weights()
        if self.prefixes and step <= self.frozen_steps:
            scorer = self.validator.scorer if self.validator else self.divergence.scorer
            rows = _COMPARED_ROWS if self.validator else self.memory.plan.batch_size
            with self.adapter.using(weights):
                freezing.compare(scorer, self.prefixes, rows, self.log)

    def _keep_last_good(self, run: Run, message: str) -> str:
        self.log.record("diverged", message=message)
        if self.options.full_fine_tuning:
            saved = read_whole_record(run.path) if run.folder else None
            return (
                f"{run.path} holds the model of step {saved['step']}." if saved else "No model was written."
            )
        weights, step = self.divergence.last_good(self.state)
        if self.state.progress.step == 0 or run.folder is None:
            return "No adapter was written here."
        run.save_adapter(weights)
        if step == 0:
            return f"No update was any good, so {run.path} holds the adapter as it began."
        return f"The last good adapter, from step {step}, is in {run.path}."

    def _conclude(self, run: Run, seconds: float) -> TrainResult:
        counters, step = self.state.progress, self.state.adapter_weights()[1]
        if self._has_stalled:
            self.log.warn("stopped_early", f"Stopped early: validation has not improved since step {step}.")
        has_no_gain = (counters.best_loss or 0) >= (counters.baseline_loss or float("inf"))
        if has_no_gain and self.options.best_by == "loss":
            message = "The adapter is no better on the validation data than the model that it started from."
            self.log.warn("no_gain", f"{message} Try a lower --learning-rate, or more data.")
        self.log.record("finished", adapter_step=step)
        noun = "model" if self.options.full_fine_tuning else "adapter"
        console.note(f"Saved the {noun} of step {step} to {run.path}.")
        return TrainResult(
            steps=counters.step,
            loss=counters.loss,
            baseline_validation_loss=counters.baseline_loss,
            validation_loss=counters.best_loss,
            seen_in_training=self.validator.seen_in_training if self.validator else None,
            adapter_step=step,
            stopped_early=self._has_stalled,
            seconds=seconds,
            images_encoded=self.loader.features.encoded,
            cache_hits=self.loader.features.hits,
            skipped_rows=len(self.data.problems) + len(counters.faulty_rows),
            float32_modules=counters.promoted,
            planned_memory_bytes=self.memory.planned_bytes,
            peak_memory_bytes=self.memory.peak_so_far(),
            output_path=str(run.path),
            task=self.data.task.name,
            verdict=None,
            scores={},
        )
