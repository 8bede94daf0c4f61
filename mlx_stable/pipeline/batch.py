"""Tokenized rows and their features -> the arrays of one forward pass."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_stable.models.base import Model, Row
from mlx_stable.models.decoder import Inputs
from mlx_stable.pipeline.tokens import TokenizedRow

_WORTH_PACKING = 0.97
"""Packing adds gathers around attention, so it has to remove at least this much of the grid."""


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    """The model's inputs, plus `predictors`, `targets` and `target_weights` for each supervised token."""
    examples: int
    supervised_tokens: int
    input_tokens: int


def round_up(size: int) -> int:
    """The next of eight sizes an octave, which bounds the number of shapes at 12.5% padding."""
    step = max(1 << max(size.bit_length() - 4, 0), 8)
    return -(-size // step) * step


def collate(
    model: Model, rows: list[TokenizedRow], features: list[list[mx.array]], bucket: bool = False
) -> Batch:
    """With `bucket`, sizes are padded to a bounded set of shapes, for a compiled step."""
    fit = round_up if bucket else int
    scored = [np.flatnonzero(row.supervised) for row in rows]
    # Whatever follows the last supervised token cannot affect the loss.
    lengths = [
        max([int(at[-1]) if len(at) else 1, *(image.end for image in row.images)])
        for row, at in zip(rows, scored, strict=True)
    ]
    sources, cells = _pack(model, rows, scored, lengths, fit(max(lengths)))
    packed = None
    if fit(len(cells)) <= _WORTH_PACKING * sources.size:
        packed = _pad(cells, fit(len(cells)))
    else:
        sources = np.arange(sources.size, dtype=np.int32).reshape(sources.shape)
    sequences = [
        Row(row.token_ids[:length], own, [image.plan for image in row.images])
        for row, own, length in zip(rows, features, lengths, strict=True)
    ]
    inputs = model.prepare(sequences, sources, packed)
    targets = np.concatenate([row.token_ids[at] for row, at in zip(rows, scored, strict=True)])
    predictors = np.concatenate([line[at - 1] for line, at in zip(sources, scored, strict=True)])
    size = fit(max(len(targets), 1))
    inputs["predictors"] = mx.array(_pad(predictors, size))
    inputs["targets"] = mx.array(_pad(targets, size))
    inputs["target_weights"] = mx.array(_pad(np.ones(len(targets), np.float32), size))
    return Batch(inputs, len(rows), len(targets), sum(len(row.token_ids) for row in rows))


def _pad(values: np.ndarray, size: int) -> np.ndarray:
    return np.pad(values, (0, size - len(values)))


def _pack(
    model: Model, rows: list[TokenizedRow], scored: list[np.ndarray], lengths: list[int], width: int
) -> tuple[np.ndarray, np.ndarray]:
    """`TokenLayout`'s sources and cells. A row reuses the longest prefix that an earlier row has computed."""
    # A position that predicts a target is never shared, so no two targets add into one gradient.
    prefixes = [
        _identities(model, row)[: at[0] - 1 if len(at) else 0] for row, at in zip(rows, scored, strict=True)
    ]
    sources = np.full((len(rows), width), -1, np.int32)
    cells: list[int] = []
    for index, length in enumerate(lengths):
        matches = [(_common_length(prefixes[index], prefixes[other]), other) for other in range(index)]
        shared, other = max(matches, default=(0, 0))
        sources[index, :shared] = sources[other, :shared]
        sources[index, shared:length] = np.arange(len(cells), len(cells) + length - shared)
        cells += range(index * width + shared, index * width + length)
    return sources, np.array(cells, np.int32)


def _identities(model: Model, row: TokenizedRow) -> np.ndarray:
    """Token ids, altered from where each image starts to matter, so that equal prefixes have equal states."""
    identities = row.token_ids.astype(np.int64)
    for number, placed in enumerate(row.images):
        start = 0 if model.images_reach_earlier_tokens else placed.start
        identities[start : start + 1] ^= hash((number, placed.start, placed.image.digest))
    return identities


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
