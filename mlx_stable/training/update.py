"""The data of one optimizer update."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_stable.processing.batch import Batch
from mlx_stable.processing.loader import FetchedBatch, Loader
from mlx_stable.processing.sampler import in_batches


class Update:
    """An update's batches can be iterated again, for all or some rows, which is how the guard retries.

    The rows' tokens are kept for a retry. Their images are not, as one update's may fill the memory.
    """

    def __init__(self, rows: list[int], fetched: Iterable[FetchedBatch], loader: Loader) -> None:
        """`rows` lists the rows of all ranks, and `fetched` is this rank's part."""
        self.rows, self.loader = rows, loader
        self._pending, self._received = iter(fetched), list[FetchedBatch]()
        self.loss_inputs: dict[str, Any] = {}
        """The objective's inputs that depend on all the update's rows."""
        self.last_batch: Batch | None = None

    def batches(self, rows_at_once: int, frozen_rows_at_once: int | None = None) -> Iterator[Batch]:
        """Rows with frozen image tokens are batched apart from the others."""
        for fetched in self._fetched():
            pairs = list(zip(fetched.indices, map(self.loader.freezes, fetched.rows), strict=True))
            for frozen, size in ((True, frozen_rows_at_once or rows_at_once), (False, rows_at_once)):
                for indices in in_batches([index for index, freezes in pairs if freezes == frozen], size):
                    self.last_batch = None  # Free the last batch's features before making the next.
                    self.last_batch = replace(
                        self.loader.assemble(fetched.only(indices)), loss_inputs=self.loss_inputs
                    )
                    yield self.last_batch

    def totals(self) -> dict[str, mx.array]:
        """Further sums over this rank's rows. They are complete once `batches` has run."""
        return {}

    def figures(self, totals: dict[str, mx.array]) -> dict[str, float]:
        """Further metrics for the log, from the totals of all ranks."""
        return {}

    def only(self, rows: list[int]) -> "Update":
        return Update(rows, [fetched.only(rows) for fetched in self._fetched()], self.loader)

    def _fetched(self) -> Iterator[FetchedBatch]:
        yield from list(self._received)
        for fetched in self._pending:
            self._received.append(fetched)
            yield fetched
