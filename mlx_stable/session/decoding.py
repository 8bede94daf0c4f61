"""The logits of each row's next token: from a key-value cache, or by running the row again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import mlx.core as mx
import numpy as np

from mlx_stable.models import autograd
from mlx_stable.models.base import EncodedSequence, Model
from mlx_stable.models.past import Past, has_recurrent_state
from mlx_stable.models.prefill import Continuations, log_probs_after, most_branches, prefill
from mlx_stable.processing.batch import Batch, common_length, identities
from mlx_stable.processing.tokens import resized_extras
from mlx_stable.session.constraint import Guide
from mlx_stable.session.key_value_cache import KeyValueCache
from mlx_stable.session.sampling import Sampling

Tokens = tuple[int, ...]
LogitsAfter = Callable[[np.ndarray | None], mx.array]
"""Gives the logits that follow the step's tokens with these indices, or all of its tokens."""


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
    choices: Sequence[Tokens] = ()
    """Answers whose probabilities are wanted."""
    expected: Tokens = ()
    """An answer whose log-probability is wanted."""
    guide: Guide | None = None
    """The start of the grammar that the answer must follow."""
    sampling: Sampling | None = None
    """How this answer is drawn, if not as the others are."""
    alternative_count: int = 0
    """How many of the likeliest tokens to report at each place of the answer."""

    @classmethod
    def of(cls, model: Model, batch: Batch, number: int, max_new_tokens: int) -> "Prompt":
        """The prompt of a one-row batch: everything before the row's last answer."""
        row = batch.rows[0].with_answer([])
        (sequence,) = replace(batch, rows=[row]).encode(model, [len(row.token_ids)])
        text_start = row.images[-1].end if row.images else 0
        return cls(number, sequence, identities(model, row), text_start, max_new_tokens)


class Decoding(Protocol):
    """A `place` is an index into the prompts of the latest `read`."""

    def read(self, prompts: Sequence[Prompt]) -> mx.array:
        """Returns the (prompts, vocabulary) logits of each answer's first token."""

    def log_probs_after(self, places: Sequence[int], continuations: Continuations) -> list[list[float]]:
        """The log-probability of each continuation of these prompts, given the continuation's first token."""

    def most_branches(self, tokens: int) -> int:
        """How many continuations of this many tokens `log_probs_after` takes for each prompt."""

    def start(self, slot: int, place: int) -> None:
        """Put a prompt in a slot. The slot after the last is a new one."""

    def step(self, tokens: mx.array, counts: np.ndarray) -> LogitsAfter:
        """Add `counts` tokens to each slot. `tokens` has them end to end."""

    @property
    def can_take_back(self) -> bool:
        """A recurrent state cannot return to the token before."""

    def take_back(self, slots: list[int]) -> None:
        """Remove the last token of these slots."""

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

    def shared_with(self, prompt: Prompt) -> int:
        """The length of a common beginning that covers the images of both prompts, or else 0."""
        shared = common_length(self.identities, prompt.identities[:-1]) if self.past.can_be_cut else 0
        return shared if shared >= max(prompt.text_start, self.text_start) else 0


class _Cached:
    def __init__(self, model: Model, slots: int) -> None:
        self._model, self._cache = model, KeyValueCache(slots)
        self._read: list[_Prefilled] = []
        self._limits: list[int] = []

    def read(self, prompts: Sequence[Prompt]) -> mx.array:
        """Equal prompts are read once, and a prompt may go on from the last one that was read before."""
        known = {one.identities.tobytes(): one for one in self._read[-1:]}
        keys = [prompt.identities.tobytes() for prompt in prompts]
        new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in known}
        shared = {key: n for one in known.values() for key in new if (n := one.shared_with(new[key]))}
        past = self._read[-1].past.cut(min(shared.values())) if shared else None
        self._read, known = [], {key: known[key] for key in known.keys() & keys}
        known |= self._prefill({key: new[key] for key in shared}, past)
        del past
        known |= self._prefill({key: prompt for key, prompt in new.items() if key not in shared}, None)
        self._read = [known[key] for key in keys]
        self._limits = [prompt.max_new_tokens for prompt in prompts]
        return mx.stack([one.logits for one in self._read])

    def _prefill(self, prompts: dict[bytes, Prompt], past: Past | None) -> dict[bytes, _Prefilled]:
        if not prompts:
            return {}
        rows, start = [prompt.sequence for prompt in prompts.values()], past.length if past else 0
        if past:
            rows = [EncodedSequence(row.token_ids[start:]) for row in rows]
        marks = [prompt.identities[start:] for prompt in prompts.values()]
        hidden, pasts = prefill(self._model, rows, marks, past)
        with autograd.no_grad():
            logits = self._model.project(hidden)
        mx.eval(logits, [own.arrays for own in pasts])
        return {
            key: _Prefilled(prompt.identities, prompt.text_start, pasts[place], logits[place])
            for place, (key, prompt) in enumerate(prompts.items())
        }

    def log_probs_after(self, places: Sequence[int], continuations: Continuations) -> list[list[float]]:
        return log_probs_after(self._model, [self._read[place].past for place in places], continuations)

    def most_branches(self, tokens: int) -> int:
        return most_branches([one.past for one in self._read], tokens)

    def start(self, slot: int, place: int) -> None:
        self._cache.put(slot, self._read[place].past, self._limits[place])
        mx.async_eval(self._cache.arrays)  # A lazy copy would keep the prompt's past alive.

    @autograd.no_grad()
    def step(self, tokens: mx.array, counts: np.ndarray) -> LogitsAfter:
        model, layout = self._model, self._cache.advance(counts)
        inputs = model.weights.run(model.input_modules, partial(model.embed_tokens, tokens[layout.sources]))
        hidden = model.hidden_states(inputs, layout=layout)
        return autograd.no_grad()(lambda places: model.project(_taken(hidden, places)))

    @property
    def can_take_back(self) -> bool:
        return not has_recurrent_state(self._cache.arrays)

    def take_back(self, slots: list[int]) -> None:
        self._cache.take_back(slots)

    def keep(self, slots: list[int]) -> None:
        self._cache.keep(slots)


class _Uncached:
    """Decoding for a fallback model, whose forward pass has no cache of ours."""

    def __init__(self, model: Model) -> None:
        self._model, self._rows = model, dict[int, EncodedSequence]()

    def read(self, prompts: Sequence[Prompt]) -> mx.array:
        self._read = [prompt.sequence for prompt in prompts]
        return mx.concatenate([self._logits(row) for row in self._read])

    def log_probs_after(self, places: Sequence[int], continuations: Continuations) -> list[list[float]]:
        def score(row: EncodedSequence, tokens: np.ndarray) -> float:
            logits = self._logits(_extended(row, tokens[:-1]), len(tokens) - 1)
            return float(token_log_probs(logits, mx.array(tokens[1:])).sum())

        pairs = zip(places, continuations, strict=True)
        return [[score(self._read[place], np.array(one)) for one in own] for place, own in pairs]

    def most_branches(self, tokens: int) -> int:
        return 1  # Each is a whole pass, so each result should rule out others.

    def start(self, slot: int, place: int) -> None:
        self._rows[slot] = self._read[place]

    def step(self, tokens: mx.array, counts: np.ndarray) -> LogitsAfter:
        rows = zip(self._rows.items(), np.split(np.array(tokens), counts.cumsum()[:-1]), strict=True)
        self._rows = {slot: _extended(row, own) for (slot, row), own in rows}
        logits = map(self._logits, self._rows.values(), counts.tolist())
        return partial(_taken, mx.concatenate(list(logits)))

    can_take_back = True

    def take_back(self, slots: list[int]) -> None:
        for slot in slots:
            length = len((row := self._rows[slot]).token_ids)
            extras = resized_extras(row.extras, length, length - 1, 0)
            self._rows[slot] = replace(row, token_ids=row.token_ids[:-1], extras=extras)

    def keep(self, slots: list[int]) -> None:
        self._rows = dict(enumerate(self._rows[slot] for slot in slots))

    def _logits(self, row: EncodedSequence, last: int = 1) -> mx.array:
        mx.eval(logits := self._model.row_logits([row], mx.arange(-last, 0)))
        return logits


def token_log_probs(logits: mx.array, tokens: mx.array) -> mx.array:
    """The log-probability of one token for each row of `logits`."""
    return mx.take_along_axis(logits, tokens[:, None], -1)[:, 0] - mx.logsumexp(logits, -1)


def _taken(rows: mx.array, places: np.ndarray | None) -> mx.array:
    return rows if places is None else rows[mx.array(places)]


def _extended(row: EncodedSequence, tokens: np.ndarray) -> EncodedSequence:
    extras = resized_extras(row.extras, len(row.token_ids), len(row.token_ids), len(tokens))
    return replace(row, token_ids=np.append(row.token_ids, tokens), extras=extras)
