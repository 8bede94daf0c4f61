"""The one thread that owns a `Session`, since MLX's arrays belong to the thread that made them."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

_Result = TypeVar("_Result")


class ModelThread:
    """Runs jobs one at a time, in order. Make the session in a job, and use it only in jobs."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._context = contextvars.copy_context()  # Jobs send their events to the maker's listeners.

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        """Queue a job, from any thread."""
        return self._pool.submit(self._context.run, job)

    async def run(self, job: Callable[[], _Result]) -> _Result:
        """Await a job. If the caller is cancelled before the job starts, it never runs."""
        return await asyncio.wrap_future(self.submit(job))

    def close(self) -> None:
        """Drop the jobs that wait, and let the running one end. `Session.cancel` hastens an answer's end."""
        self._pool.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
