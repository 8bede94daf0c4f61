"""Plans a run on a workbench. Training and the probe share it."""

import math
from dataclasses import dataclass, replace
from datetime import date
from itertools import islice

import numpy as np

from mlx_stable.adapters.lora import Adapter
from mlx_stable.config import DEFAULT_EPOCHS, Options
from mlx_stable.errors import InputError
from mlx_stable.models.base import Model
from mlx_stable.models.general import General
from mlx_stable.models.precision import on_cpu
from mlx_stable.pipeline.batch import TARGET_STEP, round_up
from mlx_stable.pipeline.loader import Loader
from mlx_stable.pipeline.order import Order
from mlx_stable.training import memory
from mlx_stable.training.cost import StepCost
from mlx_stable.training.gradients import MAX_COMPILED_SHAPES, Gradients
from mlx_stable.training.optimizer import Optimizer, Parameters
from mlx_stable.training.ranks import Ranks
from mlx_stable.training.state import Progress, State
from mlx_stable.training.step import Step
from mlx_stable.training.trial import put_on_trial
from mlx_stable.training.workbench import Workbench

INITIAL_LOSS_SCALE = 2.0**12
_STEPS_THAT_REPAY_COMPILING = 50
_SAMPLED_UPDATES = 500


@dataclass
class Job:
    bench: Workbench
    adapter: Adapter
    cost: StepCost
    plan: memory.Plan
    order: Order
    loader: Loader
    step: Step

    @classmethod
    def prepare(cls, options: Options, today: date, ranks: Ranks) -> "Job":
        bench = Workbench.prepare(options, today)
        model, adapter, survey = bench.model, bench.forward.adapter, bench.data.surveys["train"]
        assert adapter is not None
        wants_samples = options.samples not in (0, Options.samples)
        if "validation" not in bench.data.surveys and (
            options.early_stopping or options.validate_every or wants_samples
        ):
            raise InputError(
                "--early-stopping, --validate-every and --samples need validation data. "
                "Give --validation-dataset or --validation-fraction."
            )
        one_row_at_a_time = isinstance(model, General) and not put_on_trial(bench, model, adapter)
        cost = _worst_case(bench, adapter)
        plan = memory.plan(options, cost, len(survey.rows), ranks, one_row_at_a_time)
        order = Order(
            survey.rows["index"],
            survey.rows["tokens"],
            plan.batch_size * options.gradient_accumulation_steps,
            options.seed,
            survey.rows["group"] if options.group_by_image else None,
        )
        total = total_updates(options.steps, options.epochs, order)
        optimizer = Optimizer(
            options.learning_rate,
            options.lr_schedule,
            options.warmup,
            total,
            options.weight_decay,
            options.max_grad_norm,
        )
        if options.lora_plus_ratio != 1:
            optimizer = replace(optimizer, rate_multipliers=adapter.rate_multipliers(options.lora_plus_ratio))
        gradients = Gradients(
            bench.forward, adapter, plan.recompute, _should_compile(bench, adapter, order, total)
        )
        step = Step(gradients, optimizer, survey, ranks, bench.stopwatch, options.seed)
        return cls(bench, adapter, cost, plan, order, bench.loader("train"), step)

    @property
    def options(self) -> Options:
        return self.bench.options

    @property
    def model(self) -> Model:
        return self.bench.model

    @property
    def ranks(self) -> Ranks:
        return self.step.ranks

    @property
    def total_steps(self) -> int:
        return self.step.optimizer.total_steps

    @property
    def scales_loss(self) -> bool:
        return self.model.precision.dtype_name == "float16"

    def batches(self, rows: list[int]) -> list[list[int]]:
        """This rank's part of an update."""
        return self.ranks.batches(rows, self.plan.rows_at_once)

    def initial_state(self) -> State:
        weights = self.bench.start_weights
        assert weights is not None
        progress = Progress(loss_scale=INITIAL_LOSS_SCALE if self.scales_loss else 1.0)
        return State(Parameters.start(weights), progress, weights, weights)


def total_updates(steps: int | None, epochs: float | None, order: Order) -> int:
    return steps or math.ceil((epochs or DEFAULT_EPOCHS) * order.updates_per_epoch)


def _should_compile(bench: Workbench, adapter: Adapter, order: Order, steps: int) -> bool:
    possible = bench.model.has_fast_paths and bench.features.encodes
    # A compiled step is handed its embeddings, so no gradient would reach them.
    possible &= not any("embed_tokens" in name for name in adapter.spec.whole)
    if bench.options.compile == "on" and not possible:
        raise InputError(
            "--compile on needs a family in docs/models.md, and a frozen tower, projector and embedding."
        )
    if bench.options.compile != "auto":
        return bench.options.compile == "on"
    return possible and not on_cpu() and repays_compiling(bench.data.surveys["train"].rows, order, steps)


def repays_compiling(rows: np.ndarray, order: Order, steps: int) -> bool:
    """Whether the run keeps to few shapes. Otherwise it would trace them again and again."""
    updates = (rows[np.searchsorted(rows["index"], update)] for update in order.updates())
    shapes = {
        (len(own), round_up(int(own["tokens"].max())), round_up(int(own["supervised"].sum()), TARGET_STEP))
        for own in islice(updates, min(steps, _SAMPLED_UPDATES))
    }
    # Half of the room, since packing gives a shape variants that only the rows' tokens show.
    return steps >= _STEPS_THAT_REPAY_COMPILING and len(shapes) <= MAX_COMPILED_SHAPES // 2


def _worst_case(bench: Workbench, adapter: Adapter) -> StepCost:
    surveys, recipe = bench.data.surveys.values(), bench.tokenizer.recipe
    sizes = np.unique(np.concatenate([found.images for found in surveys])[["height", "width"]]).tolist()
    towers = filter(None, (bench.model.tower_work(recipe.plan(size)) for size in sizes if recipe))
    largest = max(towers, key=lambda tower: tower.sequences * tower.tokens, default=None)
    # Validation rows keep no activations, so only their images count.
    rows = bench.data.surveys["train"].rows
    tokens, supervised, images = (int(rows[name].max()) for name in ("tokens", "supervised", "images"))
    sequences = 1 if bench.options.objective == "sft" else 2
    return StepCost(bench.model, adapter, tokens, supervised, images, largest, sequences)
