"""Greedy answers through the training forward, so that scoring sees images exactly as training did."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_stable.models.base import Model
from mlx_stable.models.layout import GrowingLayout
from mlx_stable.processing.batch import Batch
from mlx_stable.processing.tokens import RowTokenizer


def generate(model: Model, tokenizer: RowTokenizer, batch: Batch, max_new_tokens: int) -> str:
    """The model's own version of the last answer of a one-row batch."""
    source = replace(batch.rows[0], rejected=None)
    start = source.answer_starts[-1]
    asked = replace(source, images=tuple(placed for placed in source.images if placed.end <= start))
    (row,) = replace(batch, rows=[asked]).encode(model, [start])
    # Some processors give an array with an entry for each token, which has to grow with the answer.
    by_token = {
        name: value for name, value in row.extras.items() if value.shape == (1, len(source.token_ids))
    }
    row.token_ids, layout = row.token_ids[:start], GrowingLayout()
    for length in range(start, start + max_new_tokens):
        row.extras = row.extras | {
            name: v[:, np.minimum(range(length), start)] for name, v in by_token.items()
        }
        layout.grow_to(length)
        inputs = model.prepare([row], np.arange(length, dtype=np.int32)[None], None)
        token = model.project(model.hidden_states(inputs, mx.array([-1]), layout=layout)).argmax()
        mx.eval(token, *layout.remembered)
        if int(token) in tokenizer.stop_ids:
            break
        row.token_ids = np.append(row.token_ids, np.int32(int(token)))
    return tokenizer.decode(row.token_ids[start:]).strip()
