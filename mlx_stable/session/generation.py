"""Generates with training's forward pass, so that scoring sees images exactly as training did."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

import mlx.core as mx
import numpy as np

from mlx_stable.models.base import Model
from mlx_stable.session.choices import weigh
from mlx_stable.session.constraint import Guide
from mlx_stable.session.decoding import Decoding, LogitsAfter, Prompt, decoding_for, token_log_probs
from mlx_stable.session.sampling import Sampling

GREEDY = Sampling()
_LEAST_SCORED_AT_ONCE = 8
"""Forced tokens get their logits in groups of this size, or of the batch's, to stay within the plan."""


@dataclass
class Completion:
    number: int
    """The prompt's number."""
    max_new_tokens: int
    guide: Guide | None = None
    token_ids: list[int] = field(default_factory=list)
    """The answer's tokens, without the stop token."""
    log_probs: list[float] = field(default_factory=list)
    """One for each token and the stop token, before any constraint or sampling filter."""
    overruled: list[bool] = field(default_factory=list)
    """For each of those, whether the guide forbade the model's likeliest token."""
    probabilities: list[float] = field(default_factory=list)
    """The probability of each of the prompt's choices."""
    expected_log_probability: float | None = None
    stop_token: int | None = None

    @property
    def all_token_ids(self) -> list[int]:
        return self.token_ids if self.stop_token is None else [*self.token_ids, self.stop_token]

    @property
    def log_probability(self) -> float:
        return sum(self.log_probs)

    @property
    def room(self) -> int:
        """How many more tokens the answer may have."""
        has_ended = self.stop_token is not None or (self.guide and self.guide.has_failed)
        return 0 if has_ended else self.max_new_tokens - len(self.token_ids)


@dataclass
class _Picks:
    """A token for each row, which may still be waiting for the device."""

    tokens: mx.array
    log_probs: mx.array
    overruled: mx.array

    @classmethod
    def blank(cls, rows: int) -> "_Picks":
        return cls(mx.zeros(rows, mx.int32), mx.zeros(rows), mx.zeros(rows, mx.bool_))

    @property
    def arrays(self) -> list[mx.array]:
        return [self.tokens, self.log_probs, self.overruled]

    def put(self, slot: int, other: "_Picks", place: int) -> None:
        for own, theirs in zip(self.arrays, other.arrays, strict=True):
            own[slot] = theirs[place]

    def read(self) -> list[tuple[int, float, bool]]:
        return list(zip(*(np.array(array).tolist() for array in self.arrays), strict=True))


@dataclass(frozen=True)
class _Picker:
    stop_ids: Container[int]
    sampling: Sampling
    watch: Callable[[Completion], None]
    scores_answer: bool

    def pick(self, logits: mx.array, rows: Sequence[Completion], ahead: int = 0) -> _Picks:
        """Each row's next token. `ahead` counts tokens that the rows have not been given yet."""
        permitted, overruled = logits, mx.zeros(len(rows), mx.bool_)
        if any(row.guide for row in rows):
            size = logits.shape[-1]
            masks = [
                row.guide.allowed(size) if row.guide and row.room else np.ones(size, bool) for row in rows
            ]
            allowed = mx.array(np.stack(masks))
            permitted = mx.where(allowed, logits, -math.inf)
            overruled = ~mx.take_along_axis(allowed, logits.argmax(axis=-1, keepdims=True), -1)[:, 0]
        tokens = self.sampling.choose(permitted, [(row.number, len(row.token_ids) + ahead) for row in rows])
        if self.scores_answer:
            return _Picks(tokens, token_log_probs(logits, tokens), overruled)
        return _Picks(tokens, mx.where(mx.isfinite(logits.sum(axis=-1)), 0, math.nan), overruled)

    def give(self, rows: Sequence[Completion], picks: _Picks) -> None:
        for row, (token, log_prob, is_overruled) in zip(rows, picks.read(), strict=True):
            row.log_probs.append(log_prob)
            row.overruled.append(is_overruled)
            if token in self.stop_ids and not (row.guide and row.guide.has_failed):
                row.stop_token = token
            else:
                row.token_ids.append(token)
                self.watch(row)

    def free_step(self, decoding: Decoding, rows: list[Completion], picks: _Picks) -> _Picks:
        """Queues the next step before reading these tokens, so the device never waits for Python."""
        following = _Picks.blank(len(rows))
        if any(row.room > 1 for row in rows):
            following = self.pick(decoding.step(picks.tokens, np.ones(len(rows), np.int32))(None), rows, 1)
            mx.async_eval(following.arrays)
        self.give(rows, picks)
        return following

    def guided_step(self, decoding: Decoding, rows: list[Completion], picks: _Picks) -> _Picks:
        """Runs each row's token together with those that its grammar forces next."""
        self.give(rows, picks)
        runs = []
        for row in rows:
            token = row.all_token_ids[-1]
            runs.append([token, *(row.guide.advance(token, row.room) if row.guide and row.room else ())])
        if not any(row.room for row in rows):
            return _Picks.blank(len(rows))
        tokens, counts = mx.array(list(chain.from_iterable(runs)), mx.int32), np.array(list(map(len, runs)))
        logits_after, lasts = decoding.step(tokens, counts), counts.cumsum() - 1
        mx.async_eval(logits := logits_after(lasts))
        owners = [row for row, run in zip(rows, runs, strict=True) for _ in run[1:]]
        places = np.delete(np.arange(len(tokens)), lasts)
        for start in range(0, len(places), size := max(len(rows), _LEAST_SCORED_AT_ONCE)):
            self.give(
                owners[start : start + size], self._forced(logits_after, tokens, places[start : start + size])
            )
        return self.pick(logits, rows)

    def _forced(self, logits_after: LogitsAfter, tokens: mx.array, places: np.ndarray) -> _Picks:
        """The tokens after `places`, with what the model thought of them."""
        forced = tokens[mx.array(places + 1)]
        if not self.scores_answer:
            return _Picks(forced, mx.zeros(len(places)), mx.zeros(len(places), mx.bool_))
        logits = logits_after(places)
        picks = _Picks(forced, token_log_probs(logits, forced), logits.argmax(axis=-1) != forced)
        mx.eval(picks.arrays)
        return picks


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
    picker = _Picker(stop_ids, sampling, watch, scores_answer)

    def read_some() -> list[tuple[int, _Picks, Completion]]:
        """For each of the next prompts: its place, the first tokens of its group, and its row."""
        if not (group := list(islice(unread, prompts_at_once))):
            return []
        logits = decoding.read(group)
        rows = [Completion(one.number, one.max_new_tokens, one.guide and one.guide.copy()) for one in group]
        firsts = picker.pick(logits, rows)
        for row, weighing in zip(rows, weigh(decoding, group, logits), strict=True):
            row.probabilities = weighing.probabilities
            row.expected_log_probability = weighing.scores.get(weighing.expected)
        return [(place, firsts, row) for place, row in enumerate(rows)]

    waiting = chain.from_iterable(iter(read_some, []))

    def admit(slot: int, picks: _Picks) -> Completion | None:
        if (next_row := next(waiting, None)) is None:
            return None
        place, firsts, row = next_row
        picks.put(slot, firsts, place)
        decoding.start(slot, place)
        return row

    picks = _Picks.blank(rows_at_once)
    slots = [admit(slot, picks) for slot in range(rows_at_once)]
    while rows := [row for row in slots if row]:
        if len(rows) < len(slots):
            decoding.keep(taken := [slot for slot, row in enumerate(slots) if row])
            picks = _Picks(*(array[mx.array(taken)] for array in picks.arrays))
        mx.async_eval(picks.arrays)
        step = picker.guided_step if any(row.guide for row in rows) else picker.free_step
        picks, slots = step(decoding, rows, picks), list(rows)
        for slot, row in enumerate(rows):
            if not row.room:
                yield row
                slots[slot] = admit(slot, picks)
