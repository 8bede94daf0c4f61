"""Chooses each update's rows, from the seed and the data alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

_WINDOW = 50
"""How many updates' rows are sorted by length together."""
_LENGTH_BLUR = 0.15
"""Lengths within about this fraction count as equal. Exact sorting would batch labelled photos by class."""


@dataclass(frozen=True)
class Sampler:
    rows: np.ndarray
    """Indices into the data set."""
    lengths: np.ndarray
    rows_per_update: int
    seed: int
    groups: np.ndarray | None = None
    """If given, rows are batched by these groups and not by length."""

    @property
    def updates_per_epoch(self) -> int:
        return -(-len(self.rows) // self.rows_per_update)

    def updates(self, start: int = 0) -> Iterator[list[int]]:
        """Yields updates endlessly from `start`. An epoch has every row once, so one update may be short."""
        first_epoch, skip = divmod(start, self.updates_per_epoch)
        for epoch in count(first_epoch):
            shuffled, starts = self._epoch(epoch)
            for first in starts[skip if epoch == first_epoch else 0 :]:
                yield shuffled[first : first + self.rows_per_update].tolist()

    def epoch_at(self, position: int) -> int:
        return position // self.updates_per_epoch

    def upcoming(self, start: int, updates: int, cycle: int) -> dict[int, list[int]]:
        """The rows of the next updates, by their epoch's place in a cycle of `cycle` epochs.

        It looks no further than is needed to meet every row at every place.
        """
        found: dict[int, list[int]] = {}
        needed = min(updates, (cycle + 1) * self.updates_per_epoch)
        for position, rows in enumerate(islice(self.updates(start), needed), start):
            found.setdefault(self.epoch_at(position) % cycle, []).extend(rows)
        return found

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng([self.seed, epoch])
        order = random.permutation(len(self.rows))
        if self.groups is None:
            blurred = np.log(self.lengths[order]) + random.uniform(0, _LENGTH_BLUR, len(order))
            order = order[np.lexsort((blurred, np.arange(len(order)) // (_WINDOW * self.rows_per_update)))]
        else:
            distinct, group = np.unique(self.groups[order], return_inverse=True)
            order = order[np.argsort(random.permutation(len(distinct))[group], kind="stable")]
        return self.rows[order], random.permutation(self.updates_per_epoch) * self.rows_per_update


def in_batches(indices: Iterable[int], size: int) -> Iterator[list[int]]:
    remaining = iter(indices)
    while batch := [int(index) for index in islice(remaining, size)]:
        yield batch
