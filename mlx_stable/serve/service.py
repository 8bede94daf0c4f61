"""The loaded model, its adapters and its queue: all of the server but HTTP."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from mlx_stable.core import device_errors
from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import excerpt
from mlx_stable.serve.batcher import Batcher
from mlx_stable.serve.capacity import Capacity
from mlx_stable.serve.model_thread import ModelThread
from mlx_stable.serve.refusal import Refusal
from mlx_stable.serve.served import Served
from mlx_stable.session.constraint import Vocabulary
from mlx_stable.session.shared_base import SharedBase, open_sessions

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Service:
    models: dict[str, Served]
    batcher: Batcher
    usual_rows: int
    _reader: Executor

    def find(self, name: str | None) -> Served:
        if name is None and len(self.models) == 1:
            return next(iter(self.models.values()))
        if name is not None and name in self.models:
            return self.models[name]
        choices = ", ".join(self.models)
        if name is None:
            raise Refusal(400, f"model must be given. Choose from: {choices}.", "model")
        raise Refusal(
            404, f"There is no model {excerpt(name)}. Choose from: {choices}.", "model", "model_not_found"
        )

    async def read(self, work: Callable[[], _Result]) -> _Result:
        """Parse, check or compile beside the model. One thread does it, so one image at a time is decoded."""
        return await asyncio.get_running_loop().run_in_executor(self._reader, work)


@contextmanager
def open_service(given: dict[str, Any], adapters: Sequence[str]) -> Iterator[Service]:
    """`given` are the options, without the adapters."""
    names = _names(adapters or [given["model_path"]])
    sessions = open_sessions(given, adapters)
    _ = sessions[0].folder.fingerprint  # It downloads and hashes the weights, here where Ctrl-C can stop it.
    with ModelThread() as thread, ThreadPoolExecutor(1, thread_name_prefix="reader") as reader:
        limits = ExitStack()

        def load() -> Service:
            base = SharedBase(sessions)
            vocabulary = cache(partial(Vocabulary, sessions[0].tokenizer))
            models = {}
            for name, session in zip(names, sessions, strict=True):
                base.switch_to(session)
                models[name] = Served(name, session, vocabulary)
            capacity = Capacity(base, list(models.values()))
            limits.enter_context(capacity.in_force())
            return Service(models, Batcher(thread, base, capacity), capacity.usual_rows, reader)

        with device_errors.explained():
            service = thread.submit(load).result()
        try:
            yield service
        finally:
            service.batcher.stop()
            thread.submit(limits.close).result()


def _names(paths: Sequence[str]) -> list[str]:
    """Each model is called by its folder's name, or by its path as given where names clash."""
    places = [Path(path).expanduser().resolve() for path in paths]
    for path, place in zip(paths, places, strict=True):
        if places.count(place) > 1:
            raise InputError(f"--adapter-path {path} is given twice. Give it once.")
    names = [
        place.name if Path(path).name in ("", "..") else Path(path).name
        for path, place in zip(paths, places, strict=True)
    ]
    return [
        name if names.count(name) == 1 else path.rstrip("/") for name, path in zip(names, paths, strict=True)
    ]
