"""A training run, from top to bottom: set up, `train`, `train_step`."""

import math
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from datetime import date
from itertools import chain, islice, pairwise
from typing import Any

from mlx_stable import blas, console, progress
from mlx_stable.config import Options
from mlx_stable.errors import InputError, Interrupted, UnstableTrainingError
from mlx_stable.inference.model import InferenceModel
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing import row_text
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.prefixes import PrefixSource
from mlx_stable.processing.sampler import Sampler
from mlx_stable.processing.stopwatch import DATA_STAGES
from mlx_stable.processing.validate import validate
from mlx_stable.results import TrainResult
from mlx_stable.tasks import describe_task, with_task_defaults
from mlx_stable.training import freezing, host
from mlx_stable.training.callbacks import Callback, Log
from mlx_stable.training.checkpointing import manifest
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.checkpointing.state import State
from mlx_stable.training.distributed import ProcessGroup
from mlx_stable.training.memory import budget, image_limit
from mlx_stable.training.memory.compiling import repays_compiling
from mlx_stable.training.memory.manager import MemoryManager
from mlx_stable.training.memory.planner import Planner
from mlx_stable.training.objectives import objective_class
from mlx_stable.training.optimizer import Optimizer
from mlx_stable.training.scorer import Scorer
from mlx_stable.training.stability import loss_scale, preflight
from mlx_stable.training.stability.divergence import DivergenceWatch
from mlx_stable.training.stability.guard import Guard
from mlx_stable.training.step import Step
from mlx_stable.training.update import Update
from mlx_stable.training.validation import Validator, deciding, require_rows_to_validate

_PLAIN_LINES = 50
"""Progress lines for a whole run, when the output is a file and not a terminal."""
_COMPARED_ROWS = 32


class Trainer:
    def __init__(
        self,
        options: Options,
        group: ProcessGroup,
        today: date,
        recorded_plan: dict[str, Any] | None = None,
        settled: Collection[str] | None = None,
        inference: InferenceModel | None = None,
    ) -> None:
        """Builds each component once. All the data is checked before any weight is read.

        The task may give a default to any option that is not among the `settled` ones, if those are named.
        """
        self.options, self.group, self.log, self.stop = options, group, Log(), host.StopRequest()
        options.require("model_path", "dataset")
        objective, folder = objective_class(options), ModelFolder.from_options(options)
        self.data = validate(options, folder, today, "train", objective.supervision)
        self.data.require_usable(options.skip_bad_rows)
        require_rows_to_validate(options, self.data)
        if settled is not None:
            self.options = options = with_task_defaults(options, self.data.task, settled)
        if advice := blas.advice():
            console.warn(advice)

        budget.require_room_for_weights(options, folder)
        if inference:
            inference.start_again(options, today)
        self.inference = inference or InferenceModel(options, folder, today, resident=False)
        self.model, self.adapter = self.inference.model, self.inference.require_adapter()
        self.objective = objective(options, self.model, self.adapter, self.inference.scores)
        self.objective.prepare(options, self.data)
        self.loader = Loader(self.data.splits["train"], self.inference.features, options.workers)
        if options.freeze_image_tokens:
            freezing.require_possible(self.model, self.adapter.spec, self.loader.split.stats.rows)
        preflight.verify_forward(self.objective, self.adapter, self.loader)

        planner = Planner.measure(options, self.objective, self.adapter, self.loader, self.data, group)
        if recorded_plan is None and image_limit.is_needed(planner, self.loader, self.data):
            self.options = options = self.inference.limit_images(image_limit.AUTOMATIC_TOKENS)
            self.data = validate(options, folder, today, "train", objective.supervision)
            self.loader = Loader(self.data.splits["train"], self.inference.features, options.workers)
            planner = Planner.measure(options, self.objective, self.adapter, self.loader, self.data, group)
        self.memory = MemoryManager(planner, planner.choose(recorded_plan), self.log)

        stats, held_out = self.loader.split.stats, self.data.splits.get("validation")
        groups = stats.rows["group"] if options.group_by_image else None
        rows_per_update = self.memory.plan.batch_size * options.gradient_accumulation_steps
        self.sampler = Sampler(
            stats.rows["index"], stats.rows["tokens"], rows_per_update, options.seed, groups
        )
        self.total_steps = options.total_updates(self.sampler.updates_per_epoch)
        self.frozen_steps, self.prefixes = freezing.frozen_updates(options, self.total_steps), None
        if self.frozen_steps:
            self.prefixes = PrefixSource(
                self.loader.features, self.adapter.turned_off, planner.footprint.feature_bytes
            )
        self.optimizer = Optimizer.from_options(options, self.total_steps, self.adapter)
        compiles = planner.may_compile and (
            options.compile == "on"
            or repays_compiling(stats.rows, self.sampler, self.total_steps, self.frozen_steps > 0)
        )
        self.step = Step(
            self.memory,
            self.objective,
            self.adapter,
            compiles,
            self.optimizer,
            group,
            self.inference.stopwatch,
            options.seed,
        )
        self.state = State.start(self.adapter.installed, loss_scale.initial(self.model.precision.dtype_name))

        scorer = Scorer(self.objective, self.loader, group, self.memory)
        self.guard = Guard(self.model, self.step, self.loader.split.examples, self.log)
        self.divergence = DivergenceWatch(
            scorer, self.adapter, self.state.weights, self.sampler, options.learning_rate
        )
        self.validator = None
        if held_out:
            scorer = replace(scorer, loader=replace(self.loader, split=held_out))
            seen = self.data.seen_in_training("validation")
            longest = max(int(one.rows["supervised"].max()) for one in (stats, held_out.stats))
            limit = options.max_new_tokens
            limit = limit if objective.supervision.samples else min(limit, longest + longest // 2 + 4)
            self.validator = Validator(
                options, scorer, self.sampler.updates_per_epoch, seen, self.log, self.data.task, limit
            )

    @classmethod
    def of(cls, run: Run, inference: InferenceModel | None = None) -> "Trainer":
        return cls(run.options, run.group, run.today, run.recorded_plan, run.settled, inference)

    def load(self, run: Run) -> None:
        """Start the run's folder, or take up its latest checkpoint."""
        plan = self.memory.plan
        resolved = {"batch_size": plan.batch_size, "compile": "on" if self.step.compiles else "off"}
        current = manifest.describe(
            self.options, run.today, self.inference, self.data, resolved, self.group.size
        )
        current["plan"], self.memory.on_change = plan.to_json(), lambda plan: run.record(plan=plan.to_json())
        provenance = manifest.provenance(current, self.model, self.data)
        self.state = run.start(current, provenance, self.adapter, self.state, self.sampler.updates_per_epoch)
        self.adapter.install(self.state.weights)
        self.model.precision.promoted = frozenset(self.state.progress.promoted)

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
        self.adapter.install(state.weights)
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

    def updates(self) -> Generator[Update, None, None]:
        """Endless, from where the state stands."""
        position = self.state.progress.position
        frozen = max(self.frozen_steps - position, 0) if self.frozen_steps < self.total_steps else None
        first, rest = (
            islice(self.sampler.updates(position), frozen),
            self.sampler.updates(position + (frozen or 0)),
        )
        with closing(
            self.objective.updates(self.frozen_loader, first, self.own_batches, position)
        ) as updates:
            # Not to its end, which would stop its workers while its last update is still waiting.
            yield from islice(updates, frozen)
            yield from self.objective.updates(self.loader, rest, self.own_batches, position + (frozen or 0))

    @property
    def frozen_loader(self) -> Loader:
        """The same as `loader`, unless the run freezes image tokens."""
        return replace(self.loader, prefixes=self.prefixes)

    @property
    def frozen_work(self) -> float | None:
        return freezing.work_left(self.model, self.adapter.spec, self.loader)

    def describe_plan(self) -> str:
        plan = self.memory.plan
        saving = freezing.describe(self.frozen_work, plan.strategy, self.frozen_steps, self.total_steps)
        return plan.describe(self.group.size) + saving

    def own_batches(self, rows: list[int]) -> list[list[int]]:
        return self.group.own_batches(rows, self.memory.plan.batch_size)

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
        size = f"{self.state.weights.size:,} weights on {console.plural(len(self.sampler.rows), 'row')}"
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

    def check_first_batch(self) -> None:
        preflight.warn_of_untrained_tokens(self.model, self.loader.split, self.log)
        rows = next(self.sampler.updates())[: self.memory.rows_at_once * self.group.size]
        preflight.promote_inexact_blocks(self.objective, self.loader, self.group, rows, self.log)

    def _checkpoint(self, run: Run, update_seconds: float = 0.0) -> None:
        """Save if it is time to, and stop if a signal asked for that."""
        counters = self.state.progress
        if self._is_finished and not self._will_validate:
            return
        if number := max(self.group.gather(self.stop.number or 0)):
            run.save(self.state)
            self.log.record("interrupted")
            raise Interrupted(number, f"Saved step {counters.step}; --resume continues from it.")
        is_due = counters.step % self.options.save_every == 0 and not self._will_validate
        if (is_due or run.is_overdue(update_seconds)) and counters.is_sound:
            run.save(self.state)

    def _compare_with_frozen(self) -> None:
        weights, step = self.state.adapter_weights()
        if self.prefixes and step <= self.frozen_steps:
            scorer = self.validator.scorer if self.validator else self.divergence.scorer
            rows = _COMPARED_ROWS if self.validator else self.memory.plan.batch_size
            with self.adapter.using(weights):
                freezing.compare(scorer, self.prefixes, rows, self.log)

    def _keep_last_good(self, run: Run, message: str) -> str:
        self.log.record("diverged", message=message)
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
        console.note(f"Saved the adapter of step {step} to {run.path}.")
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
