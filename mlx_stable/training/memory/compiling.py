"""Whether to compile the step. It pays on a GPU, for a long run that keeps to few shapes."""

from itertools import islice

import numpy as np

from mlx_stable.adapters import targets
from mlx_stable.adapters.lora import LoraSpec
from mlx_stable.errors import InputError
from mlx_stable.models.base import Model
from mlx_stable.models.precision import on_cpu
from mlx_stable.processing.batch import TARGET_STEP, round_up
from mlx_stable.processing.sampler import Sampler
from mlx_stable.training.memory.backward import MAX_COMPILED_SHAPES

_STEPS_THAT_REPAY_COMPILING = 50
_SAMPLED_UPDATES = 500


def may_compile(choice: str, model: Model, spec: LoraSpec) -> bool:
    # A compiled step is handed its embeddings and image features, so no gradient would reach behind them.
    reaches_inputs = targets.reaches_images(model, spec) or any("embed_tokens" in name for name in spec.whole)
    if choice == "on":
        model.require("--compile on")
        if reaches_inputs:
            raise InputError("--compile on needs a frozen tower, projector and embedding. Leave it out.")
    is_possible = "--compile on" not in model.unsupported and not reaches_inputs
    return choice == "on" or (choice == "auto" and is_possible and not on_cpu())


def repays_compiling(rows: np.ndarray, sampler: Sampler, steps: int, frozen: bool) -> bool:
    updates = (rows[np.searchsorted(rows["index"], update)] for update in sampler.updates())
    shapes = {
        (
            len(own),
            round_up(int(own["tokens"].max())),
            round_up(int(own["supervised"].sum()), TARGET_STEP),
            int(own["prefix"].max()) if frozen else 0,
        )
        for own in islice(updates, min(steps, _SAMPLED_UPDATES))
    }
    # Half of the room, since packing gives a shape variants that only the rows' tokens show.
    return steps >= _STEPS_THAT_REPAY_COMPILING and len(shapes) <= MAX_COMPILED_SHAPES // 2
