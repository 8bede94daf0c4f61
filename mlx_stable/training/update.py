"""The data of one optimizer update."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_stable.errors import InputError
from mlx_stable.processing.batch import Batch
from mlx_stable.processing.loader import FetchedBatch, Loader
from mlx_stable.processing.sampler import in_batches


class Update:
    """Its batches can be gone through again, whole or in part, which is how the guard retries them.

    Their tokens are kept for that. Their images are not, as one update's may fill the memory.
    """

    def __init__(self, rows: list[int], fetched: Iterable[FetchedBatch], loader: Loader) -> None:
        """`rows` are those of all ranks, and `fetched` is this rank's part of them."""
        self.rows, self._loader = rows, loader
        self._pending, self._received = iter(fetched), list[FetchedBatch]()
        self._failure: InputError | None = None
        self.last_batch: Batch | None = None

    def batches(
        self, rows_at_once: int, frozen_rows_at_once: int | None = None, answers_at_once: int = 1
    ) -> Iterator[Batch]:
        """Rows whose image tokens are frozen go apart from the others."""
        mean_supervised = self._loader.split.stats.mean_supervised(self.rows)
        for fetched in self._fetched():
            pairs = list(zip(fetched.indices, map(self._loader.freezes, fetched.rows), strict=True))
            for frozen, size in ((True, frozen_rows_at_once or rows_at_once), (False, rows_at_once)):
                for indices in in_batches([index for index, freezes in pairs if freezes == frozen], size):
                    self.last_batch = None  # Its features make room for the next.
                    batch = self._loader.assemble(fetched.only(indices))
                    self.last_batch = replace(batch, mean_supervised=mean_supervised)
                    del batch
                    yield self.last_batch

    def totals(self) -> dict[str, mx.array]:
        """Sums over this rank's rows that its batches do not give, once those have been gone through."""
        return {}

    def figures(self, totals: dict[str, mx.array]) -> dict[str, float]:
        """For the log, from the totals of all ranks."""
        return {}

    def example(self) -> dict[str, Any] | None:
        """Something of it for the log to show, now and then."""
        return None

    def is_ready(self) -> bool:
        """Whether its first batch can be made with no work on the device. A failure waits for `batches`."""
        try:
            return next(self._fetched()).is_cached
        except InputError as error:
            self._failure = error
            return False

    def only(self, rows: list[int]) -> "Update":
        return Update(rows, [fetched.only(rows) for fetched in self._fetched()], self._loader)

    def _fetched(self) -> Iterator[FetchedBatch]:
        if self._failure:
            raise self._failure
        yield from list(self._received)
        for fetched in self._pending:
            self._received.append(fetched)
            yield fetched
