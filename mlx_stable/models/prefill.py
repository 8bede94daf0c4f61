"""Reading prompts together, and scoring several continuations of each in one pass."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_stable.models import autograd
from mlx_stable.models.base import EncodedSequence, Model
from mlx_stable.models.layout import WORTH_PACKING, pack_rows
from mlx_stable.models.log_probs import target_log_probs
from mlx_stable.models.past import Past, as_inputs, is_by_token, layout_of

BRANCH_TOKENS = 128
"""A pass over a prompt's continuations may hold this many tokens, or as many as the prompt has."""

Continuations = Sequence[Sequence[Sequence[int]]]
"""For each prompt, the tokens of some answers. An answer has at least two."""


@autograd.no_grad()
def prefill(
    model: Model,
    rows: list[EncodedSequence],
    marks: list[np.ndarray] | None = None,
    before: Past | None = None,
) -> tuple[mx.array, list[Past]]:
    """Each row's last final state, and its `Past`. Both are lazy.

    Rows that begin with equal `marks` compute that beginning once. Rows of text may all go on from `before`.
    """
    lengths = np.array([len(row.token_ids) for row in rows])
    sources, cells = np.arange(len(rows) * lengths.max(), dtype=np.int32).reshape(len(rows), -1), None
    if marks and len((packed := _pack(marks, (lengths - 1).tolist()))[1]) <= WORTH_PACKING * sources.size:
        sources, cells = packed
    inputs = model.prepare(rows, sources, cells) | (as_inputs([before] * len(rows)) if before else {})
    layout = layout_of(inputs)
    layout.present = present = dict(layout.past)
    layout.row_lengths = mx.array(lengths) if lengths.min() < lengths.max() else None
    hidden = model.hidden_states(inputs, mx.array(sources[np.arange(len(rows)), lengths - 1]), layout=layout)
    pasts, before = [], before or Past({}, 0, 0)
    for number, row in enumerate(rows):
        length = before.length + len(row.token_ids)
        own = {
            name: array[number : number + 1, :, : length if is_by_token(name) else None]
            for name, array in present.items()
        }
        pasts.append(Past(own, length, before.position + model.positions_taken(row)))
    return hidden, pasts


def most_branches(pasts: Sequence[Past], tokens: int) -> int:
    """How many continuations of this many tokens each past may have in one pass."""
    room = max(BRANCH_TOKENS, *(past.length for past in pasts))
    return max(room // max(tokens, pasts[0].least_branch_tokens), 1)


def log_probs_after(model: Model, pasts: Sequence[Past], continuations: Continuations) -> list[list[float]]:
    """The log-probability of each continuation's tokens after its first. Shared beginnings run once."""
    branches = max(map(len, continuations))
    # A past with fewer continuations repeats its first, which packing makes free.
    answers = [np.array(one) for own in continuations for one in (*own, *[own[0]] * (branches - len(own)))]
    marks = [answer[:-1] + (number // branches << 32) for number, answer in enumerate(answers)]
    sources, cells = _pack(marks, [len(own) for own in marks])
    # Each token that the pass computes gets a row of targets: the tokens that follow it in any answer.
    positions = np.concatenate([line[: len(own)] for line, own in zip(sources, marks, strict=True)])
    steps = np.stack([positions, np.concatenate([answer[1:] for answer in answers])])
    (owners, following), places = np.unique(steps, axis=1, return_inverse=True)
    columns = np.arange(len(owners)) - np.searchsorted(owners, owners)
    targets = np.zeros((len(cells), columns.max() + 1), np.int32)
    targets[owners, columns] = following
    rows = [EncodedSequence(answer[:-1]) for answer in answers]
    log_probs = np.array(_score(model, rows, pasts, sources, cells, targets), np.float64)[owners, columns]
    starts = np.cumsum([0, *map(len, marks[:-1])])
    sums = np.add.reduceat(log_probs[places.ravel()], starts).reshape(-1, branches)
    return [line[: len(own)].tolist() for line, own in zip(sums, continuations, strict=True)]


@autograd.no_grad()
def _score(
    model: Model,
    rows: list[EncodedSequence],
    pasts: Sequence[Past],
    sources: np.ndarray,
    cells: np.ndarray,
    targets: np.ndarray,
) -> mx.array:
    hidden = model.hidden_states(model.prepare(rows, sources, cells) | as_inputs(pasts))
    return model.weights.run(
        model.output_modules, partial(target_log_probs, model, hidden, mx.array(targets))
    )


def _pack(marks: list[np.ndarray], most_shared: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Padding repeats the row's own last token, since a NaN from another row would pass through the mask."""
    lengths = np.array([[len(own)] for own in marks])
    sources, cells = pack_rows(marks, most_shared, int(lengths.max()))
    return np.take_along_axis(sources, np.minimum(np.arange(lengths.max()), lengths - 1), axis=1), cells
