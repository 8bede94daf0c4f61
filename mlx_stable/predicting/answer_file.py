"""The CSV or JSONL file of `predict`, which grows a row at a time and can be taken up again."""

import csv
import fcntl
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from mlx_stable import storage
from mlx_stable.data import limits
from mlx_stable.data.values import as_json, as_text, parse_json
from mlx_stable.errors import InputError
from mlx_stable.predicting.inputs import RESULT_COLUMNS

FORMAT_VERSION = 1
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")

Row = Mapping[str, Any]


def as_cell(value: Any) -> str:
    """A spreadsheet shows a cell that starts with an apostrophe as text."""
    text = as_text(value, "a cell").encode(errors="backslashreplace").decode()
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class AnswerFile:
    def __init__(self, path: Path, columns: Iterable[str], added: Iterable[str] = ()) -> None:
        """`columns` come from the input, and `added` ones from the task."""
        self.path, self._is_csv = path, path.suffix.lower() == ".csv"
        self._inputs = list(columns)
        self._columns = [*self._inputs, *RESULT_COLUMNS, *added]
        self._origin = path.with_name(f".{path.name}.json")
        """Says what gave the answers, for which a CSV file has no place."""
        self._is_torn = False

    def key(self, row: Row) -> int:
        """Known by its input's cells, whether it is read back or yet to be answered."""
        return hash(tuple(as_cell(row.get(name)) for name in self._inputs))

    @contextmanager
    def claimed(self, settings: str, overwrite: bool) -> Iterator[None]:
        """`settings` stands for all that the answers depend on."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            is_begun = self.path.exists() and self.path.stat().st_size > 0
            if is_begun and not self._is_ours(any_columns=overwrite):
                raise InputError(
                    f"{self.path} is in the way, and holds no answers for these inputs, so it stays as "
                    "it is. Move it, or choose another --output-path."
                )
            with self._origin.open("a+") as origin:
                try:
                    fcntl.flock(origin, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"Another command is writing {self.path}. Wait for it to end.") from None
                origin.seek(0)
                before, now = (
                    origin.read(),
                    json.dumps({"format_version": FORMAT_VERSION, "settings": settings}),
                )
                if is_begun and not overwrite and before not in ("", now):
                    raise InputError(
                        f"{self.path} holds the answers of another adapter, prompt or setting. "
                        "Pass --overwrite to replace them, or choose another --output-path."
                    )
                if overwrite or not is_begun:
                    self._rewrite([])
                origin.truncate(0)
                print(now, end="", file=origin, flush=True)
                yield
        except OSError as error:
            raise InputError(
                f"Cannot write {self.path}: {error.strerror}. Run the command again to go on."
            ) from error

    def rows(self) -> Iterator[Row]:
        """Without a last one that a kill cut short."""
        with self.path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            if not self._is_csv:
                yield from (self._parse(line) for line in self._whole_lines(file))
                return
            csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
            lines = csv.reader(self._whole_lines(file), strict=True)
            try:
                next(lines, None)
                yield from (dict(zip(self._columns, cells, strict=True)) for cells in lines if cells)
            except (csv.Error, ValueError) as error:
                if "end of data" not in str(error):
                    raise self._damaged(lines.line_num) from error
                self._is_torn = True

    def drop(self, is_stale: Callable[[Row], bool]) -> None:
        if any([is_stale(row) for row in self.rows()]) or self._is_torn:  # noqa: C419 - to the end, for a tear
            self._rewrite(row for row in self.rows() if not is_stale(row))

    def append(self, row: Row) -> None:
        with self.path.open("ab") as file:
            file.write(self._line(row))

    def _rewrite(self, rows: Iterable[Row]) -> None:
        header = [{name: name for name in self._columns}] if self._is_csv else []
        storage.write_atomically(self.path, map(self._line, chain(header, rows)))
        self._is_torn = False

    def _line(self, row: Row) -> bytes:
        if not self._is_csv:
            return as_json(row, "a cell").encode(errors="backslashreplace") + b"\n"
        csv.writer(buffer := io.StringIO()).writerow(as_cell(row.get(name)) for name in self._columns)
        return buffer.getvalue().encode()

    def _whole_lines(self, file: Iterable[str]) -> Iterator[str]:
        """A lone carriage return inside a cell ends a line too, but never the file."""
        held = ""
        for line in file:
            if (held := held + line).endswith("\n"):
                yield from [held] if self._is_csv or held.strip() else []
                held = ""
        self._is_torn |= bool(held)

    def _parse(self, line: str) -> Row:
        try:
            if isinstance(row := parse_json(line), dict):
                return row
        except ValueError:
            pass
        raise self._damaged(line[:40])

    def _damaged(self, line: object) -> InputError:
        return InputError(f"{self.path} is damaged at the line {line!r}. Mend it, or pass --overwrite.")

    def _is_ours(self, any_columns: bool) -> bool:
        with self.path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            first = file.readline(limits.ROW_BYTES)
        if self._is_csv:
            names = next(csv.reader([first]))
            if not any_columns:
                return names == list(map(as_cell, self._columns))
            return names[:1] == ["file"] and "\0".join(RESULT_COLUMNS) in "\0".join(names)
        is_torn = not first.endswith("\n") and self._origin.exists()
        return first.startswith('{"file": ') and (is_torn or all(f'"{n}": ' in first for n in RESULT_COLUMNS))
