"""Asks rows about another row's images, to see whether the answers depend on them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mlx_stable.core.errors import BadRow
from mlx_stable.processing.split import Split
from mlx_stable.processing.tokens import TokenizedRow
from mlx_stable.session.answering import Request
from mlx_stable.session.session import Session
from mlx_stable.tasks.base import Answer, Task

_MOST_ROWS = 16
_LEAST_ROWS = 4
_IGNORING_SHARE = 0.85


@dataclass(frozen=True)
class Swap:
    rows: int
    unchanged: int

    @property
    def share(self) -> float:
        return self.unchanged / self.rows

    @property
    def ignores_images(self) -> bool:
        return self.share >= _IGNORING_SHARE


@dataclass(frozen=True)
class _SwappedSplit(Split):
    donors: Mapping[int, int]

    def tokenize(self, index: int) -> TokenizedRow:
        images = self.checked_images(self.examples[self.donors[index]])
        return self.require_tokenizer().tokenize(self.examples[index], images)


def swap_images(
    task: Task, session: Session, own: Split, answers: Sequence[Answer], request: Request
) -> Swap | None:
    """`answers` must come from the installed weights. Returns None if too few rows can swap images."""
    by_index = {row.index: row for row in answers}
    swapped = _SwappedSplit(own.examples, own.stats, own.images, own.tokenizer, _donors(own, by_index))
    # Where the donor row has the same prompt, its answer is already the answer after the swap.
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
    for row in session.answer_all(swapped, sorted(rest), request, "Swapping images"):
        after[row.index] = row
    return Swap(len(after), sum(task.gist(row) == task.gist(by_index[index]) for index, row in after.items()))


def _prompt(split: Split, index: int) -> list[tuple[str, str]]:
    return [(turn.role, turn.text) for turn in split.examples[index].turns[:-1]]


def _donors(split: Split, answers: Mapping[int, Answer]) -> dict[int, int]:
    """Maps a few rows each to a donor: a row with as many images and a different right answer."""
    rows = split.stats.rows[np.isin(split.stats.rows["index"], list(answers))]
    rows = np.random.default_rng(0).permutation(rows[rows["images"] > 0])
    donors = {}
    for place, row in enumerate(rows[:_MOST_ROWS]):
        others = np.roll(rows, -place)
        fits = (others["images"] == row["images"]) & (others["group"] != row["group"])
        if (fits := fits & (others["answer"] != row["answer"])).any():
            donors[int(row["index"])] = int(others["index"][fits.argmax()])
    return donors
