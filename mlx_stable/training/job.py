"""Puts together what a run needs from its options. Training and the probe share it."""

import math
from dataclasses import dataclass
from datetime import date

import numpy as np

from mlx_stable import blas, console
from mlx_stable.adapters.lora import Adapter, LoraSpec
from mlx_stable.config import DEFAULT_EPOCHS, Options
from mlx_stable.models.base import Model
from mlx_stable.models.folder import ModelFolder
from mlx_stable.models.loading import load_weights
from mlx_stable.models.precision import on_cpu
from mlx_stable.pipeline.feature_cache import FeatureCache
from mlx_stable.pipeline.features import FeatureSource
from mlx_stable.pipeline.loader import Loader
from mlx_stable.pipeline.order import Order
from mlx_stable.pipeline.split import Split
from mlx_stable.pipeline.stopwatch import Stopwatch
from mlx_stable.pipeline.vetting import VettedData, vet
from mlx_stable.training import memory
from mlx_stable.training.cost import StepCost
from mlx_stable.training.gradients import Gradients
from mlx_stable.training.objectives import Supervised
from mlx_stable.training.optimizer import Optimizer, Parameters
from mlx_stable.training.state import Progress, State
from mlx_stable.training.step import Step

INITIAL_LOSS_SCALE = 2.0**12
_STEPS_THAT_REPAY_COMPILING = 50


@dataclass
class Job:
    options: Options
    folder: ModelFolder
    data: VettedData
    model: Model
    adapter: Adapter
    cost: StepCost
    plan: memory.Plan
    order: Order
    loader: Loader
    step: Step

    @classmethod
    def prepare(cls, options: Options, today: date) -> "Job":
        """All the data is checked before any weight is loaded, so problems show in the first seconds."""
        options.require("model_path", "dataset")
        folder = ModelFolder.open(str(options.model_path))
        data = vet(options, folder, today)
        data.require_usable(options.skip_bad_rows)
        if advice := blas.advice():
            console.warn(advice)
        memory.require_room_for_weights(
            options, sum(file.stat().st_size for file in folder.weight_files) // 2
        )
        model = load_weights(folder, options.dtype)
        scale = options.lora_alpha / options.lora_rank
        adapter = Adapter(
            model.module,
            LoraSpec(options.lora_rank, scale, options.lora_dropout, tuple(model.adapter_targets())),
        )

        rows = data.surveys["train"].rows
        cost = _worst_case(model, adapter, data)
        plan = memory.plan(options, cost, len(rows))
        groups = rows["group"] if options.group_by_image else None
        order = Order(
            rows["index"],
            rows["tokens"],
            plan.batch_size * options.gradient_accumulation_steps,
            options.seed,
            groups,
        )
        total = options.steps or math.ceil((options.epochs or DEFAULT_EPOCHS) * order.updates_per_epoch)
        compiled = options.compile == "on" or (
            options.compile == "auto" and not on_cpu() and total >= _STEPS_THAT_REPAY_COMPILING
        )

        stopwatch = Stopwatch()
        loader = make_loader(options, folder, model, data, "train", stopwatch)
        loader.bucket = compiled
        optimizer = Optimizer(
            options.learning_rate,
            options.lr_schedule,
            options.warmup,
            total,
            options.weight_decay,
            options.max_grad_norm,
        )
        step = Step(
            Gradients(model, adapter, Supervised(), plan.recompute, compiled),
            optimizer,
            stopwatch,
            options.seed,
        )
        return cls(options, folder, data, model, adapter, cost, plan, order, loader, step)

    @property
    def total_steps(self) -> int:
        return self.step.optimizer.total_steps

    @property
    def scales_loss(self) -> bool:
        return self.model.precision.dtype_name == "float16"

    def initial_state(self) -> State:
        weights = self.adapter.initial_weights(self.options.seed)
        self.adapter.install(weights)
        return State(
            Parameters.start(weights),
            Progress(loss_scale=INITIAL_LOSS_SCALE if self.scales_loss else 1.0),
            weights,
        )


def make_loader(
    options: Options, folder: ModelFolder, model: Model, data: VettedData, role: str, stopwatch: Stopwatch
) -> Loader:
    assert data.tokenizer is not None
    cache = (
        None
        if options.no_feature_cache
        else FeatureCache(options.cache_path / "features", options.cache_size_gb * 1e9)
    )
    features = FeatureSource(model, data.tokenizer.recipe, cache, folder.fingerprint, stopwatch)
    return Loader(
        Split(data.examples[role], data.images, data.tokenizer), features, stopwatch, options.workers
    )


def _worst_case(model: Model, adapter: Adapter, data: VettedData) -> StepCost:
    assert data.tokenizer is not None
    rows = data.surveys["train"].rows
    sizes = np.unique(data.surveys["train"].images[["height", "width"]]).tolist()
    towers = [model.tower_work(data.tokenizer.recipe.plan(size)) for size in sizes]
    largest = max(towers, key=lambda tower: tower.sequences * tower.tokens, default=None)
    return StepCost(
        model, adapter, *(int(rows[name].max()) for name in ("tokens", "supervised", "images")), largest
    )
