"""The logits of each row's next token: from a key-value cache, or by running the row again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import mlx.core as mx
import numpy as np

from mlx_stable.models.base import EncodedSequence, Model
from mlx_stable.models.past import Past
from mlx_stable.processing.batch import Batch, common_length, identities
from mlx_stable.processing.tokens import resized_extras
from mlx_stable.session.key_value_cache import KeyValueCache


@dataclass(frozen=True)
class Prompt:
    number: int
    """The number identifies the answer, and seeds its sampling."""
    sequence: EncodedSequence
    identities: np.ndarray
    """One value for each token. Prompts that start with equal values share that part of their past."""
    text_start: int
    """The index of the first token after the last image."""
    max_new_tokens: int
    choices: Sequence[np.ndarray] = ()
    """The tokens of answers whose probabilities are wanted."""

    @classmethod
    def of(
        cls, model: Model, batch: Batch, number: int, max_new_tokens: int, choices: Sequence[np.ndarray] = ()
    ) -> "Prompt":
        """The prompt of a one-row batch: everything before the row's last answer."""
        row = batch.rows[0].with_answer([])
        (sequence,) = replace(batch, rows=[row]).encode(model, [len(row.token_ids)])
        text_start = row.images[-1].end if row.images else 0
        return cls(number, sequence, identities(model, row), text_start, max_new_tokens, choices)


class Decoding(Protocol):
    def start(self, slot: int, prompt: Prompt) -> mx.array:
        """Put a prompt in a slot. Returns the (1, vocabulary) logits of the answer's first token."""

    def step(self, tokens: mx.array) -> mx.array:
        """Add a token to every slot. Returns the (slots, vocabulary) logits of the next."""

    def logits_after(self, continuations: Sequence[np.ndarray]) -> mx.array:
        """The logits after each token of each continuation of the latest prompt, concatenated."""

    def keep(self, slots: list[int]) -> None:
        """Drop every slot that is not in `slots`."""


def decoding_for(model: Model, slots: int) -> Decoding:
    return _Cached(model, slots) if model.layers else _Uncached(model)


@dataclass(frozen=True)
class _Prefilled:
    identities: np.ndarray
    text_start: int
    past: Past
    logits: mx.array


class _Cached:
    def __init__(self, model: Model, slots: int) -> None:
        self._model, self._cache = model, KeyValueCache(slots)
        self._previous: _Prefilled | None = None

    def start(self, slot: int, prompt: Prompt) -> mx.array:
        if self._previous is None or not np.array_equal(self._previous.identities, prompt.identities):
            rest, self._previous = self._to_prefill(prompt), None
            hidden, past = self._model.prefill(rest)
            logits = self._model.project(hidden)
            self._previous = _Prefilled(prompt.identities, prompt.text_start, past, logits)
            del rest, hidden
        prefilled = self._previous
        self._cache.put(slot, prefilled.past, prompt.max_new_tokens)
        mx.eval(prefilled.logits, prefilled.past.arrays, self._cache.arrays)
        return prefilled.logits

    def _to_prefill(self, prompt: Prompt) -> EncodedSequence:
        """The prompt, less any start shared with the previous prompt that covers the images of both."""
        if (before := self._previous) and before.past.can_be_cut:
            shared = common_length(before.identities, prompt.identities[:-1])
            if shared >= max(prompt.text_start, before.text_start, 1):
                return EncodedSequence(prompt.sequence.token_ids[shared:], past=before.past.cut(shared))
        return prompt.sequence

    def step(self, tokens: mx.array) -> mx.array:
        model, layout = self._model, self._cache.advance()
        inputs = model.weights.run(model.input_modules, partial(model.embed_tokens, tokens[:, None]))
        return model.project(model.hidden_states(inputs, layout=layout))

    def logits_after(self, continuations: Sequence[np.ndarray]) -> mx.array:
        assert self._previous is not None
        past = self._previous.past
        return self._model.row_logits([EncodedSequence(ids, past=past) for ids in continuations])

    def keep(self, slots: list[int]) -> None:
        self._cache.keep(slots)


class _Uncached:
    """Decoding for a fallback model, whose forward pass has no cache of ours."""

    def __init__(self, model: Model) -> None:
        self._model, self._rows = model, dict[int, EncodedSequence]()

    def start(self, slot: int, prompt: Prompt) -> mx.array:
        self._rows[slot] = self._started = prompt.sequence
        return self._logits(prompt.sequence)

    def step(self, tokens: mx.array) -> mx.array:
        rows = zip(self._rows.items(), np.array(tokens)[:, None], strict=True)
        self._rows = {slot: _extended(row, token) for (slot, row), token in rows}
        return mx.concatenate([self._logits(row) for row in self._rows.values()])

    def logits_after(self, continuations: Sequence[np.ndarray]) -> mx.array:
        logits = [self._logits(_extended(self._started, ids), len(ids)) for ids in continuations]
        return mx.concatenate(logits)

    def keep(self, slots: list[int]) -> None:
        self._rows = dict(enumerate(self._rows[slot] for slot in slots))

    def _logits(self, row: EncodedSequence, last: int = 1) -> mx.array:
        mx.eval(logits := self._model.row_logits([row], mx.arange(-last, 0)))
        return logits


def _extended(row: EncodedSequence, tokens: np.ndarray) -> EncodedSequence:
    extras = resized_extras(row.extras, len(row.token_ids), len(row.token_ids), len(tokens))
    return replace(row, token_ids=np.append(row.token_ids, tokens), extras=extras)
