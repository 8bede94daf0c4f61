"""The file of `predict`, as CSV or JSONL, read and written in the form in which the user last saved it."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from mlx_stable.core import storage
from mlx_stable.core.errors import InputError
from mlx_stable.data import grids, limits
from mlx_stable.data.predictions.written import FORMULA, RESULT_COLUMNS, encodable, plain
from mlx_stable.data.values import as_json, parse_json

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")

Row = dict[Any, Any]
"""Cells by column name. A CSV column with an empty or repeated name is keyed by its position."""


def as_cell(value: Any) -> str:
    """A value as CSV text. A leading apostrophe keeps a spreadsheet from running it as a formula."""
    text = encodable(value)
    return f"'{text}" if FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def column_keys(names: Sequence[str], written: Collection[str]) -> list[Any]:
    """Each column's key in a row. One that we have `written` is known in any case, and with spaces around."""
    lost = {name.strip().lower(): name for name in written if name not in names}
    keys: dict[Any, None] = {}
    for place, name in enumerate(names):
        if name not in written:
            name = lost.get(name.strip().lower(), name)
        keys[place if not name or name in keys else name] = None
    return list(keys)


class SavedElsewhere(InputError):
    """Another program has saved the file since we read or wrote it."""


class AnswerFile:
    """An answer file in JSON Lines. The other kinds override how rows are read and written."""

    is_formatted = False
    """Whether the file is a document that is saved whole, and holds more of the user's work than its rows."""

    def __init__(self, path: Path, written: Collection[str]) -> None:
        """`written` names the columns that the ledger knows."""
        self._written = {"file", *RESULT_COLUMNS, *written}
        self.path, self.rows = path, list[Row]()
        self.titles: dict[Any, str] = {}
        """Each column's heading, by its key in a row."""
        self.is_unsaved = False
        self._bom, self._line_end = "", "\n"
        self._can_append = False
        self._stamp = self._current_stamp()

    def load(self, encoding: str | None, is_torn: Callable[[str], bool]) -> None:
        """`is_torn` says whether the text of an incomplete last row was left by a killed `predict`."""
        content = self.path.read_bytes() if self.path.exists() else b""
        detected: str = json.detect_encoding(content)
        try:
            text = content.decode(detected)
        except UnicodeError as error:
            if error.reason == "unexpected end of data":  # type: ignore[attr-defined]
                text = content.decode(detected, "ignore")  # A kill has cut a character in two.
            elif encoding is None:
                raise InputError(
                    f"{self.path} is not saved as Unicode, so it stays as it is. Save it as UTF-8, or name "
                    "its encoding, as in --encoding cp1252."
                ) from error
            else:
                text, detected = content.decode(encoding, "replace"), encoding
        self._bom = "" if detected == "utf-8" else "\ufeff"
        if lines := list(io.StringIO(text, newline="")):
            is_whole = self._read_lines(lines, is_torn)
            self._can_append = is_whole and text[-1] in "\r\n" and detected.startswith("utf-8")

    def add_columns(self, names: Iterable[str]) -> None:
        self.titles |= {name: as_cell(name) for name in names if name not in self.titles}

    def start_again(self) -> None:
        self.rows, self.titles, self._can_append = [], {}, False

    def append(self, cells: Row) -> None:
        self.rows.append(row := self.as_row(cells))
        if not self._can_append:
            return self.rewrite()
        self._require_unchanged()
        with self.path.open("ab") as file:
            file.write(self.text_of(row).encode(errors="backslashreplace"))
        self._stamp = self._current_stamp()
        return None

    def rewrite(self) -> None:
        self._require_unchanged()
        lines = chain([self._bom, self._heading()], map(self.text_of, self.rows))
        encoded = (line.encode(errors="backslashreplace") for line in lines)
        storage.write_atomically(self.path.resolve(), encoded)
        self._mark_saved()
        self._can_append = True

    def keep_a_copy(self) -> Path:
        names = (self.path.with_stem(f"{self.path.stem}-earlier{number or ''}") for number in count())
        copy = next(name for name in names if not name.exists())
        storage.write_atomically(copy, self.path.read_bytes())
        return copy

    @property
    def was_saved_elsewhere(self) -> bool:
        return self._current_stamp() != self._stamp

    def comparable(self, column: str, value: Any) -> str:
        """A text that is the same for a value that we wrote and for its cell, until that is edited."""
        return plain(value)

    def left_over(self, cells: Row) -> Row:
        """What the file still holds of a deleted row that comes back with these cells."""
        return {}

    def shade(self, row: Row, columns: Collection[str]) -> None:
        """Mark just these cells of the row as doubtful, if the file can show that."""

    def as_row(self, cells: Row) -> Row:
        """Convert cells to the form in which the file holds them."""
        return dict(cells)

    def text_of(self, row: Row) -> str:
        return as_json(row, "a cell") + self._line_end

    def _heading(self) -> str:
        return ""

    def _read_lines(self, lines: list[str], is_torn: Callable[[str], bool]) -> bool:
        """Returns False if a torn last row was left out."""
        self._line_end = _line_end(lines[0]) or self._line_end
        for number, line in enumerate(lines, 1):
            row = None
            with suppress(ValueError):
                row = parse_json(line)
            if isinstance(row, dict):
                self.rows.append(row)
                self.titles |= {name: name for name in row}
            elif number == len(lines) and line.startswith("{") and is_torn(line):
                return False
            elif line.strip():
                raise self._damaged(number, "it is no JSON object")
        return True

    def _damaged(self, line: int, cause: str) -> InputError:
        return InputError(
            f"{self.path} cannot be read at line {line:,}: {cause}. It stays as it is. Mend that line, or "
            "choose another --output-path."
        )

    def _lacks_our_columns(self) -> InputError:
        return InputError(
            f"{self.path} is in the way: it has no columns 'file' and 'answer', so it stays as it is. If "
            "they were renamed, undo that. Otherwise move it, or choose another --output-path."
        )

    def _mark_saved(self) -> None:
        self._stamp = self._current_stamp()
        self.is_unsaved = False

    def _current_stamp(self) -> tuple[int, int] | None:
        with suppress(FileNotFoundError):
            return (status := self.path.stat()).st_size, status.st_mtime_ns
        return None

    def _require_unchanged(self) -> None:
        if self.was_saved_elsewhere:
            raise SavedElsewhere(
                f"{self.path} was saved by another program while it was being written. Those changes stay. "
                "Run the command again to go on."
            )


class CsvAnswerFile(AnswerFile):
    def __init__(self, path: Path, written: Collection[str]) -> None:
        super().__init__(path, written)
        self._line_end, self._delimiter = "\r\n", ","
        self._above_header = ""

    def add_columns(self, names: Iterable[str]) -> None:
        before = len(self.titles)
        super().add_columns(names)
        self._can_append &= len(self.titles) == before

    def as_row(self, cells: Row) -> Row:
        return {name: as_cell(value) for name, value in cells.items() if name in self.titles}

    def text_of(self, row: Row) -> str:
        # Keep the writer's default line end, so that it quotes cells with either \r or \n.
        csv.writer(buffer := io.StringIO(), delimiter=self._delimiter).writerow(map(row.get, self.titles))
        return buffer.getvalue().removesuffix("\r\n") + self._line_end

    def _heading(self) -> str:
        return self._above_header + self.text_of(self.titles)

    def _read_lines(self, lines: list[str], is_torn: Callable[[str], bool]) -> bool:
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
        start = self._find_header(lines)
        self._above_header = "".join(lines[:start])
        self._line_end = _line_end(lines[start]) or self._line_end
        reader, done = csv.reader(lines[start:], delimiter=self._delimiter, strict=True), start
        try:
            self._name_columns(next(reader))
            named, done = len(self.titles), start + reader.line_num
            for cells in reader:
                is_short = start + reader.line_num == len(lines) and len(cells) < named
                if is_short and not _line_end(lines[-1]) and is_torn("".join(lines[done:])):
                    return False
                self.titles |= dict.fromkeys(range(len(self.titles), len(cells)), "")
                self.rows.append(dict.fromkeys(self.titles, "") | dict(zip(self.titles, cells, strict=False)))
                done = start + reader.line_num
        except csv.Error as error:
            if "end of data" in str(error) and is_torn("".join(lines[done:])):
                return False
            raise self._damaged(done + 1, f"a quote is out of place ({error})") from error
        return True

    def _find_header(self, lines: list[str]) -> int:
        """The index of the line with our column names. Also sets the delimiter."""
        for place, line in enumerate(islice(lines, grids.HEADER_WITHIN)):
            for self._delimiter in ",;\t":
                names = {name.strip().lower() for name in next(csv.reader([line], delimiter=self._delimiter))}
                if names >= {"file", "answer"}:
                    return place
        raise self._lacks_our_columns()

    def _name_columns(self, titles: list[str]) -> None:
        names = [title[1:] if as_cell(title[1:]) == title else title for title in titles]
        self.titles |= dict(zip(column_keys(names, self._written), titles, strict=True))


def _line_end(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]
