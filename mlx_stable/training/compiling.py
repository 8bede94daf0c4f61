"""Whether to compile the step. Compiling pays on a GPU, for a long run with few batch shapes."""

from itertools import islice

import numpy as np

from mlx_stable.adapters.base import Trainable
from mlx_stable.core.errors import InputError
from mlx_stable.models.precision import on_cpu
from mlx_stable.processing.batch import TARGET_STEP, round_up
from mlx_stable.processing.sampler import Sampler
from mlx_stable.training.backward import MAX_COMPILED_SHAPES
from mlx_stable.training.objectives.base import Objective

_STEPS_THAT_REPAY_COMPILING = 50
_SAMPLED_UPDATES = 500


def may_compile(choice: str, objective: Objective, adapter: Trainable) -> bool:
    # A compiled step is handed its embeddings and image features, so no gradient would reach behind them.
    reaches_inputs = adapter.reaches_images or any("embed_tokens" in name for name in adapter.shapes)
    if choice == "on" and reaches_inputs:
        raise InputError("--compile on needs a frozen tower, projector and embedding. Leave it out.")
    is_ruled_out = adapter.model.is_fallback or adapter.is_updated_in_place or objective.answers_per_row
    return choice == "on" or (choice == "auto" and not (reaches_inputs or is_ruled_out or on_cpu()))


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
    # Allow half the trace cache: one batch shape can need several traces.
    return steps >= _STEPS_THAT_REPAY_COMPILING and len(shapes) <= MAX_COMPILED_SHAPES // 2
