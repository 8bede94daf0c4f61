"""Tests a model's own forward pass before step 1, since we have not proven it against transformers."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_stable import console
from mlx_stable.adapters.lora import Adapter
from mlx_stable.errors import InputError
from mlx_stable.models.base import Row
from mlx_stable.models.general import General, blaming_mlx_vlm
from mlx_stable.training.gradients import Gradients
from mlx_stable.training.workbench import Workbench

_SAME = 0.002
_SAME_IN_A_BATCH = 0.05
"""Fractions of the logits' spread. A batch takes other kernels, which round differently."""


def put_on_trial(bench: Workbench, model: General, adapter: Adapter) -> bool:
    """Refuses a model that cannot be trained correctly. Returns whether its rows may share a batch."""
    rows = bench.data.surveys["train"].rows
    simplest = rows[np.lexsort((rows["tokens"], rows["images"] == 0))[0]]
    batch = bench.loader("train").load([int(simplest["index"])])
    row = Row(batch.rows[0].token_ids, extras=batch.rows[0].extras)
    with model.precision.widened(), blaming_mlx_vlm("run this model"):
        logits = _logits(model, row)
        if not np.isfinite(logits).all():
            raise _refusal("gives non-finite logits")
        ending = row.token_ids.copy()
        ending[-1] = ending[-2] if ending[-2] != ending[-1] else ending[-1] // 2
        if _differs(_logits(model, replace(row, token_ids=ending))[:-1], logits[:-1], _SAME):
            raise _refusal(
                "lets a later token change earlier logits, so it would learn by reading the answer"
            )
        other = replace(row, extras={name: _other_image(value) for name, value in row.extras.items()})
        if simplest["images"] and np.array_equal(_logits(model, other), logits):
            raise _refusal("gives the same logits whatever the image is")
        model.batches_rows = _batches_correctly(model, row, other, logits)
        if _differs(_logits(model, row), logits, _SAME):
            raise _refusal("keeps state between calls")
        totals = Gradients(bench.forward, adapter)(adapter.installed, batch, 1.0, 1.0, mx.random.key(0))
        for name, gradient in adapter.split(totals["gradient"]).items():
            if name.endswith(".lora_b") and not gradient.any():
                raise _refusal(f"passes no gradient to {name.removesuffix('.lora_b')} (see --target-modules)")
    console.note(
        "This model trains through mlx-vlm's own forward pass, which passed the checks before step 1. "
        "Off: MLX preprocessing, the feature cache, logits at supervised positions only, shared prefixes, "
        "the float32 residual stream, gradient checkpointing and compiling."
        + ("" if model.batches_rows else " It is wrong on a padded batch, so rows run singly and accumulate.")
    )
    return model.batches_rows


def _batches_correctly(model: General, row: Row, other: Row, logits: np.ndarray) -> bool:
    has_arrays_by_token = any(value.shape == (1, len(row.token_ids)) for value in row.extras.values())
    shorter = other if has_arrays_by_token else replace(other, token_ids=other.token_ids[:-1])
    alone = np.concatenate([_logits(model, shorter), logits])
    try:
        return not _differs(_logits(model, shorter, row), alone, _SAME_IN_A_BATCH)
    except InputError:
        return False


def _logits(model: General, *rows: Row) -> np.ndarray:
    with blaming_mlx_vlm("run this model"):
        return np.array(model.row_logits(list(rows)))


def _other_image(value: np.ndarray) -> np.ndarray:
    return 1 - value if value.dtype.kind == "f" and value.ndim > 1 and value.size > 256 else value


def _differs(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    return not np.abs(first - second).max() <= tolerance * second.std()


def _refusal(fault: str) -> InputError:
    return InputError(f"mlx-vlm's forward pass for this model {fault}. Choose a family in docs/models.md.")
