"""Plain tables: files whose rows each hold their own question and answer."""

import re
from pathlib import Path

from mlx_stable.core.errors import InputError
from mlx_stable.data import columns, folders, objects, split_names, text_files
from mlx_stable.data.formats import arrow
from mlx_stable.data.formats.source import Source
from mlx_stable.data.tables import SpooledTable, Table

SUFFIXES = (*text_files.SUFFIXES, ".parquet")


def read(source: Source, path: Path) -> Table:
    if path.suffix.lower() == ".parquet":
        return arrow.read_parquet(path, source.folder).taken_for("a table")
    table = SpooledTable(str(path), source.folder, source.records(path))
    table.warn(path, *source.remarks)
    return table.taken_for("a table")


def has_answers(source: Source, path: Path) -> bool:
    if path.suffix.lower() == ".parquet" or source.is_predicted(path):
        return True
    names = {*columns.ANY_ANSWER, *columns.CHOSEN, objects.COLUMN, *source.hints.answer_columns}
    return not names.isdisjoint(source.first_row(path))


def of_folder(folder: Path) -> list[Path]:
    """The folder's own tables, or else those in its `data` folder, as on the Hub."""
    files = _directly_in(folder)
    return _directly_in(folder / "data") if not files and (folder / "data").is_dir() else files


def by_split(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for file in files:
        found.setdefault(split_names.of_file(file), []).append(file)
    for split, shards in found.items():
        if len({re.sub(r"\d+", "", shard.name) for shard in shards}) > 1:
            names = ", ".join(shard.name for shard in shards)
            raise InputError(
                f"{folder} has several files for the split {split!r}: {names}. Name one with --dataset."
            )
    return found


def _directly_in(folder: Path) -> list[Path]:
    """Workbooks and gzip files count last: they may be only notes on the data, or its source."""
    entries = folders.visible_entries(folder)
    tables = [
        e for e in entries if folders.is_table(e) and not e.name.startswith("dataset_info") and e.is_file()
    ]
    if plain := [table for table in tables if table.suffix.lower() in SUFFIXES]:
        return plain
    has_others = sum(map(Path.is_dir, entries)) > 1 or sum(entry.suffix == ".txt" for entry in entries) > 1
    return [table for table in tables if not has_others or split_names.of_file(table) in split_names.SPLITS]
