"""Whatever `--dataset` names -> its splits."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.data import archives, folders, split_names
from mlx_stable.data.formats import arrow, recognition
from mlx_stable.data.formats.source import Hints
from mlx_stable.data.tables import JoinedTable, Splits, Table

_IN_MEMORY = "the in-memory data set"


class Container:
    def __init__(self, dataset: Any, hints: Hints) -> None:
        is_path = isinstance(dataset, str | os.PathLike)
        self.name = os.fspath(dataset) if is_path else _IN_MEMORY
        with reading(self.name):
            splits = (
                _on_disk_or_hub(self.name, hints) if is_path else arrow.in_memory(self.name, Path(), dataset)
            )
        self.splits: Splits = {name: cache(load) for name, load in splits.items()}

    def find_split(self, name: str) -> str | None:
        """The split called `name`, where val, valid and dev all mean validation."""
        return split_names.find(name, self.splits)

    def select(self, expression: str | None, default: str) -> Table:
        """The rows of a split expression such as `train[:20%]`. Without one, `default` or the only split."""
        only = next(iter(self.splits)) if len(self.splits) == 1 else None
        if expression is None:
            expression = self.find_split(default) or only or default
        if expression in self.splits:
            return self._load(expression)
        tables = {}
        for name in (term.partition("[")[0].strip() for term in expression.split("+")):
            stands_for_all = only == "train" and name in (default, Path(self.name).stem)
            if not (split := self.find_split(name) or (only if stands_for_all else None)):
                raise InputError(f"{self.name} has no split {name!r}. Choose from: {', '.join(self.splits)}.")
            tables[name] = self._load(split)
        return tables[expression] if expression in tables else _slice(expression, tables)

    def _load(self, split: str) -> Table:
        with reading(self.name), events.phase(f"Reading {self.name}"):
            return self.splits[split]()


def _slice(expression: str, tables: dict[str, Table]) -> Table:
    from datasets import ReadInstruction

    try:
        cuts = ReadInstruction.from_spec(expression).to_absolute({name: len(t) for name, t in tables.items()})
    except ValueError as error:
        raise InputError(
            f"Cannot read the split {expression!r} ({error}). Write it like train[:20%] or train[100:200]."
        ) from error
    return JoinedTable([(tables[cut.splitname], range(cut.from_, cut.to)) for cut in cuts])


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or name}: {error.strerror or error}.") from error


def _on_disk_or_hub(name: str, hints: Hints) -> Splits:
    if (path := Path(name).expanduser()).exists():
        with events.phase(f"Reading {name}"):
            return recognition.read_path(path, hints)
    is_file_name = folders.is_table(path) or archives.is_archive(path) or path.suffix in (".xml", ".txt")
    if is_file_name or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?", name):
        raise InputError(f"The data set {name} does not exist. Check the path.")
    return arrow.from_hub(name)
