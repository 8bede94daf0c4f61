"""The .xlsx file of `predict`: a sheet of answers, and a sheet for each field that is a list of objects.

In a row, such a field is one cell that holds its items, as in the other files. Each save starts from the
workbook as it was read, and writes only what has changed since. So the user's sheets, formulas and formats
stay, and a save that is interrupted leaves nothing half done.
"""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any

from mlx_stable.core import events, storage
from mlx_stable.core.errors import InputError
from mlx_stable.data import workbooks
from mlx_stable.data.item_sheets import telling_columns
from mlx_stable.data.predictions.written import ANSWERS_SHEET, plain
from mlx_stable.predict import workbook_archive, workbook_cells
from mlx_stable.predict.answer_file import AnswerFile, Row
from mlx_stable.predict.workbook_grid import NOTED, Grid
from mlx_stable.predict.workbook_items import ItemFields, Placed, by_owner, item_sheets


@dataclass
class _Origin:
    """What the workbook held of a row when it was read."""

    row: Row
    number: int | None = None
    cells: Row = field(default_factory=dict)
    items: dict[str, Placed] = field(default_factory=dict)
    doubtful: Collection[str] | None = None
    """The columns to shade, or None if the shading stays as it is."""


class WorkbookAnswerFile(AnswerFile):
    is_formatted = True

    def __init__(
        self,
        path: Path,
        written: Collection[str],
        item_fields: ItemFields,
        lists_before: ItemFields,
        warn_once: Callable[[str], None],
    ) -> None:
        super().__init__(path, written)
        self._item_fields, self._lists_before = item_fields, lists_before
        self._lists = item_sheets(item_fields, lists_before)
        self._content, self._title = b"", ANSWERS_SHEET
        self._results: workbook_archive.Results = {}
        self._origins: dict[int, _Origin] = {}
        self._discarded: list[str] = []
        """The titles of our sheets that are to be made anew."""
        self._needs_copy = False
        self._warn_once = warn_once

    def load(self, encoding: str | None, is_torn: Callable[[str], bool]) -> None:
        self._content = self.path.read_bytes() if self.path.exists() else b""
        if not self._content:
            return
        try:
            workbooks.require_modest_size(self.path)
            book = workbook_archive.read(self._content)
            answers, lists = self._find_answers(book), self._find_lists(book)
            sheets = [grid.sheet for grid in (answers, *lists.values())]
            self._results = workbook_archive.results_of(self._content, sheets)
            self._needs_copy = workbook_archive.is_fragile(self._content)
        except InputError:
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            OSError,
            LookupError,
            ValueError,
            TypeError,
            SyntaxError,
        ) as error:
            raise InputError(
                f"{self.path} cannot be read as a workbook ({error}), so it stays as it is. Save it again as "
                ".xlsx, without a password, or choose another --output-path."
            ) from error
        self._title = answers.sheet.title
        self.titles = {key: str(key) for key in (*answers.columns, *lists)}
        for column in self._lists.keys() & answers.columns.keys() - lists.keys():
            del self._lists[column]  # An earlier adapter's field was no list, so it has a column.
        for number, row in self._rows_of(answers):
            self.rows.append(row)
            self._origins[id(row)] = _Origin(row, number)
        for column, grid in lists.items():
            self._read_items(column, grid)
        for origin in self._origins.values():
            origin.cells = dict(origin.row)

    def start_again(self) -> None:
        super().start_again()
        found = [sheet.title for sheet in self._lists.values() if sheet.is_found]
        self._discarded += [self._title, *found] if self._content else []
        self._lists, self._origins = item_sheets(self._item_fields, {}), {}
        self._results = {}

    def comparable(self, column: str, value: Any) -> str:
        if (sheet := self._lists.get(column)) is None:
            return workbook_cells.comparable(value)
        # The items' order does not count, since sorting their sheet corrects nothing.
        gists = sorted(map(sheet.gist, sheet.rows_for(value)))
        return repr(gists) if gists else ""

    def left_over(self, cells: Row) -> Row:
        found = {column: sheet.left_for(cells) for column, sheet in self._lists.items()}
        return {column: self._lists[column].items_in(rows) for column, rows in found.items() if rows}

    def append(self, cells: Row) -> None:
        origin = _Origin(self.as_row(cells), cells=self.left_over(cells))
        for name in origin.cells:
            origin.items[name] = self._lists[name].take(self._lists[name].left_for(cells), cells)
        self._origins[id(origin.row)] = origin
        self.rows.append(origin.row)
        self.is_unsaved = True

    def as_row(self, cells: Row) -> Row:
        row = {name: value for name, value in cells.items() if name in self.titles}
        if any(workbook_cells.is_too_long(row[name]) for name in row.keys() - self._lists.keys()):
            self._warn_once(
                f"A workbook's cell holds {workbook_cells.MOST_CHARACTERS:,} characters, so longer text in "
                f"{self.path} is shortened, and ends in \u2026. A .csv or .jsonl file holds all of it."
            )
        return row

    def shade(self, row: Row, columns: Collection[str]) -> None:
        self._origins[id(row)].doubtful = columns
        self.is_unsaved = True

    def rewrite(self) -> None:
        self._require_unchanged()
        book = workbook_archive.read(self._content)
        self._write_into(book)
        content = workbook_archive.as_bytes(book, self._results)

        def if_still_unchanged() -> Iterator[bytes]:
            yield content
            self._require_unchanged()  # A large workbook takes seconds to make.

        self._warn_of_other_programs()
        storage.write_atomically(self.path.resolve(), if_still_unchanged())
        self._mark_saved()

    def _find_answers(self, book: Any) -> Grid:
        ours = self._written - self._lists.keys()
        sheets = sorted(book.worksheets, key=lambda sheet: sheet.title.lower() != self._title.lower())
        if grid := next(filter(None, (Grid.find(sheet, ("file", "answer"), ours) for sheet in sheets)), None):
            return grid
        raise self._lacks_our_columns()

    def _find_lists(self, book: Any) -> dict[str, Grid]:
        """The sheets of items, by their titles, or else by their columns if the user has renamed them."""
        found = {}
        by_title = {sheet.title.lower(): sheet for sheet in book.worksheets}
        taken = {sheet.title.lower() for sheet in self._lists.values()}
        for column, items in self._lists.items():
            if sheet := by_title.get(items.title.lower()):
                grid = Grid.find(sheet, ["file"], items.columns)
            else:
                names = ["file", *items.columns]
                others = (sheet for title, sheet in by_title.items() if title not in taken)
                grids = filter(None, (Grid.find(sheet, names) for sheet in others))
                grid = next(
                    (grid for grid in grids if "answer" not in grid.columns or "answer" in names), None
                )
            if sheet and not grid:
                raise InputError(
                    f"{self.path} stays as it is, since its sheet {sheet.title!r} has no column 'file'. "
                    "If the column was renamed, undo that. If the sheet is your own, rename it."
                )
            if grid:
                found[column] = grid
                taken.add(grid.sheet.title.lower())
        return found

    def _rows_of(self, grid: Grid) -> Iterator[tuple[int, Row]]:
        for number, row in grid.rows():
            # The user may have made the file's name a link, with a formula.
            place = grid.sheet.title, grid.sheet.cell(number, grid.columns["file"]).coordinate
            link = self._results.get(place)
            yield number, row | ({"file": link.value} if link and link.value else {})

    def _by_file(self) -> dict[str, list[Row]]:
        namesakes = defaultdict(list)
        for row in self.rows:
            namesakes[plain(row.get("file"))].append(row)
        return namesakes

    def _read_items(self, column: str, grid: Grid) -> None:
        sheet = self._lists[column]
        sheet.title, sheet.is_found = grid.sheet.title, True
        before = self._lists_before.get(sheet.name, sheet.keys)
        # A column that the user has deleted does not come back.
        sheet.keys = [
            key
            for key, title in zip(sheet.keys, sheet.columns, strict=True)
            if title in grid.columns or key not in before
        ]
        namesakes = self._by_file()
        sheet.unclaimed |= by_owner(self._rows_of(grid), namesakes)
        for rows in namesakes.values():
            for row, share in zip(rows, sheet.claim(rows), strict=True):
                self._origins[id(row)].items[column] = share
                row[column] = sheet.items_in(share)
                row |= {NOTED: True} if sheet.is_noted(share) else {}

    def _write_into(self, book: Any) -> None:
        for title in self._discarded:
            book.remove(book[title])
        is_new = self._discarded or not self._content
        answers = Grid.create(book, ANSWERS_SHEET, 0) if is_new else self._find_answers(book)
        answers.add_columns(name for name in self.titles if name not in self._lists)
        kept = set(map(id, self.rows))
        for key, origin in self._origins.items():
            if key in kept:
                self._write_row(answers, origin)
            elif origin.number:
                answers.remove(origin.number)
        grids = [answers]
        inputs = list(takewhile(lambda name: name != "answer", self.titles))
        telling = [name for name in telling_columns(self._by_file().values()) if name in inputs]
        for column, sheet in self._lists.items():
            if column in self.titles:
                grid = Grid.find(book[sheet.title], ["file"], sheet.columns) if sheet.is_found else None
                grids.append(grid := grid or Grid.create(book, sheet.title))
                marks = [name for name in telling if name not in sheet.columns]
                grid.add_columns(["file", *sheet.columns, *marks])
                for key, origin in self._origins.items():
                    self._write_items(grid, column, origin, origin.row if key in kept else {}, marks)
        # openpyxl does not adjust a formula when the cells that it names move.
        may_move_rows = not workbook_archive.has_formulas(book)
        for grid in grids:
            grid.finish(may_move_rows)

    def _write_row(self, grid: Grid, origin: _Origin) -> None:
        cells = {name: value for name, value in origin.row.items() if name not in self._lists}
        number = origin.number or grid.add_row(cells)
        grid.write(
            number, {name: value for name, value in cells.items() if value is not origin.cells.get(name)}
        )
        if origin.doubtful is not None:
            grid.shade(number, origin.doubtful, grid.columns if origin.number else origin.doubtful)

    def _write_items(self, grid: Grid, column: str, origin: _Origin, row: Row, marks: list[str]) -> None:
        sheet, placed = self._lists[column], origin.items.get(column, {})
        columns = sheet.columns
        numbers = list(placed)
        now, then = row.get(column), origin.cells.get(column)
        if now is not then and self.comparable(column, now) != self.comparable(column, then):
            numbers = []
            for number, cells in zip_longest(placed, sheet.rows_for(now)):
                if cells:
                    numbers.append(number or grid.add_row(["file", *columns]))
                    grid.write(numbers[-1], cells)
                elif sheet.is_noted(placed):  # The rows stay, so that each note keeps its place.
                    grid.write(number, dict.fromkeys(columns))
                    grid.shade(number, (), columns)
                else:
                    grid.remove(number)
        is_renamed = origin.number and plain(row.get("file")) != plain(origin.cells["file"])
        for number in numbers:
            if row and (number not in placed or is_renamed):
                grid.write(number, {"file": row["file"]})
            typed = placed.get(number, {})
            grid.write(number, {name: row[name] for name in marks if name in row and name not in typed})
            if origin.doubtful is not None:
                grid.shade(number, columns if column in origin.doubtful else (), columns)

    def _warn_of_other_programs(self) -> None:
        if self._needs_copy:
            events.warn(
                f"{self.path} has charts, pictures or other parts that may be simplified or lost when "
                f"answers are added. The workbook as you saved it is now in {self.keep_a_copy()}."
            )
            self._needs_copy = False
        name = self.path.name
        # Excel's and LibreOffice's marks of an open file. They outlive a crash, so they stop nothing.
        if any(self.path.with_name(mark).exists() for mark in (f"~${name}", f".~lock.{name}#")):
            self._warn_once(
                f"{self.path} seems to be open in a spreadsheet, which shows new answers only when you "
                "open it again. You can save it there. Your changes stay, and predict puts back the answers "
                "that are missing then, in this run or the next."
            )
