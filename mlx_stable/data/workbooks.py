"""An Excel workbook -> numbered records, with each cell as the text that Excel shows."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.data import columns, grids, limits
from mlx_stable.data.item_sheets import FILE_COLUMNS, ItemSheet, Rows, UnreadSheet
from mlx_stable.data.predictions import written

Extent = tuple[int, int] | tuple[None, None]
"""A number of rows and of columns."""

_FILLED_CELL = re.compile(rb"<(?:\w++:)?c(?:\s[^<>]*+)?(?<!/)>\s*+<[^/]")
_PLACE = re.compile(rb"""\sr=["']([A-Za-z]{1,3})(\d+)["']""")
_LONGEST_TAG = 1000


class Joining(NamedTuple):
    """Which other sheets become columns of the main one. Names are canonical."""

    sheets: Collection[str] = ()
    image_column: str | None = None
    needs_answers: bool = False
    """False for rows that are only to be answered."""


_NO_JOINING = Joining()


def read_records(
    path: Path, remarks: list[str], joining: Joining = _NO_JOINING, as_stored: bool = False
) -> grids.Records:
    """With `as_stored`, a cell is read by its value, and its format does not count."""
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # Its warnings concern styles and extensions.
    try:
        require_modest_size(path)
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            extents = {sheet: _extent(sheet) for sheet in visible}
            sheets = [sheet for sheet in visible if any(map(any, _lines(sheet, extents[sheet])))]
            if sheets:
                yield from _joined(
                    path, {sheet: extents[sheet] for sheet in sheets}, joining, as_stored, remarks
                )
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save it again as .xlsx, without a password."
        ) from error


def _joined(
    path: Path, extents: dict[Any, Extent], joining: Joining, as_stored: bool, remarks: list[str]
) -> grids.Records:
    """The rows of the main sheet, with a column for each sheet of items that is asked for."""
    heads = {sheet: _head(_lines(sheet, extent)) for sheet, extent in extents.items()}

    def rank(sheet: Any) -> tuple[bool, ...]:
        """The first sheet may be a cover, or hold the items, even in `predict`'s workbook."""
        is_items = columns.canonical(sheet.title) in set(joining.sheets) - heads[sheet]
        return (
            columns.KNOWN.isdisjoint(heads[sheet]),
            is_items,
            not heads[sheet] >= {"file", *written.RESULT_COLUMNS},
        )

    def records(sheet: Any) -> grids.Records:
        _require_few_cells(path, sheet.title, *extents[sheet])
        return _records(path, _lines(sheet, extents[sheet], as_stored))

    main, *others = sorted(extents, key=rank)
    if not others:
        return records(main)
    rows, unread = list(records(main)), []
    for sheet in others:
        name = columns.canonical(sheet.title)
        is_free = name not in _headings(rows)
        if name in joining.sheets and is_free:
            _join(path, ItemSheet(sheet.title, list(records(sheet))), rows, joining, remarks)
            continue
        unread.append(repr(sheet.title))
        if (
            joining.needs_answers
            and not joining.sheets
            and is_free
            and not heads[sheet].isdisjoint(FILE_COLUMNS)
        ):
            _offer(sheet.title, rows)
    if unread:
        remarks.append(
            f"only the sheet {main.title!r} is read, and not {', '.join(unread)}. Add a sheet of line items "
            "to --answer-column by its name, and save any other as a file of its own."
        )
    return iter(rows)


def _head(lines: Iterator[list[str]]) -> set[str]:
    """The cells among which the column names are, in canonical form."""
    return set(map(columns.canonical, chain.from_iterable(islice(lines, grids.HEADER_WITHIN))))


def _headings(rows: Rows) -> set[str]:
    return set(map(columns.canonical, next((row for _, row in rows if isinstance(row, dict)), ())))


def _join(path: Path, sheet: ItemSheet, rows: Rows, joining: Joining, remarks: list[str]) -> None:
    for number, item in sheet.rows:
        if isinstance(item, BadRow):
            raise InputError(f"{path}, sheet {sheet.title!r}, row {number}: {item}")
    link = sheet.link(rows, joining.image_column) if sheet.rows and rows else ("", "")
    if link is None:
        raise InputError(
            f"{path}: the sheet {sheet.title!r} cannot be joined to the main sheet. Give both a column "
            "'file' that names each row's image."
        )
    sheet.join(rows, link, remarks)
    # The reader of predict's output shares out the items itself, since it knows those that each row had.
    if not written.is_output(path, _headings(rows)):
        sheet.tell_apart(rows, link, remarks, is_strict=joining.needs_answers)


def _offer(title: str, rows: Rows) -> None:
    if _headings(rows).isdisjoint(columns.ANY_ANSWER) and columns.canonical(title) not in columns.KNOWN:
        for _, row in rows:
            if isinstance(row, dict):
                row[title] = UnreadSheet()


def _records(path: Path, lines: Iterator[list[str]]) -> grids.Records:
    from mlx_stable.data.cell_text import ERROR

    first = list(islice(lines, grids.HEADER_WITHIN))
    width = max(map(len, first))
    padded = (cells + [""] * (width - len(cells)) for cells in chain(first, lines))
    first = list(islice(padded, grids.HEADER_WITHIN))
    filled = next((index for index, cells in enumerate(first) if any(cells)), 0)
    skipped = max(grids.header_candidates(first), default=((), filled))[1]
    for number, record in grids.records(path, chain(first, padded), skipped, "Give every column a name."):
        cells = record.items() if isinstance(record, dict) else ()
        faults = (f"the column {name!r} shows {cell[1:]}" for name, cell in cells if cell.startswith(ERROR))
        yield number, BadRow(f"{fault}. Mend its formula.") if (fault := next(faults, None)) else record


def require_modest_size(path: Path) -> None:
    """The stated sizes can be trusted, since zipfile unpacks no more of a member than its stated size."""
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > (most := limits.most_unpacked(path.stat().st_size)):
        raise InputError(
            f"{path} unpacks to {unpacked // 10**6:,} MB, which is over the limit of {most // 10**6:,} MB "
            "for a file of its size. Save its rows as CSV."
        )


def _extent(sheet: Any) -> Extent:
    """The last row and column that hold a value. None for a sheet whose cells do not say where they are.

    A sheet's own size counts cells that are only formatted, and openpyxl takes minutes to visit those.
    """
    from openpyxl.utils import column_index_from_string

    last_row, letters, carried = 0, set[bytes](), b""
    with sheet._get_source() as source:
        while chunk := source.read(1 << 22):
            for cell in _FILLED_CELL.finditer(carried + chunk):
                if not (place := _PLACE.search(cell[0])):
                    return None, None
                last_row = max(last_row, int(place[2]))
                letters.add(place[1])
            carried = chunk[-_LONGEST_TAG:]
    return last_row, max((column_index_from_string(one.decode()) for one in letters), default=0)


def _require_few_cells(path: Path, title: str, rows: int | None, width: int | None) -> None:
    if rows and width and rows * width > limits.WORKBOOK_CELLS:
        raise InputError(
            f"{path}: the sheet {title!r} has values as far as row {rows:,} and column {width:,}, "
            f"which is over the limit of {limits.WORKBOOK_CELLS:,} cells. Clear any stray value, or save "
            "the rows as CSV."
        )


def _lines(sheet: Any, extent: Extent, as_stored: bool = False) -> Iterator[list[str]]:
    from mlx_stable.data import cell_text  # Importing openpyxl at the top would slow every command.

    rows, width = extent
    sheet.reset_dimensions()  # Some programs state a size that leaves rows out.
    for cells in sheet.iter_rows(max_row=rows, max_col=width) if rows != 0 else ():
        yield list(map(cell_text.read_stored if as_stored else cell_text.read, cells))
