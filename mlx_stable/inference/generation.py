"""Answers through the training forward, so that scoring sees images exactly as training did."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from mlx_stable.inference.decoding import Prompt, decoding_for
from mlx_stable.inference.sampling import Sampling
from mlx_stable.models.base import Model

GREEDY = Sampling()


@dataclass
class Completion:
    number: int
    """Its prompt's."""
    max_new_tokens: int
    token_ids: list[int] = field(default_factory=list)
    """Without the token that ended it."""


def generate(
    model: Model,
    prompts: Iterable[Prompt],
    stop_ids: Container[int],
    rows_at_once: int,
    sampling: Sampling = GREEDY,
) -> Iterator[Completion]:
    """In the order in which they finish. A finished row's place goes to the next prompt."""
    waiting, decoding = iter(prompts), decoding_for(model, rows_at_once)

    def admit(slot: int, tokens: mx.array) -> Completion | None:
        if (prompt := next(waiting, None)) is None:
            return None
        tokens[slot : slot + 1] = sampling.choose(decoding.start(slot, prompt), [(prompt.number, 0)])
        return Completion(prompt.number, prompt.max_new_tokens)

    tokens = mx.zeros(rows_at_once, mx.int32)
    slots = [admit(slot, tokens) for slot in range(rows_at_once)]
    while rows := [row for row in slots if row]:
        if len(rows) < len(slots):
            decoding.keep(taken := [slot for slot, row in enumerate(slots) if row])
            tokens = tokens[mx.array(taken)]
        mx.async_eval(tokens)
        following = mx.zeros_like(tokens)
        if any(len(row.token_ids) + 1 < row.max_new_tokens for row in rows):
            # Queued before these tokens are read, so that the device never waits for Python.
            places = [(row.number, len(row.token_ids) + 1) for row in rows]
            mx.async_eval(following := sampling.choose(decoding.step(tokens), places))
        slots = list(rows)
        for slot, (row, token) in enumerate(zip(rows, np.array(tokens).tolist(), strict=True)):
            if token not in stop_ids:
                row.token_ids.append(token)
            if token in stop_ids or len(row.token_ids) == row.max_new_tokens:
                yield row
                slots[slot] = admit(slot, following)
        tokens = following
