"""Whatever `--dataset` names -> its splits."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from mlx_stable.core import downloads, events
from mlx_stable.core.errors import InputError
from mlx_stable.data import annotations, image_folders, split_names, text_files, workbooks
from mlx_stable.data.tables import ArrowTable, JoinedTable, SequenceTable, Splits, SpooledTable, Table

_SUFFIXES = (*text_files.SUFFIXES, ".parquet")
_IN_MEMORY = "the in-memory data set"


class Container:
    def __init__(self, dataset: Any, encoding: str | None = None, wants_boxes: bool = False) -> None:
        """With `wants_boxes`, a folder's boxes take priority over its tables and classes."""
        is_path = isinstance(dataset, str | os.PathLike)
        self.name = os.fspath(dataset) if is_path else _IN_MEMORY
        with reading(self.name):
            if is_path:
                splits = _on_disk_or_hub(self.name, encoding, wants_boxes)
            else:
                splits = _in_memory(self.name, Path(), dataset)
        self.splits: Splits = {name: cache(load) for name, load in splits.items()}

    def find_split(self, name: str) -> str | None:
        """The split called `name`, where val, valid and dev all mean validation."""
        same = [split for split in self.splits if split_names.canonical(split) == split_names.canonical(name)]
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

    failures = OSError, ValueError, RuntimeError, pyarrow.ArrowException, datasets.exceptions.DatasetsError
    try:
        with downloads.explaining_failures(name):
            loaded = getattr(datasets, function)(*arguments, **keywords)
    except InputError:
        raise
    except failures as error:
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        if Path(name).exists():
            raise InputError(f"Cannot read {name} ({cause}). Export or download it again.") from error
        raise InputError(
            f"{name} is not a file or folder here, and did not load from the Hugging Face Hub ({cause}). "
            "Check the path or the id."
        ) from error
    return _in_memory(name, folder, loaded)


def _on_disk_or_hub(name: str, encoding: str | None, wants_boxes: bool) -> Splits:
    path = Path(name).expanduser()
    if path.suffix in annotations.yolo.SETTINGS_SUFFIXES and path.is_file():
        return annotations.read_boxes("YOLO", path.parent, list(image_folders.walk(path.parent)), encoding)
    if path.is_dir():
        if wants_boxes and (kind := annotations.kind_of(path, files := list(image_folders.walk(path)), True)):
            return annotations.read_boxes(kind, path, files, encoding)
        return _folder(path, encoding)
    if path.exists():
        return {"train": partial(_file, path, path.parent, encoding)}
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?", name) or is_table(path):
        raise InputError(f"The data set {name} does not exist. Check the path.")
    return _through_datasets(name, Path(), "load_dataset", *name.split(":"))


def _file(path: Path, folder: Path, encoding: str | None) -> Table:
    if not is_table(path):
        raise InputError(
            f"{path} is no kind of file that can be read. Save it as one of: {', '.join(_SUFFIXES)}, .xlsx."
        )
    if path.suffix.lower() == ".parquet":
        keywords = {"data_files": glob.escape(str(path)), "split": "train"}
        return _through_datasets(str(path), folder, "load_dataset", "parquet", **keywords)["train"]()
    if annotations.may_be_coco(path) and (document := annotations.coco.load(path)):
        return annotations.coco.read_file(path, document).table("train")
    remarks: list[str] = []
    if path.suffix.lower() == ".xlsx":
        records = workbooks.read_records(path, remarks)
    else:
        records = text_files.read_records(path, encoding)
    table = SpooledTable(str(path), folder, records)
    table.warn(path, *remarks)
    return table


def _folder(folder: Path, encoding: str | None, above: frozenset[Path] = frozenset()) -> Splits:
    if (folder / "dataset_dict.json").exists() or any(folder.glob("data-*.arrow")):
        return _through_datasets(str(folder), folder, "load_from_disk", str(folder))
    card = folder / "README.md"
    if card.is_file() and re.search(r"\A---.*^configs:", card.read_text(errors="replace"), re.S | re.M):
        return _through_datasets(str(folder), folder, "load_dataset", str(folder.resolve()))

    def joined(shards: list[Path]) -> Table:
        return JoinedTable.of(_file(path, folder, encoding) for path in shards)

    by_split: Splits = {split: partial(joined, files) for split, files in _tables_by_split(folder).items()}
    # Beside train.csv, a file such as labels.json is not a split.
    if named := {split: load for split, load in by_split.items() if split in split_names.SPLITS}:
        return named
    files = list(image_folders.walk(folder, above))
    has_table = any(is_table(file) and split_names.of_file(file) == "train" for file in files)
    kind = annotations.kind_of(folder, files, wants_boxes=False)
    # Label Studio puts a notes.json beside YOLO's files.
    if kind and by_split.keys() <= {"notes"} and (kind == "COCO" or not has_table):
        return annotations.read_boxes(kind, folder, files, encoding)
    pictures = image_folders.pictures_among(files)
    contents = [file.relative_to(folder).parts for file in (*pictures, *filter(is_table, files))]
    subfolders = sorted({folder / parts[0] for parts in contents if parts[1:]})
    homes = {picture.parent for picture in pictures}
    loose = {one for one in subfolders if one in homes and not _tables_by_split(one)}

    def inside(parts: list[Path], others: list[Path]) -> Table:
        table = JoinedTable.of(Container(part, encoding).select(None, "train") for part in parts)
        unused = "the folder is not named as a split, so it is left out. Name it with --dataset to use it."
        for other in others:
            table.warn(other, unused)
        return table

    if splits := split_names.of_folders(subfolders, loose):
        others = [one for one in subfolders if not any(one in parts for parts in splits.values())]
        return {split: partial(inside, parts, others) for split, parts in splits.items()}
    if by_split:
        return by_split
    if len(subfolders) == 1 and not loose and all(parts[1:] for parts in contents):
        return _folder(subfolders[0], encoding, above | {folder.resolve()})
    return {"train": partial(image_folders.read_folder, folder, files, encoding)}


def _tables_by_split(folder: Path) -> dict[str, list[Path]]:
    files = _tables_in(folder)
    if not files and (folder / "data").is_dir():
        files = _tables_in(folder / "data")
    by_split: dict[str, list[Path]] = {}
    for file in files:
        by_split.setdefault(split_names.of_file(file), []).append(file)
    for split, shards in by_split.items():
        if len({re.sub(r"\d+", "", shard.name) for shard in shards}) > 1:
            names = ", ".join(shard.name for shard in shards)
            raise InputError(
                f"{folder} has several files for the split {split!r}: {names}. Name one with --dataset."
            )
    return by_split


def _tables_in(folder: Path) -> list[Path]:
    """Workbooks and archives count last: they may be only notes on the data, or its source."""
    entries = image_folders.visible_entries(folder)
    tables = [e for e in entries if is_table(e) and not e.name.startswith("dataset_info") and e.is_file()]
    if plain := [table for table in tables if table.suffix.lower() in _SUFFIXES]:
        return plain
    has_answers = sum(map(Path.is_dir, entries)) > 1 or sum(entry.suffix == ".txt" for entry in entries) > 1
    return [table for table in tables if not has_answers or split_names.of_file(table) in split_names.SPLITS]


def is_table(path: Path) -> bool:
    return text_files.suffix_of(path) in text_files.SUFFIXES or path.suffix.lower() in (".parquet", ".xlsx")
