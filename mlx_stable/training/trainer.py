"""A training run: `__init__` builds its parts, `load` opens its folder, and `train` runs the loop."""

import math
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import count, islice
from typing import Any

from mlx_stable.adapters.base import Trainable
from mlx_stable.adapters.full_weights import FullWeights
from mlx_stable.adapters.lora_adapter import LoraAdapter
from mlx_stable.core import blas, events, host
from mlx_stable.core.device_errors import WATCHDOG_ADVICE
from mlx_stable.core.errors import InputError, Interrupted, UnstableTrainingError
from mlx_stable.core.events import LogLine
from mlx_stable.core.results import TrainResult
from mlx_stable.core.wording import plural
from mlx_stable.memory import image_limit
from mlx_stable.memory.footprint import Workload
from mlx_stable.memory.planner import Planner
from mlx_stable.models.precision import device_name, on_cpu
from mlx_stable.processing import augmentation_check, row_text
from mlx_stable.processing.prefixes import PrefixSource
from mlx_stable.processing.sampler import Sampler
from mlx_stable.processing.stopwatch import DATA_STAGES
from mlx_stable.processing.validate import ValidatedData, validate
from mlx_stable.session.session import Session
from mlx_stable.tasks import describe_task
from mlx_stable.training import freezing
from mlx_stable.training.checkpointing import manifest
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.checkpointing.state import State
from mlx_stable.training.compiling import choose_buckets, may_compile
from mlx_stable.training.defaults import with_defaults
from mlx_stable.training.full_fine_tuning import FullStep
from mlx_stable.training.objectives import OBJECTIVES, supervision_of
from mlx_stable.training.optimizer import Optimizer
from mlx_stable.training.pace import Pace
from mlx_stable.training.stability import preflight
from mlx_stable.training.stability.divergence import DivergenceWatch
from mlx_stable.training.stability.guard import Guard
from mlx_stable.training.step import LoraStep, Step
from mlx_stable.training.update import Update
from mlx_stable.training.validation import Validator, deciding, require_rows_to_validate

STEPS: dict[type[Trainable], type[Step]] = {LoraAdapter: LoraStep, FullWeights: FullStep}
_COMPARED_ROWS = 32


class Trainer:
    def __init__(self, run: Run, session: Session | None = None) -> None:
        """All data is checked before any weight is read. `session` may have the model loaded already."""
        self.run, self.group = run, run.group
        self.stop = host.StopRequest()
        run.options.require("model_path", "dataset")
        self.session = session = session or Session(run.options, group=run.group)
        session.attach(run.options, run.today)
        self.data = self._checked_data()
        self.data.require_usable(run.options.skip_bad_rows)
        require_rows_to_validate(run.options, self.data)
        session.attach(with_defaults(session, self.data, run.settled), run.today)
        session.hold_to(self.data.form)
        if advice := blas.advice():
            events.warn(advice)

        # Load the model, and attach what is trained.
        self.model, self.adapter = session.model, session.require_adapter()
        self.objective = OBJECTIVES[session.options.objective](session)
        self.objective.prepare(self.data)
        self.loader = session.loader(self.data.splits["train"])
        rows = self.loader.split.stats.rows
        if session.options.freeze_image_tokens and (cause := freezing.obstacle(self.adapter, rows)):
            raise InputError(f"{freezing.FLAG} cannot be used: {cause}. Leave it out.")
        preflight.verify_forward(session, self.loader)

        # Plan the memory. Shrinking the images changes the rows' tokens, so the data is checked again.
        planner = self._planner()
        if run.saved is None and image_limit.is_needed(planner):
            session.limit_images(image_limit.AUTOMATIC_TOKENS)
            self.data = self._checked_data()
            self.loader = session.loader(self.data.splits["train"])
            planner, rows = self._planner(), self.loader.split.stats.rows
        session.adopt_plan(planner, run.recorded_plan)
        self.memory, self.options = session.memory, session.options
        run.options = options = replace(self.options, batch_size=self.memory.plan.batch_size)

        # Schedule the updates.
        rows_per_update = self.memory.plan.batch_size * options.gradient_accumulation_steps
        groups = rows["group"] if options.group_by_image else None
        self.sampler = Sampler(rows["index"], rows["tokens"], rows_per_update, options.seed, groups)
        self.total_steps = options.total_updates(self.sampler.updates_per_epoch)
        self.frozen_steps = freezing.frozen_updates(options, self.total_steps)
        self.frozen_loader = self.loader
        if self.frozen_steps:
            feature_bytes = planner.footprint.feature_bytes
            prefixes = PrefixSource(session.features, self.adapter.turned_off, feature_bytes)
            self.frozen_loader = replace(self.loader, prefixes=prefixes)

        # Build the step, and the parts that watch over it.
        self.optimizer = Optimizer.from_options(options, self.total_steps)
        buckets = None
        if planner.work.may_compile:
            schedule = map(self.own_batches, islice(self.sampler.updates(), self.total_steps))
            buckets = choose_buckets(session, rows, schedule, self.total_steps, self.frozen_steps > 0)
        self.step = STEPS[type(self.adapter)](self.objective, self.optimizer, buckets)
        self.state = State.start(self.adapter.installed, self.model.precision.dtype_name)
        self.guard = Guard(self.model, self.step, self.loader.split.examples)
        self.divergence = DivergenceWatch(
            self.objective, self.adapter, self.state.weights, self.loader, self.sampler, options.learning_rate
        )
        self.validator = None
        if "validation" in self.data.splits:
            self.validator = Validator(self.objective, self.data, self.sampler.updates_per_epoch)

    def _checked_data(self) -> ValidatedData:
        options = self.session.options
        return validate(options, self.session.folder, self.run.today, "train", supervision_of(options))

    def _planner(self) -> Planner:
        options = self.session.options
        sampled = self.objective.answers_per_row
        others = [split for role, split in self.data.splits.items() if role != "train"]
        limit = options.answer_limit if sampled or (others and (options.samples or options.score_rows)) else 0
        compiles = may_compile(options.compile, self.objective, self.adapter)
        workload = Workload(self.loader, limit, self.adapter, others, sampled, compiles)
        return Planner(workload, options, self.group)

    def load(self) -> None:
        """Start the run's folder, or restore its latest checkpoint."""
        record = manifest.training_record(self.session, self.data, self.objective.answers_per_row > 0)
        current = manifest.describe(self.session, self.data, self.step.compiles)
        checkpoints = self.step.checkpoints(self.run.path, record)
        self.state = self.run.start(current, checkpoints, self.state, self.sampler.updates_per_epoch)
        self.adapter.install(self.state.weights)
        self.model.precision.promoted = frozenset(self.state.progress.promoted)

    def train(self) -> TrainResult:
        started = time.perf_counter()
        with self._saving_on_failure():
            self._loop()
            self._compare_with_frozen()
        return self._conclude(time.perf_counter() - started)

    def train_part(self, share: float) -> tuple[float | None, float | None]:
        """Pause at a checkpoint after this share of the run. Returns the validation loss, and any score."""
        assert self.validator is not None
        with self._saving_on_failure():
            self._loop(leaving=self.total_steps - math.ceil(share * self.total_steps))
            figures = deciding(self.validator.measure(self.state.progress.position))
        events.log("paused")
        return figures

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Put the memory plan in force and begin the run. After any failure, save the work."""
        save = partial(self.run.save_after_failure, self.state)
        with self.memory.in_force(), self.group.before_giving_up(save):
            self._begin()
            try:
                with host.deferring_signals() as self.stop:
                    yield
            except UnstableTrainingError as error:
                events.log("diverged", message=str(error))
                kept = self.divergence.keep_last_good(self.run, self.state)
                raise UnstableTrainingError(f"{error} {kept}") from None
            except Interrupted:
                raise
            except InputError as error:
                error.args = (f"{error} {save()}".strip(),)
                raise
            except BaseException:
                events.note(save())
                raise

    def _begin(self) -> None:
        """Announce the run, check the first batch, and validate the starting weights."""
        progress, split = self.state.progress, self.loader.split
        if progress.position:
            events.note(f"Resuming after step {progress.step}.")
        elif self.options.resume:
            events.note("There is no checkpoint yet, so the run starts from the beginning.")
        if self.run.extended_from:
            progress.validations_without_gain = 0
            events.note(self.optimizer.describe_extension(self.run.extended_from, progress.step), "extended")
        size = f"{self.adapter.size:,} weights on {plural(len(self.sampler.rows), 'row')}"
        devices = f"{self.group.size} x " * (self.group.size > 1) + device_name()
        dtype = self.model.precision.dtype_name
        events.note(f"Training {size}: {plural(self.total_steps, 'update')}, {dtype} on {devices}.")
        events.note(describe_task(self.data.task, self.options.task, self.data.form))
        if split.augmentation:
            events.note(augmentation_check.describe(split.augmentation))
        events.note(self.describe_plan())
        if self.validator:
            self.validator.announce()
        if sys.platform == "darwin" and not on_cpu():
            events.note(WATCHDOG_ADVICE)
        if progress.position == 0:
            for event, found in (("bad_row", self.data.problems), ("data_warning", self.data.warnings)):
                for problem in found:
                    events.log(event, **asdict(problem))
            events.note(f"A row, with {self.objective.marked_part} in [[double brackets]]:")
            events.emit(row_text.marked(split, split.stats.spread(1)[0], "note"))
            if self.frozen_steps:
                freezing.remark_on_rows(split.stats.rows)
            self.check_first_batch()
        upcoming = self.sampler.upcoming(progress.position, self.total_steps - progress.step, split.versions)
        work = [(self.loader.in_epoch(epoch), rows) for epoch, rows in upcoming.items()]
        if self.validator:
            work.append((self.session.loader(self.validator.split), self.validator.split.stats.by_length()))
        self.memory.encode_first(work)
        if progress.position == 0 and self.validator:
            self.validator.validate(self.state)
        self.run.record_changes(self.memory.plan)

    def check_first_batch(self) -> None:
        preflight.warn_of_untrained_tokens(self.model, self.loader.split)
        # One row shows a block that half precision gets wrong. The guard catches an overflow on another.
        rows = next(self.sampler.updates())[: self.group.size]
        self.session.check_precision(lambda: map(self.loader.load, self.group.own_batches(rows, len(rows))))

    def describe_plan(self) -> str:
        plan = self.memory.plan
        saving = freezing.describe(self.frozen_work, plan.strategy, self.frozen_steps, self.total_steps)
        return plan.describe(self.group.size) + saving

    @property
    def frozen_work(self) -> float | None:
        """The share of the decoder's work that frozen image tokens would leave, if they can be used."""
        is_ruled_out = self.objective.answers_per_row or self.adapter.is_updated_in_place
        return None if is_ruled_out else freezing.work_left(self.adapter, self.loader)

    def _loop(self, leaving: int = 0) -> None:
        """Train until the run is finished, or until only `leaving` updates are left."""
        state, update = self.state, None
        with (
            closing(self.updates()) as updates,
            events.phase("step", self.total_steps, state.progress.step) as bar,
        ):
            pace = Pace(bar, self.objective.headline, self.total_steps)
            bar.one_off_until = (
                state.progress.step + self.sampler.updates_per_epoch * self.loader.split.versions
            )
            if self._validate_if_due():  # The run may have been stopped just before a validation.
                self._checkpoint()
            while not self._is_finished and (self._updates_left > leaving or not state.progress.is_sound):
                started = time.monotonic()
                update = next(updates)
                if metrics := self.train_step(update):
                    cache = self.session.features.cache
                    pace.show(metrics, is_filling_cache=bool(cache and cache.is_accepting))
                self.divergence.require_stable(state.progress, self.guard.last_fault, self._is_finished)
                seconds = time.monotonic() - started
                self._validate_if_due(seconds)
                self._checkpoint(seconds)
        if self._is_finished:
            self.divergence.require_sound_ending(state, update.last_batch if update else None)
        self.run.save(state)

    @property
    def _is_finished(self) -> bool:
        return self._updates_left <= 0 or self._has_stalled

    @property
    def _updates_left(self) -> int:
        """--steps counts the updates made, while --epochs counts the data used."""
        progress = self.state.progress
        return self.total_steps - (progress.step if self.options.steps else progress.position)

    @property
    def _has_stalled(self) -> bool:
        patience = self.options.early_stopping
        return patience is not None and self.state.progress.validations_without_gain >= patience

    def updates(self) -> Generator[Update, None, None]:
        """Endless updates from the current position. Updates with frozen image tokens come first."""
        position = self.state.progress.position
        finish = max(self.frozen_steps, position) if self.frozen_steps < self.total_steps else None
        frozen = islice(self.sampler.updates(position), None if finish is None else finish - position)
        ordinary = self.sampler.updates(finish or 0)
        for loader, schedule in ((self.frozen_loader, frozen), (self.loader, ordinary)):
            epochs = map(self.sampler.epoch_at, count(position))
            with closing(loader.prefetch_updates(schedule, self.own_batches, epochs)) as fetched_updates:
                for rows, fetched in fetched_updates:
                    own = loader.in_epoch(self.sampler.epoch_at(position))
                    yield self.objective.update(rows, fetched, own, position)
                    position += 1

    def own_batches(self, rows: list[int]) -> list[list[int]]:
        return self.group.own_batches(rows, self.memory.plan.batch_size)

    def train_step(self, update: Update) -> dict[str, Any] | None:
        """Make one update and log it. Returns its metrics, or None if it had to be skipped."""
        state, progress = self.state, self.state.progress
        stopwatch = self.session.stopwatch
        stopwatch.take()
        started = stopwatch.clock()
        rate = self.optimizer.learning_rate(progress.step)
        step = self.guard.traced_step if self.options.detect_anomaly else self.step
        attempt = step(state, update)
        outcome = attempt if attempt.is_finite else self.guard.recover(state, update, attempt)
        progress.promoted = sorted(self.model.precision.promoted)
        if outcome is None:
            state.skip()
            return None

        loss, scale = outcome.metrics["loss"], progress.loss_scale
        has_exploded = self.divergence.has_exploded(progress, update.rows, loss)
        with stopwatch("optimizer"):
            state.accept(outcome.commit(), loss, has_exploded)
        progress.grow_loss_scale(self.model.precision.dtype_name)
        stages = stopwatch.take()
        metrics = {
            "step": progress.step,
            "epoch": progress.position / self.sampler.updates_per_epoch,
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
        self.objective.after_update(update, metrics)
        events.emit(LogLine(None, metrics))
        return metrics

    def _validate_if_due(self, update_seconds: float = 0.0) -> bool:
        progress = self.state.progress
        if not (progress.step and self.validator and self.validator.is_due(progress, self._is_finished)):
            return False
        self._checkpoint(update_seconds, before_validation=True)  # A validation can take long.
        self.validator.validate(self.state, self._is_finished)
        return True

    def _checkpoint(self, update_seconds: float = 0.0, before_validation: bool = False) -> None:
        """Save if a checkpoint is due, and stop if any rank got a signal."""
        run, progress = self.run, self.state.progress
        run.record_changes(self.memory.plan)
        if self._is_finished and not before_validation:
            return
        is_scheduled = not before_validation and progress.step % self.options.save_every == 0
        is_due = run.is_overdue(update_seconds) or is_scheduled
        # Full weights keep no copy of the best version, so the best is saved at once.
        is_best = self.adapter.is_updated_in_place and progress.best_step == progress.step
        by_rank = self.group.gather([self.stop.number or 0, (is_due and progress.is_sound) or is_best])
        if number := max(stop for stop, _ in by_rank):
            run.save(self.state)
            events.log("interrupted")
            raise Interrupted(number, f"Saved step {progress.step}; --resume continues from it.")
        if by_rank[0][1]:
            run.save(self.state)

    def _compare_with_frozen(self) -> None:
        weights, step = self.state.adapter_weights()
        if (prefixes := self.frozen_loader.prefixes) and step <= self.frozen_steps:
            loader = self.session.loader(self.validator.split) if self.validator else self.loader
            rows = _COMPARED_ROWS if self.validator else self.memory.plan.batch_size
            with self.adapter.using(weights):
                freezing.compare(self.objective, loader, prefixes, rows)

    def _conclude(self, seconds: float) -> TrainResult:
        progress = self.state.progress
        _, step = self.state.adapter_weights()
        if self._has_stalled:
            events.warn(f"Stopped early: validation has not improved since step {step}.", "stopped_early")
        has_gained = (progress.best_loss or 0) < (progress.baseline_loss or math.inf)
        if self.options.best_by == "loss" and not has_gained:
            message = "The adapter is no better on the validation data than the model that it started from."
            events.warn(f"{message} Try a lower --learning-rate, or more data.", "no_gain")
        events.log("finished", adapter_step=step)
        events.note(f"Saved the {self.adapter.noun} of step {step} to {self.run.path}.")
        return TrainResult(
            steps=progress.step,
            loss=progress.loss,
            baseline_validation_loss=progress.baseline_loss,
            validation_loss=progress.best_loss,
            seen_in_training=self.validator.seen_in_training if self.validator else None,
            adapter_step=step,
            stopped_early=self._has_stalled,
            seconds=seconds,
            images_encoded=self.session.features.encoded,
            cache_hits=self.session.features.hits,
            skipped_rows=len(self.data.problems) + len(progress.faulty_rows),
            float32_modules=progress.promoted,
            planned_memory_bytes=self.memory.planned_bytes,
            peak_memory_bytes=self.memory.peak_so_far(),
            output_path=str(self.run.path),
            task=self.data.task.name,
            verdict=None,
            scores={},
        )
