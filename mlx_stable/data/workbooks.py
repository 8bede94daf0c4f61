"""An Excel workbook -> numbered records, with each cell as the text that Excel shows."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.data import columns, grids

_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_ERROR = "\0"
"""The prefix for a cell that shows an error. No real cell can hold this character."""


def read_records(path: Path, remarks: list[str]) -> grids.Records:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # Its warnings concern styles and extensions.
    try:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            sheets = [sheet for sheet in visible if any(map(any, _lines(sheet)))]
            sheets.sort(key=lambda sheet: not _has_known_column(sheet))  # The first sheet may be a cover.
            if len(sheets) > 1:
                remarks.append(
                    f"only the sheet {sheets[0].title!r} is read, and not {sheets[1].title!r}. "
                    "Save any other as a file of its own."
                )
            yield from _records(path, _lines(sheets[0])) if sheets else ()
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save it again as .xlsx, without a password."
        ) from error


def _has_known_column(sheet: Any) -> bool:
    cells = chain.from_iterable(islice(_lines(sheet), grids.HEADER_WITHIN))
    return not columns.KNOWN.isdisjoint(map(columns.canonical, cells))


def _records(path: Path, lines: Iterator[list[str]]) -> grids.Records:
    first = list(islice(lines, grids.HEADER_WITHIN))
    width = max(map(len, first))
    padded = (cells + [""] * (width - len(cells)) for cells in chain(first, lines))
    first = list(islice(padded, grids.HEADER_WITHIN))
    filled = next((index for index, cells in enumerate(first) if any(cells)), 0)
    skipped = max(grids.header_candidates(first), default=((), filled))[1]
    for number, record in grids.records(path, chain(first, padded), skipped, "Give every column a name."):
        cells = record.items() if isinstance(record, dict) else ()
        faults = (f"the column {name!r} shows {cell[1:]}" for name, cell in cells if cell.startswith(_ERROR))
        yield number, BadRow(f"{fault}. Mend its formula.") if (fault := next(faults, None)) else record


def _lines(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs state a size that leaves rows out.
    return ([_text(cell) for cell in cells] for cells in sheet.iter_rows())


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return _ERROR + value if cell.data_type == "e" else str(value).replace("_x000D_", "").strip()
    if not (style := _NUMBER_FORMAT.fullmatch(cell.number_format or "")):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    thousands, whole, decimals, percent = style.groups("")
    width = len(whole) + (len(decimals) + 1 if decimals else 0)
    return f"{value * (100 if percent else 1):0{width}{',' if thousands else ''}.{len(decimals)}f}{percent}"
