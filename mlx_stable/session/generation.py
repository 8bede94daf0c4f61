"""Generates with training's forward pass, so that scoring sees images exactly as training did."""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

import mlx.core as mx
import numpy as np

from mlx_stable.models.base import Model
from mlx_stable.session.choices import weigh
from mlx_stable.session.decoding import Prompt, decoding_for, token_log_probs
from mlx_stable.session.sampling import Sampling

GREEDY = Sampling()


@dataclass
class Completion:
    number: int
    """The prompt's number."""
    max_new_tokens: int
    token_ids: list[int] = field(default_factory=list)
    """The answer's tokens, without the stop token."""
    log_probability: float = 0.0
    """The sum over the answer and its stop token, before any sampling filter."""
    probabilities: list[float] = field(default_factory=list)
    """The probability of each of the prompt's choices."""
    expected_log_probability: float | None = None
    stop_token: int | None = None

    @property
    def all_token_ids(self) -> list[int]:
        return self.token_ids if self.stop_token is None else [*self.token_ids, self.stop_token]


def generate(
    model: Model,
    prompts: Iterable[Prompt],
    stop_ids: Container[int],
    rows_at_once: int,
    sampling: Sampling = GREEDY,
    watch: Callable[[Completion], None] = lambda _: None,
    prompts_at_once: int = 1,
    scores_answer: bool = True,
) -> Iterator[Completion]:
    """Yields completions as they finish. A finished row's slot goes to the next prompt.

    `watch` sees each row whenever it gains a token. Prompts are read ahead, `prompts_at_once` in a pass.
    Without `scores_answer`, a log-probability is 0, or NaN if the logits were not finite.
    """
    unread, decoding = iter(prompts), decoding_for(model, rows_at_once)

    def choose(logits: mx.array, places: list[tuple[int, int]]) -> tuple[mx.array, mx.array]:
        chosen = sampling.choose(logits, places)
        if scores_answer:
            return chosen, token_log_probs(logits, chosen)
        return chosen, mx.where(mx.isfinite(logits.sum(axis=-1)), 0, math.nan)

    def read_some() -> list[tuple[int, mx.array, mx.array, Completion]]:
        """For each of the next prompts: its place, its first token with that token's score, and its row."""
        if not (group := list(islice(unread, prompts_at_once))):
            return []
        logits = decoding.read(group)
        firsts, scores = choose(logits, [(prompt.number, 0) for prompt in group])
        rows = [Completion(prompt.number, prompt.max_new_tokens) for prompt in group]
        for row, weighing in zip(rows, weigh(decoding, group, logits), strict=True):
            row.probabilities = weighing.probabilities
            row.expected_log_probability = weighing.scores.get(weighing.expected)
        return [(place, firsts[place], scores[place], row) for place, row in enumerate(rows)]

    waiting = chain.from_iterable(iter(read_some, []))

    def admit(slot: int, tokens: mx.array, scores: mx.array) -> Completion | None:
        if (next_row := next(waiting, None)) is None:
            return None
        place, tokens[slot], scores[slot], row = next_row
        decoding.start(slot, place)
        return row

    tokens, scores = mx.zeros(rows_at_once, mx.int32), mx.zeros(rows_at_once)
    slots = [admit(slot, tokens, scores) for slot in range(rows_at_once)]
    while rows := [row for row in slots if row]:
        if len(rows) < len(slots):
            decoding.keep(taken := [slot for slot, row in enumerate(slots) if row])
            tokens, scores = tokens[mx.array(taken)], scores[mx.array(taken)]
        mx.async_eval(tokens, scores)
        following = mx.zeros_like(tokens), mx.zeros_like(scores)
        if any(len(row.token_ids) + 1 < row.max_new_tokens for row in rows):
            # Queue the next step before reading these tokens, so the device never waits for Python.
            places = [(row.number, len(row.token_ids) + 1) for row in rows]
            mx.async_eval(following := choose(decoding.step(tokens), places))
        slots = list(rows)
        found = zip(rows, np.array(tokens).tolist(), np.array(scores).tolist(), strict=True)
        for slot, (row, token, score) in enumerate(found):
            row.log_probability += score
            if token in stop_ids:
                row.stop_token = token
            else:
                row.token_ids.append(token)
                watch(row)
            if token in stop_ids or len(row.token_ids) == row.max_new_tokens:
                yield row
                slots[slot] = admit(slot, *following)
        tokens, scores = following
