"""A table with a column of 0 and 1 for each class, as Roboflow's `_classes.csv` is."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_stable.core import events
from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data import columns
from mlx_stable.data.formats.base import Entry, Format
from mlx_stable.data.formats.photo_ids import photo_column, photo_rows
from mlx_stable.data.formats.source import Source

_YES = re.compile(r"1([.,]0+)?|true|yes", re.I)
_NO = re.compile(r"0([.,]0+)?|false|no|", re.I)
_ROBOFLOW = "_classes.csv"
_NO_CLASS = "unlabeled"


def _is_flag(cell: Any) -> bool:
    return bool(_YES.fullmatch(text := str(cell)) or _NO.fullmatch(text))


def _class_cells(source: Source, file: Path, cells: dict[str, Any]) -> dict[str, Any]:
    """In Roboflow's file every column is a class, even one with a name such as `key`."""
    others = {
        *source.hints.ignored,
        *([_NO_CLASS] if file.name == _ROBOFLOW else ["split", "subset", "fold"]),
    }
    return {
        name: "" if cell is None else cell
        for name, cell in cells.items()
        if columns.canonical(name) not in others
        and (file.name == _ROBOFLOW or not columns.is_id_or_source(name))
    }


def _files_of(source: Source, files: list[Path]) -> list[Path]:
    def has_class_columns(file: Path, row: dict[str, Any]) -> bool:
        if (key := photo_column(source, row)) is None or row.keys() & source.hints.named_columns:
            return False
        flags = _class_cells(source, file, {name: cell for name, cell in row.items() if name != key})
        if file.name == _ROBOFLOW:
            return bool(flags)
        if len(flags) < 2 or row.keys() & set(columns.ANY_ANSWER) or not all(map(_is_flag, flags.values())):
            return False
        with events.listening(alone=True):
            rows = [_class_cells(source, file, cells) for _, cells in photo_rows(source, [file]) if cells]
        # A few other values are mistakes, which are reported. Many make a table of counts or grades.
        is_mostly_flags = 2 * sum(all(map(_is_flag, row.values())) for row in rows) > len(rows)
        return is_mostly_flags and any(_YES.fullmatch(str(cell)) for row in rows for cell in row.values())

    tables = source.tables(files) if source.hints.needs_answers else ()
    return [
        file
        for file, row in tables
        if not file.stem.startswith("sample_sub") and has_class_columns(file, row)
    ]


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    for entry, cells in photo_rows(source, files):
        flags = _class_cells(source, entry.file, cells)
        source.categories.update(flags)
        entry.labels["labels"] = [name for name, cell in flags.items() if _YES.fullmatch(str(cell))]
        entry.columns = {n: cell for n, cell in cells.items() if n not in flags and n.casefold() != _NO_CLASS}
        if odd := next((name for name, cell in flags.items() if not _is_flag(cell)), None):
            entry.fault = BadRow(f"the column {excerpt(odd)} holds {excerpt(flags[odd])}. Make it 0 or 1.")
        yield entry


FORMAT = Format(
    "a table with a column for each class",
    "the columns that hold a 1 in {files}",
    _files_of,
    _read,
    unlisted="an image that no row names is left out.",
)
