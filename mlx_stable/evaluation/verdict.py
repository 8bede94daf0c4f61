"""Whether an adapter learned, in a few sentences: against the base model, and against one constant answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlx_stable import console
from mlx_stable.evaluation.swap import Swap
from mlx_stable.results import Gain, Verdict
from mlx_stable.tasks.base import Answer, Task

NO_VALIDATION = (
    "It is unknown whether the adapter learned, as no rows were held out to test it. "
    "Train with --validation-fraction 0.1, or score it on new rows with mlx-stable eval."
)
_RESAMPLES = 2000
_NAMES = {"base": "the base model", "constant": "the best constant answer"}
_SCORE_NAMES = {"f1": "F1", "anls": "ANLS"}
_ENOUGH_ROWS = 200
_WRITING_GAP = 0.1


def score_name(key: str) -> str:
    return " ".join(_SCORE_NAMES.get(word, word) for word in key.split("_")).replace("iou", "IoU")


def paired_gain(first: np.ndarray, second: np.ndarray, groups: Sequence[int]) -> Gain:
    """Of one side's tallies over the other's, with a 95% bootstrap interval.

    Rows that share images are drawn together. One made-up win and one loss join them, or a handful of
    wins in a row would seem certain.
    """
    _, owners = np.unique(groups, return_inverse=True)
    totals = np.zeros((owners.max() + 1, 4))
    np.add.at(totals, owners, np.hstack([first, second]))

    def difference(sums: np.ndarray) -> np.ndarray:
        return sums[..., 0] / np.maximum(sums[..., 1], 1e-9) - sums[..., 2] / np.maximum(sums[..., 3], 1e-9)

    size, random = first[:, 1].mean() or 1, np.random.default_rng(0)
    padded = np.vstack([totals, [size, size, 0, size], [0, size, size, size]])
    draws = [padded[random.integers(len(padded), size=len(padded))].sum(0) for _ in range(_RESAMPLES)]
    gain = float(difference(totals.sum(0)))
    low, high = np.percentile(difference(np.array(draws)), [2.5, 97.5]).tolist()
    return Gain(gain=gain, interval=[min(low, gain), max(high, gain)])


@dataclass(frozen=True)
class Comparison:
    task: Task
    answers: Mapping[str, Sequence[Answer]]
    """For "base", "adapter" and "constant", and any "ridge". Every row has a right answer."""
    groups: Sequence[int]
    swap: Swap | None
    seen_in_training: int | None

    def verdict(self) -> Verdict:
        tallies = {
            side: np.array(list(map(self.task.tally, rows)), float) for side, rows in self.answers.items()
        }
        gains = {side: paired_gain(tallies["adapter"], tallies[side], self.groups) for side in _NAMES}
        unbeaten = [side for side in _NAMES if gains[side]["interval"][0] <= 0]
        unbeaten += ["constant"] if self._is_constant and "constant" not in unbeaten else []
        sentences = [self._lead(gains, unbeaten), self._writing(), self._ridge(), self._swap()]
        sentences.append(self._advice(gains, unbeaten))
        return Verdict(
            learned=not unbeaten and not self.seen_in_training,
            message=" ".join(filter(None, sentences)),
            score=self.task.headline,
            over_base=gains["base"],
            over_constant=gains["constant"],
            unchanged_by_swap=self.swap.share if self.swap else None,
        )

    @property
    def _is_constant(self) -> bool:
        rows = self.answers["adapter"]
        return len(rows) > 1 and len({self.task.gist(row) for row in rows}) == 1

    def _score(self, side: str) -> float:
        return self.task.overall(self.answers[side])

    def _lead(self, gains: Mapping[str, Gain], unbeaten: list[str]) -> str:
        def against(side: str) -> str:
            gain, (low, high) = 100 * gains[side]["gain"], (100 * end for end in gains[side]["interval"])
            margin = f"{gain:+.1f} points, 95% interval {low:+.0f} to {high:+.0f}"
            return f"{self._score(side):.1%} for {_NAMES[side]} ({margin})"

        def short_of(words: str, is_ahead: bool) -> str:
            names = [_NAMES[side] for side in unbeaten if (gains[side]["gain"] > 0) == is_ahead]
            return f"{words} better than {' or '.join(names)}" if names else ""

        if self._is_constant:
            only = console.excerpt(self.task.show(self.answers["adapter"][0]), 60)
            opening = f"The adapter is no better than a constant answer: it says {only} to everything."
        elif unbeaten:
            clauses = filter(None, [short_of("no", False), short_of("not clearly", True)])
            opening = f"The adapter is {', and '.join(clauses)}."
        elif self.seen_in_training:
            opening = "The adapter is better than both baselines."
        else:
            opening = "The adapter learned: it is better than the base model and than any constant answer."
        if self.seen_in_training:
            count = console.plural(self.seen_in_training, "row")
            opening += f" It was trained on {count} of this test, which flatters it."
        return (
            f"{opening} On {console.plural(len(self.groups), 'row')} its {score_name(self.task.headline)} is "
            f"{self._score('adapter'):.1%}, against {against('base')} and {against('constant')}."
        )

    def _writing(self) -> str:
        """An adapter can rank the labels well before it has learned to write one."""
        written = self.task.overall([replace(row, probabilities={}) for row in self.answers["adapter"]])
        if written >= self._score("adapter") - _WRITING_GAP:
            return ""
        return (
            f"That takes the likeliest label. What it writes freely, as in other tools, is right for only "
            f"{written:.1%}, so train for longer."
        )

    def _ridge(self) -> str:
        if "ridge" not in self.answers:
            return ""
        is_ahead = self._score("ridge") > self._score("adapter")
        room = ", so mlx-stable sweep may find a better adapter" if is_ahead else ""
        return f"A simple classifier on the same image features gets {self._score('ridge'):.1%}{room}."

    def _swap(self) -> str:
        if not (self.swap and self.swap.ignores_images):
            return ""
        return (
            f"Its answers hardly depend on the image: {self.swap.unchanged} of {self.swap.rows} stayed the "
            "same with the images swapped."
        )

    def _advice(self, gains: Mapping[str, Gain], unbeaten: list[str]) -> str:
        if not unbeaten:
            return "Score it on rows that it has not seen." if self.seen_in_training else ""
        is_ahead = all(gains[side]["gain"] > 0 for side in unbeaten) and not self._is_constant
        if is_ahead and len(self.groups) < _ENOUGH_ROWS:
            return "Validate on more rows to be sure, or train for more --epochs."
        if unbeaten == ["base"] and self._score("base") > 0.9:
            return "The base model already does this well, so you may need no adapter."
        return f"Try more --epochs, or find a better learning rate with mlx-stable sweep. {self.task.advice}"
