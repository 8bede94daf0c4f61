"""One worksheet, as rows under a header. Only the cells that are asked for are changed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise
from typing import Any

from openpyxl.cell import MergedCell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.cell_range import CellRange

from mlx_stable.core.errors import InputError
from mlx_stable.data import grids
from mlx_stable.data.values import as_text
from mlx_stable.predict import workbook_cells
from mlx_stable.predict.answer_file import Row, column_keys

NOTED = ("noted",)
"""The key of a row's mark that the user has attached something to it, such as a comment."""

_LAST_ROW = 1_048_576
_NARROWEST, _WIDEST = 12, 50
_ROWS_FOR_WIDTH = 200


def used_cells(sheet: Any) -> Iterator[Any]:
    """The cells with a value or a comment. `iter_rows` would also create every empty cell among them."""
    return (cell for cell in sheet._cells.values() if cell.value is not None or cell.comment)


class Grid:
    def __init__(self, sheet: Any, header: int) -> None:
        self.sheet, self._header = sheet, header
        self._lines: dict[int, list[Any]] = defaultdict(list)
        for cell in used_cells(sheet):
            if cell.row >= header:
                self._lines[cell.row].append(cell)
        width = max((cell.column for cells in self._lines.values() for cell in cells), default=0)
        titles = [_title(sheet.cell(header, column)) for column in range(1, width + 1)]
        self.columns = {key: column for column, key in enumerate(column_keys(titles), 1)}
        """Each column's number, by its key in a row."""
        # Formulas that the user has filled down in advance do not make a row.
        filled = (at for at, cells in self._lines.items() if any(cell.data_type != "f" for cell in cells))
        self._numbers = sorted(set(filled) - {header})
        self._last = max(self._numbers, default=header)
        self._added: list[Any] = []
        self._removed: list[int] = []

    @classmethod
    def find(cls, sheet: Any, names: Collection[str]) -> "Grid | None":
        """The grid under the first line that has all these column names."""
        lines = defaultdict(set)
        for cell in used_cells(sheet):
            if cell.row <= grids.HEADER_WITHIN:
                lines[cell.row].add(_title(cell).strip().lower())
        wanted = {name.strip().lower() for name in names}
        header = min((number for number, titles in lines.items() if titles >= wanted), default=None)
        return cls(sheet, header) if header else None

    @classmethod
    def create(cls, book: Any, title: str, place: int | None = None) -> "Grid":
        sheet = book.create_sheet(title, place)
        sheet.freeze_panes = "B2"
        sheet.auto_filter.ref = "A1:A1"
        return cls(sheet, 1)

    def rows(self) -> Iterator[tuple[int, Row]]:
        keys = list(self.columns)
        for number in self._numbers:
            cells = self._lines[number]
            row = dict.fromkeys(keys) | {keys[cell.column - 1]: workbook_cells.read(cell) for cell in cells}
            yield number, row | ({NOTED: True} if any(cell.comment for cell in cells) else {})

    def add_columns(self, names: Iterable[Any]) -> None:
        for name in names:
            if name not in self.columns:
                self.columns[name] = len(self.columns) + 1
                workbook_cells.write(cell := self._cell(self._header, name), name, as_typed=True)
                cell.font = Font(name=cell.font.name, size=cell.font.size, bold=True)
                self._added.append(name)

    def add_row(self, names: Collection[Any]) -> int:
        """The number of the next row below the others in which these columns are free."""
        ours = {self.columns.get(name) for name in names}
        self._last += 1
        while any(cell.column in ours for cell in self._lines.get(self._last, ())):
            self._last += 1
        if self._last > _LAST_ROW:
            raise InputError(
                f"The sheet {self.sheet.title!r} is full, with {_LAST_ROW:,} rows. Give --output-path a "
                ".csv file for this many answers."
            )
        return self._last

    def write(self, number: int, cells: Row) -> None:
        for name, value in cells.items():
            if name in self.columns:
                workbook_cells.write(self._cell(number, name), value, as_typed=name == "file")

    def shade(self, number: int, doubtful: Collection[Any], among: Iterable[Any]) -> None:
        for name in among:
            if name in self.columns:
                workbook_cells.shade(self.sheet.cell(number, self.columns[name]), name in doubtful)

    def remove(self, number: int) -> None:
        self.write(number, dict.fromkeys(self.columns))
        self.shade(number, (), self.columns)
        self._removed.append(number)

    def finish(self, may_move_rows: bool) -> None:
        """Close the gaps of removed rows, size the new columns, and let filters and tables cover all rows."""
        if self._removed and may_move_rows and not self._is_tied_to_rows():
            self._close_gaps()
        for name in self._added:
            self._fit(self.columns[name])
        last = max(self._last, self._header + 1)
        if self._starts_at_header(self.sheet.auto_filter.ref):
            width = len(self.columns) if self._added else None
            self.sheet.auto_filter.ref = _stretched(self.sheet.auto_filter.ref, last, width)
        for table in self.sheet.tables.values():
            if self._starts_at_header(table.ref) and not table.totalsRowCount:
                table.ref = _stretched(table.ref, last)
                if table.autoFilter:
                    table.autoFilter.ref = table.ref

    def _cell(self, number: int, name: Any) -> Any:
        cell = self.sheet.cell(number, self.columns[name])
        if isinstance(cell, MergedCell):
            merged = next(one for one in self.sheet.merged_cells.ranges if cell.coordinate in one)
            self.sheet.unmerge_cells(merged.coord)
        return self.sheet.cell(number, self.columns[name])

    def _starts_at_header(self, reference: str | None) -> bool:
        return bool(reference) and CellRange(reference).min_row == self._header

    def _is_tied_to_rows(self) -> bool:
        """Whether the sheet has something that openpyxl would leave behind if cells moved."""
        sheet = self.sheet
        has_own_rows = any(row.hidden or row.customHeight for row in sheet.row_dimensions.values())
        has_links = any(cell.hyperlink for cell in used_cells(sheet))
        return bool(has_own_rows or has_links or sheet.merged_cells.ranges or sheet.tables or sheet._images)

    def _close_gaps(self) -> None:
        edges = pairwise([*sorted(self._removed), self._last + 1])
        for gaps, (gap, end) in enumerate(edges, 1):
            if end > gap + 1:
                self.sheet.move_range(CellRange(None, 1, gap + 1, len(self.columns), end - 1), rows=-gaps)
        self._last -= len(self._removed)

    def _fit(self, column: int) -> None:
        sizes = self.sheet.column_dimensions
        if any(size.min and size.min <= column <= size.max for size in sizes.values()):
            return  # The user has given this column a width.
        numbers = range(self._header, min(self._last, self._header + _ROWS_FOR_WIDTH) + 1)
        longest = max(len(_title(self.sheet.cell(number, column))) for number in numbers)
        # A heading needs room for its filter's button.
        sizes[get_column_letter(column)].width = min(max(longest + 4, _NARROWEST), _WIDEST)


def _title(cell: Any) -> str:
    return as_text(workbook_cells.read(cell), "a cell")


def _stretched(reference: str, last_row: int, last_column: int | None = None) -> str:
    area = CellRange(reference)
    last_column = max(area.max_col, last_column or 0)
    return str(CellRange(None, area.min_col, area.min_row, last_column, max(area.max_row, last_row)).coord)
