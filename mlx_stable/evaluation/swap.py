"""Asks rows about another row's images, to see whether the answers depend on them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from mlx_stable.errors import BadRow
from mlx_stable.processing.split import Split
from mlx_stable.processing.tokens import TokenizedRow
from mlx_stable.tasks.base import Answer, Task
from mlx_stable.training.scorer import Scorer

_MOST_ROWS = 16
_LEAST_ROWS = 4
_HARDLY = 0.85


@dataclass(frozen=True)
class Swap:
    rows: int
    unchanged: int

    @property
    def share(self) -> float:
        return self.unchanged / self.rows

    @property
    def ignores_images(self) -> bool:
        return self.share >= _HARDLY


@dataclass(frozen=True)
class _SwappedSplit(Split):
    donors: Mapping[int, int]

    def tokenize(self, index: int) -> TokenizedRow:
        images = self.checked_images(self.examples[self.donors[index]])
        return self.require_tokenizer().tokenize(self.examples[index], images)


def swap_images(task: Task, scorer: Scorer, answers: Sequence[Answer], max_new_tokens: int) -> Swap | None:
    """`answers` are those of the installed weights. None if too few rows have images to swap."""
    own, by_index = scorer.loader.split, {row.index: row for row in answers}
    swapped = _SwappedSplit(own.examples, own.stats, own.images, own.tokenizer, _donors(own, by_index))
    # The very question has been asked about the other images already, wherever the rows ask the same.
    after = {
        index: by_index[donor]
        for index, donor in swapped.donors.items()
        if _prompt(own, index) == _prompt(own, donor)
    }
    rest = []
    for index in swapped.donors.keys() - after.keys():
        with suppress(BadRow):  # Larger images may not fit in --max-seq-length.
            swapped.tokenize(index)
            rest.append(index)
    if len(after) + len(rest) < _LEAST_ROWS:
        return None
    asker = replace(scorer, loader=replace(scorer.loader, split=swapped))
    for row in asker.answer(sorted(rest), max_new_tokens, "Swapping images", task.choices) if rest else ():
        after[row.index] = row
    return Swap(len(after), sum(task.gist(row) == task.gist(by_index[index]) for index, row in after.items()))


def _prompt(split: Split, index: int) -> list[tuple[str, str]]:
    return [(turn.role, turn.text) for turn in split.examples[index].turns[:-1]]


def _donors(split: Split, answers: Mapping[int, Answer]) -> dict[int, int]:
    """For a few rows, another with as many images and a different right answer."""
    rows = split.stats.rows[np.isin(split.stats.rows["index"], list(answers))]
    rows = np.random.default_rng(0).permutation(rows[rows["images"] > 0])
    donors = {}
    for place, row in enumerate(rows[:_MOST_ROWS]):
        others = np.roll(rows, -place)
        fits = (others["images"] == row["images"]) & (others["group"] != row["group"])
        if (fits := fits & (others["answer"] != row["answer"])).any():
            donors[int(row["index"])] = int(others["index"][fits.argmax()])
    return donors
