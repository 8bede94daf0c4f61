"""Group relative policy optimisation, with TRL's defaults: the mean is over all of an update's tokens."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_stable.core import events
from mlx_stable.core.config import Options
from mlx_stable.core.errors import InputError
from mlx_stable.core.options import split_columns
from mlx_stable.data.supervision import Supervision
from mlx_stable.models.decoder import Inputs
from mlx_stable.models.log_probs import supervised_log_probs
from mlx_stable.processing.batch import Batch, collate
from mlx_stable.processing.loader import FetchedBatch, Loader
from mlx_stable.processing.split import Split
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.session.answering import Request
from mlx_stable.session.sampling import Sampling
from mlx_stable.tasks.base import Answer
from mlx_stable.training.objectives.base import Totals
from mlx_stable.training.objectives.rewards import Rewards
from mlx_stable.training.objectives.sft import Sft
from mlx_stable.training.update import Update

_EPSILON = 1e-4
_SHOWN_EVERY = 10
_LEAST_UPDATES, _RECENT_UPDATES = 3, 20


@dataclass(frozen=True)
class Group:
    answers: list[Answer]
    rewards: np.ndarray

    @property
    def is_finite(self) -> bool:
        """Whether sampling stayed finite. A group that did not must be run, so that the guard sees it."""
        return all(math.isfinite(answer.log_probability) for answer in self.answers)

    @property
    def is_even(self) -> bool:
        return len(np.unique(self.rewards[~np.isnan(self.rewards)])) < 2

    @property
    def advantages(self) -> np.ndarray:
        if self.is_even:
            return np.zeros(len(self.rewards))
        spread = np.nanstd(self.rewards, ddof=1) + _EPSILON
        return np.nan_to_num((self.rewards - np.nanmean(self.rewards)) / spread)


class Grpo(Sft):
    """On a row's own answer, as in `eval`, GRPO's loss is the supervised loss."""

    headline = "reward"
    loss_measures_quality = False  # The loss stays near 0, however good the sampled answers are.
    marked_part = "the place of the sampled answers"

    @classmethod
    def supervision(cls, options: Options) -> Supervision:
        has_own_reward = any(":" in name for name in split_columns(options.reward))
        return Supervision(questions_only=True, other_columns=has_own_reward)

    def prepare(self, data: ValidatedData) -> None:
        self.metrics = ("loss", "kl") if self.options.beta else ("loss",)
        self.rewards = Rewards(self.options, data)
        self.answers_per_row = self.options.group_size
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_UPDATES)
        self._has_warned = False

    def update(
        self, rows: list[int], fetched: Iterable[FetchedBatch], loader: Loader, position: int
    ) -> Update:
        return SampledUpdate(rows, fetched, loader, self, position)

    def sample(self, loader: Loader, batch: Batch, position: int) -> dict[int, Group]:
        """A draw depends on the seed, the position, the row and the answer's number, and on nothing else."""
        tokenizer, size = loader.split.require_tokenizer(), self.answers_per_row
        seed = self.options.seed << 32 | position
        request = Request(
            self.options.answer_limit,
            scores_answer=False,
            sampling=Sampling(1.0, seed=seed, banned=tokenizer.controls.media_ids),
            copies=size,
            unconstrained=True,
            shorten=lambda row: tokenizer.max_length - row.answer_starts[-1],
        )
        answers = list(self.session.answer_loaded(loader, batch.indices, [batch], request))
        for failed in (answer for answer in answers if answer.error):
            raise InputError(str(loader.split.examples.problem(failed.index, failed.error)))
        groups = (answers[start : start + size] for start in range(0, len(answers), size))
        return {own[0].index: Group(own, self.rewards(loader.split, own, position)) for own in groups}

    def constants(self, batch: Batch) -> Inputs:
        constants = super().constants(batch)
        if constants and self.options.beta:
            with self.as_reference():
                constants["reference"] = supervised_log_probs(self.model, collate(self.model, batch))
                mx.eval(constants)
        return constants

    def loss(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        if "advantages" not in inputs:
            return super().loss(log_probs, inputs)
        # The weights that sampled an answer train on it once, so the ratio is 1 and PPO's clip never acts.
        ratio = mx.exp(log_probs - mx.stop_gradient(log_probs))
        totals = {"loss": -(ratio * inputs["advantages"]).sum(), "count": inputs["copies"].sum()}
        if self.options.beta:
            gap = inputs["reference"] - log_probs
            totals["kl"] = (inputs["copies"] * ratio * (mx.exp(gap) - gap - 1)).sum()
            totals["loss"] += self.options.beta * totals["kl"]
        return totals

    def answer_metrics(self, split: Split, answers: list[Answer], position: int) -> dict[str, list[float]]:
        rewards = (float(self.rewards(split, [answer], position)[0]) for answer in answers)
        return {"reward": [reward for reward in rewards if not math.isnan(reward)]}

    def after_update(self, update: Update, metrics: dict[str, Any]) -> None:
        if isinstance(update, SampledUpdate) and update.groups and update.position % _SHOWN_EVERY == 0:
            group = min(update.groups.values(), key=lambda group: group.is_even)
            events.log(
                "group",
                **{name: getattr(group.answers[0], name) for name in ("file", "row", "question", "expected")},
                answers=[answer.answer for answer in group.answers],
                rewards=[None if math.isnan(reward) else reward for reward in group.rewards.tolist()],
            )
        self._recent.append(metrics)
        even, reward = (fmean(line[key] for line in self._recent) for key in ("even_groups", "reward"))
        if len(self._recent) >= _LEAST_UPDATES and even > 0.5 and not self._has_warned:
            self._has_warned = True
            events.warn(
                f"In {even:.0%} of recent groups all the answers got the same reward, so they teach "
                f"nothing. The mean reward is {reward:.2f}. If that is low, raise --group-size, reward "
                "partial success, or train on right answers first. If it is high, these rows are learned.",
                "even_groups",
            )


class SampledUpdate(Update):
    """An update on the model's own answers, which are sampled once and kept for any retry."""

    def __init__(
        self, rows: list[int], fetched: Iterable[FetchedBatch], loader: Loader, grpo: Grpo, position: int
    ) -> None:
        super().__init__(rows, fetched, loader)
        self._grpo, self.position = grpo, position
        self.groups: dict[int, Group] = {}

    def batches(self, rows_at_once: int, frozen_rows_at_once: int | None = None) -> Iterator[Batch]:
        """Each batch holds answers to one prompt, which `collate` runs only once."""
        for fetched in (part for part in self._fetched() if part.rows):
            prompts = self.loader.assemble(fetched)
            if fetched.indices[0] not in self.groups:
                self.groups |= self._grpo.sample(self.loader, prompts, self.position)
            for place, index in enumerate(prompts.indices):
                group = self.groups[index]
                # A group with equal rewards has no gradient, except through the KL term.
                if not group.is_even or not group.is_finite or self._grpo.options.beta:
                    yield from _answer_batches(prompts.only(place), group, rows_at_once)
            del prompts  # Free these rows' features before assembling the next.

    def only(self, rows: list[int]) -> "SampledUpdate":
        fetched = [part.only(rows) for part in self._fetched()]
        part = SampledUpdate(rows, fetched, self.loader, self._grpo, self.position)
        part.groups = {index: group for index, group in self.groups.items() if index in rows}
        return part

    def totals(self) -> dict[str, mx.array]:
        """Groups that were skipped for their equal rewards count too."""
        groups = self.groups.values()
        rewards = np.concatenate([[], *(group.rewards for group in groups)])
        tokens = sum(len(answer.token_ids) for group in groups for answer in group.answers)
        totals = {"count": tokens, "tokens": tokens, "examples": len(groups), "answers": len(rewards)}
        totals["even"] = sum(group.is_even for group in groups)
        totals |= {"rewards": np.nansum(rewards), "rewarded": int(np.isfinite(rewards).sum())}
        return {name: mx.array(float(value)) for name, value in totals.items()}

    def figures(self, totals: dict[str, mx.array]) -> dict[str, float]:
        ratios = {
            "reward": ("rewards", "rewarded"),
            "answer_tokens": ("tokens", "answers"),
            "even_groups": ("even", "examples"),
        }
        return {name: float(totals[a]) / max(float(totals[b]), 1) for name, (a, b) in ratios.items()}


def _answer_batches(prompt: Batch, group: Group, rows_at_once: int) -> Iterator[Batch]:
    """An answer that was sampled several times is run once, with its advantages summed."""
    distinct: dict[tuple[int, ...], np.ndarray] = {}
    for answer, advantage in zip(group.answers, group.advantages, strict=True):
        distinct.setdefault(tuple(answer.token_ids), np.zeros(2))[:] += advantage, 1
    answers = sorted(distinct, key=len)
    for part in (answers[start : start + rows_at_once] for start in range(0, len(answers), rows_at_once)):
        advantages, copies = np.repeat([distinct[answer] for answer in part], list(map(len, part)), axis=0).T
        yield replace(
            prompt,
            indices=list(prompt.indices) * len(part),
            rows=[prompt.rows[0].with_answer(answer) for answer in part],
            loss_inputs={"advantages": advantages, "copies": copies},
        )
