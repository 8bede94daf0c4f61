"""Adds up the time in each stage, across threads."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DATA_STAGES = ("wait", "preprocess", "cache_read", "cache_write")
"""The stages in which the training thread prepares inputs. The vision tower and the step are compute."""


class Stopwatch:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self._seconds: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = self.clock()
        try:
            yield
        finally:
            with self._lock:
                self._seconds[stage] += self.clock() - start

    def take(self) -> dict[str, float]:
        """The seconds in each stage since the last call. A stage that did not run reads as 0."""
        with self._lock:
            seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds
