"""JSONL, JSON and CSV files -> numbered records.

The standard library parses them. Arrow would turn `007` into 7, refuse a file that mixes
string and typed content, and stop at the first bad line.
"""

import csv
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.data import columns, grids, limits
from mlx_stable.data.grids import Records
from mlx_stable.data.values import parse_json

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")

_TOO_LONG = f"the row is over the limit of {limits.ROW_BYTES // 10**6} MB. Keep images in files of their own."


def suffix_of(path: Path) -> str:
    """The file's suffix, ignoring a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(path: Path, encoding: str | None) -> Records:
    with open_text(path, encoding) as file:
        yield from _csv(path, file) if suffix_of(path) in (".csv", ".tsv", ".txt") else _json(path, file)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Bytes that do not decode survive as surrogates, so that the row holding them can be named."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            marked = json.detect_encoding(file.read(4))
            if isinstance(file, gzip.GzipFile):
                _require_an_end(path, file)
        encoding = encoding if encoding and marked == "utf-8" else marked
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} cannot be decoded ({error}). Save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"Cannot unpack {path} ({error}). Download or compress it again.") from error


def _require_an_end(path: Path, file: gzip.GzipFile) -> None:
    """Unpacks the file once without keeping it, since the size that a gzip file states may be false."""
    most = limits.most_unpacked(path.stat().st_size)
    while file.read(1 << 20):
        if file.tell() > most:
            raise InputError(
                f"{path} unpacks to more than the limit of {most // 10**6:,} MB for a file of its size. "
                "If it really holds that much data, unpack it with gunzip first."
            )


def _json(path: Path, file: TextIO) -> Records:
    first_line = next((line for line in _lines(file) if line is None or line.strip()), "")
    file.seek(0)
    is_array = first_line is not None and first_line.lstrip().startswith("[")
    if suffix_of(path) == ".json" or is_array:
        if (document := _json_document(path, file)) is not None:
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
    if len(text := file.read(limits.JSON_FILE_BYTES + 1)) > limits.JSON_FILE_BYTES:
        raise InputError(
            f"{path} is over the limit of 1 GB for one JSON value. Save it as .jsonl, a row to a line."
        )
    try:
        document = parse_json(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). Mend it there."
        ) from error
    except BadRow as error:
        raise InputError(f"{path}: {error}") from error
    if isinstance(document, dict) and {"images", "annotations"} <= document.keys():
        raise InputError(f"{path} holds COCO annotations, and no image is listed. Export it again, as .json.")
    if isinstance(document, dict) and not columns.KNOWN & set(map(columns.canonical, document)):
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) == 1:
            return lists[0]
    return document if isinstance(document, list) else [document]


def _lines(file: TextIO) -> Iterator[str | None]:
    """The file's lines, with None for each line over the size limit."""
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


def _csv(path: Path, file: TextIO) -> Records:
    number = 0
    try:
        heads = {d: list(islice(_cells(file, d, strict=False), grids.HEADER_WITHIN)) for d in ",;\t|"}
        candidates = [(*found, d) for d, lines in heads.items() for found in grids.header_candidates(lines)]
        _, skipped, delimiter = max(candidates, key=lambda candidate: candidate[0], default=((), 0, ","))
        fix = f"Give it a cell for each column, and put quotes around text that contains {delimiter!r}."
        for number, record in grids.records(path, _cells(file, delimiter, strict=True), skipped, fix):
            yield number, record
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1}: not valid CSV ({error}). Look for a quote that is not closed, and "
            'write a quote inside quoted text as "".'
        ) from error
