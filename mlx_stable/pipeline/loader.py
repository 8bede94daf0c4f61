"""The prefetching loader. Workers read, decode and tokenize; the calling thread does all MLX work."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import mlx.core as mx

from mlx_stable.pipeline.batch import Batch
from mlx_stable.pipeline.features import FeatureSource, FetchedImage
from mlx_stable.pipeline.split import Split
from mlx_stable.pipeline.stopwatch import Stopwatch
from mlx_stable.pipeline.tokens import TokenizedRow


@dataclass(frozen=True)
class FetchedBatch:
    """What a worker hands over. It holds no MLX array, as those belong to the thread that made them."""

    indices: Sequence[int]
    rows: list[TokenizedRow]
    images: dict[str, FetchedImage]
    """By content hash, so that rows which share an image share the work on it."""


@dataclass
class Loader:
    split: Split
    features: FeatureSource
    stopwatch: Stopwatch
    workers: int

    def fetch(self, indices: Sequence[int]) -> FetchedBatch:
        batch = FetchedBatch(indices, [], {})
        for index in indices:
            with self.split.examples.blaming(index):
                with self.stopwatch("tokenize"):
                    row = self.split.tokenize(index)
                batch.rows.append(row)
                for placed in row.images:
                    if self.features.recipe and placed.image.digest not in batch.images:
                        batch.images[placed.image.digest] = self.features.fetch(placed)
        return batch

    def assemble(self, fetched: FetchedBatch) -> Batch:
        encoded: dict[str, mx.array] = {}
        for index, row in zip(fetched.indices, fetched.rows, strict=True):
            for placed in row.images:
                if (digest := placed.image.digest) in fetched.images and digest not in encoded:
                    with self.split.examples.blaming(index):
                        encoded[digest] = self.features.features(placed, fetched.images[digest])
        return Batch(fetched.indices, fetched.rows, encoded, self.features.encodes)

    def load(self, indices: Sequence[int]) -> Batch:
        """One batch, now, on this thread."""
        return self.assemble(self.fetch(indices))

    def prefetch(self, batches: Iterable[Sequence[int]]) -> Generator[FetchedBatch, None, None]:
        """The batches in order, with at most `workers + 1` waiting. Close it to stop the workers."""
        upcoming = iter(batches)
        if self.workers == 0:
            for indices in upcoming:
                with self.stopwatch("wait"):
                    fetched = self.fetch(indices)
                yield fetched
            return
        pool = ThreadPoolExecutor(self.workers, thread_name_prefix="loader")
        queue: deque[Future[FetchedBatch]] = deque()
        try:
            queue.extend(pool.submit(self.fetch, indices) for indices in islice(upcoming, self.workers + 1))
            while queue:
                with self.stopwatch("wait"):
                    fetched = queue.popleft().result()
                queue.extend(pool.submit(self.fetch, indices) for indices in islice(upcoming, 1))
                yield fetched
        finally:
            pool.shutdown(cancel_futures=True)


def in_batches(indices: Iterable[int], size: int) -> Iterator[list[int]]:
    remaining = iter(indices)
    while batch := [int(index) for index in islice(remaining, size)]:
        yield batch
