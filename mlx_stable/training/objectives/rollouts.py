"""An update whose batches are the model's own answers, sampled once and then kept for any retry."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_stable.inference.decoding import Prompt
from mlx_stable.inference.generation import generate
from mlx_stable.inference.sampling import Sampling
from mlx_stable.processing.answer_key import unanswered
from mlx_stable.processing.batch import Batch
from mlx_stable.processing.loader import FetchedBatch, Loader
from mlx_stable.processing.sampler import in_batches
from mlx_stable.processing.tokens import TokenizedRow
from mlx_stable.tasks.base import Answer
from mlx_stable.training.objectives.rewards import Rewards
from mlx_stable.training.update import Update

_EPSILON = 1e-4
_SHOWN_EVERY = 10


@dataclass(frozen=True)
class Group:
    answers: list[Answer]
    rewards: np.ndarray
    is_finite: bool
    """Whether the model was, as it sampled. If not, the guard has to see this group."""

    @property
    def is_even(self) -> bool:
        return len(np.unique(self.rewards[~np.isnan(self.rewards)])) < 2

    @property
    def advantages(self) -> np.ndarray:
        if self.is_even:
            return np.zeros(len(self.rewards))
        spread = np.nanstd(self.rewards, ddof=1) + _EPSILON
        return np.nan_to_num((self.rewards - np.nanmean(self.rewards)) / spread)


@dataclass(frozen=True)
class Rollouts:
    """How a run samples."""

    rewards: Rewards
    group_size: int
    max_new_tokens: int
    seed: int
    trains_even_groups: bool

    def sample(self, loader: Loader, batch: Batch, position: int, at_once: int) -> dict[int, Group]:
        """A draw depends on the seed, the position, the row and the answer's number, and on nothing else."""
        model, split, size = loader.features.model, loader.split, self.group_size
        tokenizer = split.require_tokenizer()

        def prompts() -> Iterator[Prompt]:
            for place, (index, row) in enumerate(zip(batch.indices, batch.rows, strict=True)):
                limit = min(self.max_new_tokens, tokenizer.max_length - row.answer_starts[-1])
                prompt = Prompt.of(model, batch.only(place), index, limit)
                yield from (replace(prompt, number=index * size + number) for number in range(size))

        sampling = Sampling(1.0, seed=self.seed << 32 | position, banned=tokenizer.controls.media_ids)
        slots = min(at_once, size * len(batch.rows))
        done = {one.number: one for one in generate(model, prompts(), tokenizer.stop_ids, slots, sampling)}
        groups = {}
        for index, row in zip(batch.indices, batch.rows, strict=True):
            blank, own = (
                unanswered(split, index, row),
                [done[index * size + number] for number in range(size)],
            )
            assert blank is not None
            answers = [
                replace(blank, answer=tokenizer.answer_text(one.token_ids), token_ids=one.all_token_ids)
                for one in own
            ]
            is_finite = all(math.isfinite(one.log_probability) for one in own)
            groups[index] = Group(answers, self.rewards(split, answers, position), is_finite)
        return groups


class SampledUpdate(Update):
    def __init__(
        self,
        rows: list[int],
        fetched: Iterable[FetchedBatch],
        loader: Loader,
        rollouts: Rollouts,
        position: int,
        groups: dict[int, Group] | None = None,
    ) -> None:
        super().__init__(rows, fetched, loader)
        self._rollouts, self._position, self.groups = rollouts, position, groups or {}

    def batches(
        self, rows_at_once: int, frozen_rows_at_once: int | None = None, answers_at_once: int = 1
    ) -> Iterator[Batch]:
        """Each holds answers to one prompt, which `collate` then runs once. So are equal answers."""
        for fetched in (one for one in self._fetched() if one.rows):
            prompts = self._loader.assemble(fetched)
            if fetched.indices[0] not in self.groups:
                self.groups |= self._rollouts.sample(self._loader, prompts, self._position, answers_at_once)
            for index, row in zip(prompts.indices, prompts.rows, strict=True):
                group = self.groups[index]
                if group.is_even and group.is_finite and not self._rollouts.trains_even_groups:
                    continue
                distinct: dict[tuple[int, ...], np.ndarray] = {}
                for answer, advantage in zip(group.answers, group.advantages, strict=True):
                    distinct.setdefault(tuple(answer.token_ids), np.zeros(2))[:] += advantage, 1
                answers = sorted(distinct, key=len)
                for part in in_batches(range(len(answers)), rows_at_once):
                    advantages, copies = np.array([distinct[answers[n]] for n in part], np.float32).T
                    rows = [_answered(row, answers[n]) for n in part]
                    yield replace(
                        prompts, indices=[index] * len(part), rows=rows, advantages=advantages, copies=copies
                    )
            del prompts  # Its features make room for the next.

    def only(self, rows: list[int]) -> "SampledUpdate":
        fetched = [one.only(rows) for one in self._fetched()]
        groups = {index: group for index, group in self.groups.items() if index in rows}
        return SampledUpdate(rows, fetched, self._loader, self._rollouts, self._position, groups)

    def totals(self) -> dict[str, mx.array]:
        """Groups that were not run count all the same."""
        groups = self.groups.values()
        rewards = np.concatenate([[], *(group.rewards for group in groups)])
        tokens = sum(len(answer.token_ids) for group in groups for answer in group.answers)
        totals = {"count": tokens, "tokens": tokens, "examples": len(groups), "answers": len(rewards)}
        totals |= {
            "rewarded": int(np.isfinite(rewards).sum()),
            "even": sum(group.is_even for group in groups),
        }
        return {
            name: mx.array(float(value)) for name, value in (totals | {"rewards": np.nansum(rewards)}).items()
        }

    def figures(self, totals: dict[str, mx.array]) -> dict[str, float]:
        ratios = {
            "reward": ("rewards", "rewarded"),
            "answer_tokens": ("tokens", "answers"),
            "even_groups": ("even", "examples"),
        }
        return {name: float(totals[a]) / max(float(totals[b]), 1) for name, (a, b) in ratios.items()}

    def example(self) -> dict[str, Any] | None:
        if self._position % _SHOWN_EVERY or not self.groups:
            return None
        group = min(self.groups.values(), key=lambda one: one.is_even)
        return {name: getattr(group.answers[0], name) for name in ("file", "row", "question", "expected")} | {
            "answers": [one.answer for one in group.answers],
            "rewards": [None if math.isnan(value) else value for value in group.rewards.tolist()],
        }


def _answered(row: TokenizedRow, answer: tuple[int, ...]) -> TokenizedRow:
    start = row.answer_starts[-1]
    token_ids = np.concatenate([row.token_ids[:start], answer], dtype=np.int32)
    return TokenizedRow(token_ids, np.arange(len(token_ids)) >= start, row.images, row.answer_starts)
