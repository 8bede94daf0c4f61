"""Whatever `--dataset` names -> its splits."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from mlx_stable import progress
from mlx_stable.data import image_folders, text_files
from mlx_stable.data.tables import ArrowTable, JoinedTable, SequenceTable, SpooledTable, Table
from mlx_stable.errors import InputError

Splits = dict[str, Callable[[], Table]]

_SUFFIXES = (*text_files.SUFFIXES, ".parquet")
_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_IN_MEMORY = "the in-memory data set"


class Container:
    def __init__(self, dataset: Any) -> None:
        is_path = isinstance(dataset, str | os.PathLike)
        self.name = os.fspath(dataset) if is_path else _IN_MEMORY
        with _reading(self.name):
            splits = _on_disk_or_hub(self.name) if is_path else _in_memory(_IN_MEMORY, Path(), dataset)
        self.splits: Splits = {name: cache(load) for name, load in splits.items()}

    def find_split(self, name: str) -> str | None:
        """The split called `name`, where val, valid and dev all mean validation."""
        same = [split for split in self.splits if _canonical(split) == _canonical(name)]
        return name if name in self.splits else next(iter(same), None)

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
        with _reading(self.name), progress.phase(f"Reading {self.name}"):
            return self.splits[split]()


def _canonical(split: str) -> str:
    return _SPLIT_NAMES.get(split.casefold(), split)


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
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or name}: {error.strerror or error}.") from error


def _in_memory(name: str, folder: Path, dataset: Any) -> Splits:
    import datasets

    def table(label: str, rows: Any) -> Table:
        if isinstance(rows, datasets.Dataset):
            return ArrowTable(label, folder, rows)
        if isinstance(rows, datasets.IterableDataset | str | bytes | Mapping) or not hasattr(rows, "__len__"):
            raise InputError(
                f"{label} must be a path, a datasets.Dataset or a list of dicts, not {type(rows).__name__}."
            )
        return SequenceTable(label, folder, rows.to_dict("records") if hasattr(rows, "iloc") else rows)

    if isinstance(dataset, Mapping):
        return {str(split): partial(table, f"{name} ({split})", rows) for split, rows in dataset.items()}
    return {"train": partial(table, name, dataset)}


def _through_datasets(name: str, folder: Path, function: str, *arguments: Any, **keywords: Any) -> Splits:
    import datasets
    import pyarrow

    try:
        loaded = getattr(datasets, function)(*arguments, **keywords)
    except (
        OSError,
        ValueError,
        RuntimeError,
        pyarrow.ArrowException,
        datasets.exceptions.DatasetsError,
    ) as error:
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        if Path(name).exists():
            raise InputError(f"Cannot read {name} ({cause}). Export or download it again.") from error
        raise InputError(
            f"{name} is not a file or folder here, and did not load from the Hugging Face Hub ({cause}). "
            "Check the path or the id."
        ) from error
    return _in_memory(name, folder, loaded)


def _on_disk_or_hub(name: str) -> Splits:
    path = Path(name).expanduser()
    if path.is_dir():
        return _folder(path)
    if path.exists():
        return {"train": partial(_file, path)}
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?", name) or path.suffix.lower() in _SUFFIXES:
        raise InputError(f"The data set {name} does not exist. Check the path.")
    return _through_datasets(name, Path(), "load_dataset", *name.split(":"))


def _file(path: Path, folder: Path | None = None) -> Table:
    folder = folder or path.parent
    if path.suffix.lower() == ".parquet":
        import glob

        splits = _through_datasets(
            str(path), folder, "load_dataset", "parquet", data_files=glob.escape(str(path)), split="train"
        )
        return splits["train"]()
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(
            f"{path} is not a kind of file that can be read. Save it as one of: {', '.join(_SUFFIXES)}."
        )
    return SpooledTable(str(path), folder, text_files.read(path))


def _files(paths: list[Path], folder: Path) -> Table:
    return JoinedTable.of(_file(path, folder) for path in paths)


def _folder(folder: Path) -> Splits:
    if (folder / "dataset_dict.json").exists() or any(folder.glob("data-*.arrow")):
        return _through_datasets(str(folder), folder, "load_from_disk", str(folder))
    card = folder / "README.md"
    if card.is_file() and re.search(r"\A---.*^configs:", card.read_text(errors="replace"), re.S | re.M):
        return _through_datasets(str(folder), folder, "load_dataset", str(folder.resolve()))

    entries = image_folders.visible_entries(folder)
    files = [entry for entry in entries if _is_data_file(entry)]
    if not files and (folder / "data").is_dir():
        files = [entry for entry in image_folders.visible_entries(folder / "data") if _is_data_file(entry)]
    by_split: dict[str, list[Path]] = {}
    for file in files:
        by_split.setdefault(_split_of(file), []).append(file)
    for split, shards in by_split.items():
        if len({re.sub(r"\d+", "", shard.name) for shard in shards}) > 1:
            names = ", ".join(shard.name for shard in shards)
            raise InputError(
                f"{folder} has several files for the split {split!r}: {names}. Name one with --dataset."
            )
    # Beside train.csv, a file such as labels.json is no split.
    if named := {split: shards for split, shards in by_split.items() if split in _SPLIT_NAMES.values()}:
        return {split: partial(_files, shards, folder) for split, shards in named.items()}
    subfolders = [entry for entry in entries if entry.is_dir() and entry.name.casefold() in _SPLIT_NAMES]
    if "train" in [_canonical(entry.name) for entry in subfolders]:
        return {entry.name: partial(_split_folder, entry) for entry in subfolders}
    if by_split:
        return {split: partial(_files, shards, folder) for split, shards in by_split.items()}
    return {"train": partial(image_folders.read, folder)}


def _split_folder(folder: Path) -> Table:
    return Container(folder).select(None, "train")


def _is_data_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith("dataset_info") and path.is_file()


def _split_of(file: Path) -> str:
    stem = re.sub(r"-\d+-of-\d+.*", "", file.stem)
    if stem.casefold() == "metadata":
        return "train"
    words = [word for word in re.split(r"[^a-z]+", stem.casefold()) if word in _SPLIT_NAMES]
    return _SPLIT_NAMES[words[0]] if words else stem
