"""Builds the parts of a training run from its options. `Trainer` runs them."""

from collections.abc import Collection, Generator
from contextlib import closing
from dataclasses import replace
from datetime import date
from itertools import islice
from typing import Any

from mlx_stable import blas, console
from mlx_stable.config import Options
from mlx_stable.inference.model import InferenceModel
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing.earlier_run import answer_limit, limit_for
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.prefixes import PrefixSource
from mlx_stable.processing.sampler import Sampler
from mlx_stable.processing.validate import validate
from mlx_stable.training import freezing, host
from mlx_stable.training.callbacks import Log
from mlx_stable.training.checkpointing.state import State
from mlx_stable.training.defaults import with_defaults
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
from mlx_stable.training.validation import Validator, require_rows_to_validate
from mlx_stable.training.whole_step import WholeStep


class Components:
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
            self.options = options = with_defaults(options, self.data.task, folder.family, settled)
        longest = self.data.splits["train"].stats.longest_answer
        self.answer_limit = max(
            limit_for(longest), answer_limit(replace(options, max_new_tokens=None), folder)
        )
        """For whoever uses the adapter without --max-new-tokens."""
        if objective.supervision.samples:
            self.answer_limit = max(self.answer_limit, options.answer_limit)
        limit = options.answer_limit if objective.supervision.samples else self.answer_limit
        self.options = options = replace(options, max_new_tokens=options.max_new_tokens or limit)
        if options.full_fine_tuning:
            folder.family.require("--full-fine-tuning")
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
            self.inference.limit_images(image_limit.AUTOMATIC_TOKENS)
            self.options = options = replace(options, max_image_tokens=image_limit.AUTOMATIC_TOKENS)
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
        self.step = (WholeStep if options.full_fine_tuning else Step)(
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
            limit = options.answer_limit
            limit = limit if objective.supervision.samples else min(limit, longest + longest // 2 + 4)
            self.validator = Validator(
                options, scorer, self.sampler.updates_per_epoch, seen, self.log, self.data.task, limit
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
        if self.objective.supervision.samples:  # Such an objective refuses the flag.
            return None
        return freezing.work_left(self.model, self.adapter.spec, self.loader)

    def describe_plan(self) -> str:
        plan = self.memory.plan
        saving = freezing.describe(self.frozen_work, plan.strategy, self.frozen_steps, self.total_steps)
        return plan.describe(self.group.size) + saving

    def own_batches(self, rows: list[int]) -> list[list[int]]:
        return self.group.own_batches(rows, self.memory.plan.batch_size)

    def check_first_batch(self) -> None:
        preflight.warn_of_untrained_tokens(self.model, self.loader.split, self.log)
        rows = next(self.sampler.updates())[: self.memory.rows_at_once * self.group.size]
        preflight.promote_inexact_blocks(self.objective, self.loader, self.group, rows, self.log)
