"""A table with a column of 0 and 1 for each class, as Roboflow's `_classes.csv` is."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_stable.core import events
from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data import columns
from mlx_stable.data.formats.base import Entry, Format
from mlx_stable.data.formats.photo_ids import UNNAMED, is_sample_submission, photo_column, photo_rows
from mlx_stable.data.formats.source import Source
from mlx_stable.data.values import is_blank

_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_ROBOFLOW = "_classes.csv"
_ROBOFLOWS_NO_CLASS = "unlabeled"
_NOTES = ("split", "subset", "fold", "note", "notes", "remark", "remarks", "comment", "comments")


def _flag(cell: Any) -> bool | None:
    """None for a cell that is neither 0 nor 1."""
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(0.0 if is_blank(cell) else float(str(cell).replace(",", ".")))
    return _WORDS.get(str(cell).casefold())


def _flags(source: Source, file: Path, cells: dict[str, Any]) -> dict[str, bool | None]:
    def is_class(name: str) -> bool:
        if (key := columns.canonical(name)) in source.hints.ignored:
            return False
        if file.name == _ROBOFLOW:  # Here even a name such as `key` is a class.
            return key != _ROBOFLOWS_NO_CLASS
        return key not in _NOTES and not columns.is_id_or_source(name)

    return {name: _flag(cell) for name, cell in cells.items() if is_class(name)}


def _files_of(source: Source, files: list[Path]) -> list[Path]:
    def has_class_columns(file: Path, row: dict[str, Any]) -> bool:
        if (key := photo_column(source, row)) is None or row.keys() & source.hints.named_columns:
            return False
        flags = _flags(source, file, {name: cell for name, cell in row.items() if name != key})
        if file.name == _ROBOFLOW:
            return bool(flags)
        odd = list(flags.values()).count(None)
        if len(flags) < 2 or row.keys() & set(columns.ANY_ANSWER) or 2 * odd > len(flags):
            return False
        with events.listening(alone=True):
            rows = [_flags(source, file, cells).values() for _, cells in photo_rows(source, [file]) if cells]
        # A few other values are mistakes, which are reported. Many make a table of counts or grades.
        return 2 * sum(None not in own for own in rows) > len(rows) and any(map(any, rows))

    tables = source.tables(files) if source.hints.needs_answers else ()
    return [file for file, row in tables if not is_sample_submission(file) and has_class_columns(file, row)]


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    for entry, cells in photo_rows(source, files):
        flags = _flags(source, entry.file, cells)
        source.categories.update(flags)
        entry.labels["labels"] = [name for name, flag in flags.items() if flag]
        if entry.file.name != _ROBOFLOW:
            entry.columns = {name: cell for name, cell in cells.items() if name not in flags}
        if any(is_blank(cells[name]) for name in flags):
            entry.remark("an empty cell is taken as 0.")
        if odd := next((name for name, flag in flags.items() if flag is None), None):
            entry.fault = BadRow(f"the column {excerpt(odd)} holds {excerpt(cells[odd])}. Make it 0 or 1.")
        yield entry


FORMAT = Format(
    "a table with a column for each class",
    "the columns that hold a 1 in {files}",
    _files_of,
    _read,
    unlisted=UNNAMED,
)
