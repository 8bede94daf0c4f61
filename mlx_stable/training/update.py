"""The data of one optimizer update."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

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
        self.last_batch: Batch | None = None

    def batches(self, rows_at_once: int) -> Iterator[Batch]:
        mean_supervised = self._loader.split.stats.mean_supervised(self.rows)
        for fetched in self._fetched():
            for indices in in_batches(fetched.indices, rows_at_once):
                self.last_batch = None  # Its features make room for the next.
                batch = self._loader.assemble(fetched.only(indices))
                self.last_batch = replace(batch, mean_supervised=mean_supervised)
                del batch
                yield self.last_batch

    def only(self, rows: list[int]) -> "Update":
        return Update(rows, [fetched.only(rows) for fetched in self._fetched()], self._loader)

    def _fetched(self) -> Iterator[FetchedBatch]:
        yield from list(self._received)
        for fetched in self._pending:
            self._received.append(fetched)
            yield fetched
