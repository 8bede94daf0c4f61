"""The prefetching loader. Workers read, decode and tokenize; the calling thread does all MLX work."""

from collections import deque
from collections.abc import Container, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import mlx.core as mx

from mlx_stable.processing.batch import Batch
from mlx_stable.processing.features import FeatureSource, FetchedImage
from mlx_stable.processing.split import Split
from mlx_stable.processing.tokens import TokenizedRow


@dataclass(frozen=True)
class FetchedBatch:
    """What a worker hands over. It holds no MLX array, as those belong to the thread that made them."""

    indices: Sequence[int]
    rows: list[TokenizedRow]
    images: dict[str, FetchedImage]
    """By content hash. Each is dropped once it is used, and fetched again if it is needed again."""

    def only(self, indices: Container[int]) -> "FetchedBatch":
        kept = [number for number, index in enumerate(self.indices) if index in indices]
        return FetchedBatch([self.indices[n] for n in kept], [self.rows[n] for n in kept], self.images)


@dataclass
class Loader:
    split: Split
    features: FeatureSource
    workers: int

    def fetch(self, indices: Sequence[int]) -> FetchedBatch:
        batch = FetchedBatch(indices, [], {})
        for index in indices:
            with self.split.examples.blaming(index):
                with self.features.stopwatch("tokenize"):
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
                if self.features.recipe and (digest := placed.image.digest) not in encoded:
                    with self.split.examples.blaming(index):
                        encoded[digest] = self.features.features(placed, fetched.images.pop(digest, None))
        return Batch(fetched.indices, fetched.rows, encoded, self.features.encodes)

    def load(self, indices: Sequence[int]) -> Batch:
        """One batch, now, on this thread."""
        return self.assemble(self.fetch(indices))

    def prefetch(self, batches: Iterable[Sequence[int]]) -> Generator[FetchedBatch, None, None]:
        """The batches in order, with at most `workers + 1` waiting. Close it to stop the workers."""
        upcoming, stopwatch = iter(batches), self.features.stopwatch
        if self.workers == 0:
            for indices in upcoming:
                with stopwatch("wait"):
                    fetched = self.fetch(indices)
                yield fetched
            return
        pool = ThreadPoolExecutor(self.workers, thread_name_prefix="loader")
        queue: deque[Future[FetchedBatch]] = deque()
        try:
            queue.extend(pool.submit(self.fetch, indices) for indices in islice(upcoming, self.workers + 1))
            while queue:
                with stopwatch("wait"):
                    fetched = queue.popleft().result()
                queue.extend(pool.submit(self.fetch, indices) for indices in islice(upcoming, 1))
                yield fetched
        finally:
            pool.shutdown(cancel_futures=True)
