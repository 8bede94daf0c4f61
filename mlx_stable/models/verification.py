"""Tests mlx-vlm's own forward pass before step 1, for a model that has no family of ours."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mlx_stable.core.errors import InputError
from mlx_stable.models.base import EncodedSequence, Model

_SAME = 0.002
_SAME_IN_A_BATCH = 0.05
"""Fractions of the logits' spread. A batch takes other kernels, which round differently."""


def verify_forward(
    model: Model, row: EncodedSequence, gradients: Callable[[], dict[str, np.ndarray]]
) -> bool:
    """Refuses a model that cannot be trained correctly. Returns whether its rows may share a batch."""
    logits = _logits(model, row)
    if not np.isfinite(logits).all():
        raise _refusal("gives non-finite logits")
    ending = row.token_ids.copy()
    ending[-1] = ending[-2] if ending[-2] != ending[-1] else ending[-1] // 2
    if _differs(_logits(model, replace(row, token_ids=ending))[:-1], logits[:-1], _SAME):
        raise _refusal("lets a later token change earlier logits, so it would learn by reading the answer")
    other = replace(row, extras={name: _other_image(value) for name, value in row.extras.items()})
    if row.plans and np.array_equal(_logits(model, other), logits):
        raise _refusal("gives the same logits whatever the image is")
    batches_rows = _batches_correctly(model, row, other, logits)
    if _differs(_logits(model, row), logits, _SAME):
        raise _refusal("keeps state between calls")
    for name, gradient in gradients().items():
        if name.endswith(".lora_b") and not gradient.any():
            raise _refusal(f"passes no gradient to {name.removesuffix('.lora_b')} (see --target-modules)")
    return batches_rows


def _batches_correctly(
    model: Model, row: EncodedSequence, other: EncodedSequence, logits: np.ndarray
) -> bool:
    has_arrays_by_token = any(value.shape == (1, len(row.token_ids)) for value in row.extras.values())
    shorter = other if has_arrays_by_token else replace(other, token_ids=other.token_ids[:-1])
    alone = np.concatenate([_logits(model, shorter), logits])
    try:
        return not _differs(_logits(model, shorter, row), alone, _SAME_IN_A_BATCH)
    except InputError:
        return False


def _logits(model: Model, *rows: EncodedSequence) -> np.ndarray:
    return np.array(model.row_logits(list(rows)))


def _other_image(value: np.ndarray) -> np.ndarray:
    return 1 - value if value.dtype.kind == "f" and value.ndim > 1 and value.size > 256 else value


def _differs(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    return not np.abs(first - second).max() <= tolerance * second.std()


def _refusal(fault: str) -> InputError:
    return InputError(f"mlx-vlm's forward pass for this model {fault}. Choose a family in docs/models.md.")
