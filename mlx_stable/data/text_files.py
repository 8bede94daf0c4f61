"""JSONL, JSON and CSV files -> numbered records.

These use the standard parsers and not Arrow's, which would turn `007` into 7, refuse a file that mixes
string and typed content, and stop at the first bad line.
"""

import csv
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from mlx_stable import console
from mlx_stable.data import columns, limits
from mlx_stable.errors import BadRow, InputError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")

Records = Iterator[tuple[int, Any]]
"""A row number with its record, or with the `BadRow` that says why there is none."""

_TOO_LONG = f"the row is over the limit of {limits.ROW_BYTES // 10**6} MB. Keep images in files of their own."
_CONTAINERS = (dict, list, tuple)
_TOO_DEEP = f"the row nests more than {limits.NESTING} levels deep. Flatten it."


def read(path: Path) -> Records:
    with open_text(path) as file:
        try:
            yield from _csv(path, file) if path.suffix.lower() in (".csv", ".tsv") else _json(path, file)
        except UnicodeError as error:
            raise InputError(f"{path} cannot be decoded ({error}). Save it as UTF-8.") from error


def open_text(path: Path) -> TextIO:
    """Bytes that are not UTF-8 survive as surrogates, so that the row holding them can be named."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="surrogateescape")


def parse_json(text: str) -> Any:
    """Numbers stay the text they were written as, so an answer of 1.50 keeps its zero."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None


def require_shallow(value: Any, depth: int = 0) -> None:
    if isinstance(value, _CONTAINERS):
        if depth >= limits.NESTING:
            raise BadRow(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str):
                require_shallow(item, depth + 1)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if record[key] != value:
                raise BadRow(f"the key {console.excerpt(key)} has two values in one object. Keep one.")
    return record


_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_unique
)


def _json(path: Path, file: TextIO) -> Records:
    first_line = next((line for line in _lines(file) if line is None or line.strip()), "")
    file.seek(0)
    is_array = first_line is not None and first_line.lstrip().startswith("[")
    if path.suffix.lower() == ".json" or is_array:
        document = _json_document(path, file)
        if document is not None:
            yield from enumerate(document, 1)
            return
        file.seek(0)
    for number, line in enumerate(_lines(file), 1):
        try:
            if line is None:
                raise BadRow(_TOO_LONG)
            if line.strip():
                yield number, parse_json(line.lstrip("\ufeff"))
        except json.JSONDecodeError as error:
            cause = f"the line is not valid JSON ({error.msg}, column {error.colno})"
            yield number, BadRow(f"{cause}. Write one whole JSON object on each line.")
        except BadRow as error:
            yield number, error


def _json_document(path: Path, file: TextIO) -> list[Any] | None:
    """The rows of a file that is one JSON value, or None if it is JSON Lines after all."""
    if path.stat().st_size > limits.JSON_FILE_BYTES:
        raise InputError(
            f"{path} is over the limit of 1 GB for one JSON value. Save it as .jsonl, a row to a line."
        )
    try:
        document = parse_json(file.read())
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). Mend it there."
        ) from error
    except BadRow as error:
        raise InputError(f"{path}: {error}") from error
    if isinstance(document, dict) and not columns.KNOWN & set(map(columns.canonical, document)):
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) == 1:
            return lists[0]
    return document if isinstance(document, list) else [document]


def _lines(file: TextIO) -> Iterator[str | None]:
    """Lines, with None in place of one that is too long to hold."""
    while line := file.readline(limits.ROW_BYTES):
        if len(line) < limits.ROW_BYTES:
            yield line
            continue
        while line and not line.endswith("\n"):
            line = file.readline(1 << 20)
        yield None


def _cells(file: TextIO, delimiter: str, strict: bool) -> Iterator[list[str]]:
    def lines() -> Iterator[str]:
        for line in _lines(file):
            if line is None:
                raise csv.Error(f"a line is over the limit of {limits.ROW_BYTES // 10**6} MB")
            yield line

    file.seek(0)
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
    for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=strict):
        yield [cell.strip() for cell in cells]


def _find_header(file: TextIO) -> tuple[str, int]:
    """The delimiter, and how many records, such as a title, come before the column names."""
    candidates = []
    for delimiter in ",;\t|":
        records = list(islice(_cells(file, delimiter, strict=False), 20))
        for index, cells in enumerate(records):
            names = {columns.canonical(cell) for cell in cells if cell}
            known = bool(names & columns.KNOWN)
            if len(names) > 1 or (known and index == 0):
                # A title can hold a delimiter by chance, but is seldom as wide as the rows below it.
                below = [len(record) for record in records[index + 1 :] if any(record)]
                fits = 2 * below.count(len(cells)) >= len(below)
                candidates.append(
                    ((known and len(names) > 1, fits, known, -index, len(names)), delimiter, index)
                )
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else (",", 0)


def _csv(path: Path, file: TextIO) -> Records:
    number = 0
    try:
        delimiter, skipped = _find_header(file)
        records = _cells(file, delimiter, strict=True)
        titles = [cells for cells in islice(records, skipped) if any(cells)]
        header = next(records, [])
        names = [columns.canonical(name) for name in header if name]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{path} has two columns named {console.excerpt(repeated[0])}. Rename one.")
        if titles:
            console.note(f"{path}: skipped {console.plural(len(titles), 'line')} above the column names.")
        needed = max((index + 1 for index, name in enumerate(header) if name), default=0)
        for number, cells in enumerate(records, 1):
            if cells == header:
                console.note(f"{path}, row {number}: skipped, as it repeats the column names.")
            elif any(cells[needed:]) or (any(cells) and len(cells) < needed):
                fix = (
                    f"Give it a cell for each column, and put quotes around text that contains {delimiter!r}."
                )
                yield (
                    number,
                    BadRow(f"the row has {console.plural(len(cells), 'cell')} for {needed} columns. {fix}"),
                )
            elif any(cells):
                yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1}: not valid CSV ({error}). Look for a quote that is not closed, and "
            'write a quote inside quoted text as "".'
        ) from error
