"""The one thread that owns a `Session`, since MLX's arrays belong to the thread that made them."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar
from weakref import WeakSet

import mlx.core as mx

_Result = TypeVar("_Result")


class ModelThread:
    """Runs jobs one at a time, in order. Make the session in a job, and use it only in jobs."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._context = contextvars.copy_context()  # Jobs send their events to the maker's listeners.
        self._jobs = WeakSet[Future[Any]]()

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        """Queue a job, from any thread."""
        self._jobs.add(future := self._pool.submit(self._context.run, job))
        return future

    async def run(self, job: Callable[[], _Result]) -> _Result:
        """Await a job. If the caller is cancelled before the job starts, it never runs."""
        return await asyncio.wrap_future(self.submit(job))

    def close(self) -> None:
        """Drop the jobs that wait, and let the running one end. `Session.cancel` hastens an answer's end."""
        for job in list(self._jobs):
            job.cancel()
        # Left to the thread's own end, MLX's clean-up races with Python's exit, and can abort the process.
        self._pool.submit(mx.clear_streams)
        self._pool.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
