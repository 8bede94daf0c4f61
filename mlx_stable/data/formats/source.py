"""The file or folder that a format reads, and what the user said about it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from mlx_stable.core import events
from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.data import columns, folders, limits, split_names, text_files, workbooks
from mlx_stable.data.grids import Records
from mlx_stable.data.predictions import written
from mlx_stable.data.values import composed

_HEAD_CHARACTERS = 1 << 14
_FIRST_ROW_CHARACTERS = 1 << 22
_SEARCH_DEPTH = 4
"""How far below a single file its photos are sought. The file may lie in a home folder."""


@dataclass(frozen=True)
class Hints:
    """The options that bear on what a file or folder is taken for. Column names are canonical."""

    cache_dir: Path
    encoding: str | None = None
    task: str = "auto"
    image_root: Path | None = None
    image_column: str | None = None
    answer_columns: frozenset[str] = frozenset()
    prompt_columns: frozenset[str] = frozenset()
    ignored: frozenset[str] = frozenset()
    needs_answers: bool = True
    """False for rows that are only to be answered."""
    answer_flag: str | None = None
    """--answer-column as the user gave it. `answer_columns` may instead be an adapter's."""
    min_confidence: float | None = None

    @property
    def named_columns(self) -> frozenset[str]:
        return self.answer_columns | self.prompt_columns


@dataclass
class Source:
    folder: Path
    hints: Hints
    only: Path | None = None
    """The one file to read. The folder then only supplies its photos."""
    outer: "Source | None" = None
    """The source that this folder is a part of."""
    remarks: list[str] = field(default_factory=list)
    categories: set[str] = field(default_factory=set)
    _first_rows: dict[Path, dict[str, Any]] = field(default_factory=dict)

    @cached_property
    def files(self) -> list[Path]:
        if self.only:
            return list(folders.nearby(self.folder, _SEARCH_DEPTH))
        if self.outer:
            return [file for file in self.outer.files if file.is_relative_to(self.folder)]
        return list(folders.walk(self.folder))

    @cached_property
    def pictures(self) -> list[Path]:
        return folders.pictures_among(self.files)

    @cached_property
    def documents(self) -> list[Path]:
        """The files that are not pictures."""
        pictures = set(self.pictures)
        return [file for file in self.files if file not in pictures]

    @cached_property
    def photo_names(self) -> set[str]:
        """Each picture's name, with and without its extension."""
        return {composed(name) for picture in self.pictures for name in (picture.stem, picture.name)}

    def is_namesake(self, file: Path) -> bool:
        """Whether a file is named after one photo. `train.json` is not, even beside a plot `train.png`."""
        is_split = folders.is_table(file) and file.stem.casefold() in (*split_names.SPLITS, "metadata")
        return not (self.only or is_split) and composed(file.stem) in self.photo_names

    def relative(self, file: Path) -> Path:
        return file.relative_to(self.folder) if file.is_relative_to(self.folder) else file

    def split_of(self, file: Path) -> str | None:
        """The innermost folder with a split's name decides."""
        parents = file.relative_to(self.folder).parent.parts if file.is_relative_to(self.folder) else ()
        return next(filter(None, map(split_names.in_name, reversed(parents))), None)

    def head(self, file: Path, length: int = _HEAD_CHARACTERS) -> str:
        """The start of a file, for recognition. A file that cannot be read is left to its reader."""
        with (
            suppress(InputError, FileNotFoundError),
            text_files.open_text(file, self.hints.encoding) as text,
        ):
            return text.read(length)
        return ""

    def head_lines(self, file: Path) -> list[str]:
        """The first whole lines that are not blank."""
        head = self.head(file)
        whole = head.rpartition("\n")[0] or head if len(head) == _HEAD_CHARACTERS else head
        return [line.strip() for line in whole.split("\n") if line.strip()]

    def lines(self, file: Path) -> list[tuple[int, str]]:
        """The lines that are not blank, with their numbers."""
        with text_files.open_text(file, self.hints.encoding) as text:
            return [(number, line.strip()) for number, line in enumerate(text, 1) if line.strip()]

    def text(self, file: Path) -> str:
        with text_files.open_text(file, self.hints.encoding) as stream:
            if len(text := stream.read(limits.JSON_FILE_BYTES + 1)) > limits.JSON_FILE_BYTES:
                raise InputError(f"{file} is over the limit of 1 GB for one file of annotations. Split it.")
        return text

    def json(self, file: Path) -> Any:
        try:
            return json.loads(self.text(file))
        except (json.JSONDecodeError, RecursionError) as error:
            raise BadRow(f"the JSON is not valid ({error}). Mend it, or export it again.") from error

    def xml(self, file: Path) -> ElementTree.Element:
        try:
            return ElementTree.parse(file, ElementTree.XMLParser(encoding=self.hints.encoding)).getroot()
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            fix = "Mend it, or name its encoding with --encoding."
            raise BadRow(f"the XML is not valid ({error}). {fix}") from error

    def records(self, file: Path, as_stored: bool = False) -> Records:
        """With `as_stored`, a workbook's cells are read by their values, and not as they are shown."""
        if file.suffix.lower() == ".xlsx":
            hints = self.hints
            joining = workbooks.Joining(hints.answer_columns, hints.image_column, hints.needs_answers)
            return workbooks.read_records(file, self.remarks, joining, as_stored)
        return text_files.read_records(file, self.hints.encoding)

    def tables(self, files: Iterable[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
        """The files that hold rows for many photos, each with its first row."""
        for file in files:
            if folders.is_table(file) and file.suffix.lower() != ".parquet" and not self.is_namesake(file):
                yield from [] if self.is_predicted(file) else [(file, self.first_row(file))]

    def is_predicted(self, file: Path) -> bool:
        """Whether a table is `predict`'s output, whose answers are to be learned or scored."""
        is_readable = folders.is_table(file) and file.suffix.lower() != ".parquet"
        return self.hints.needs_answers and is_readable and written.is_output(file, self.first_row(file))

    def first_row(self, file: Path) -> dict[str, Any]:
        """A table's first readable row, under canonical names and without the ignored columns."""
        if file not in self._first_rows:
            self._first_rows[file] = {}
            # The reader that follows gives the same notes, remarks and errors.
            with suppress(InputError, ValueError, RecursionError), events.listening(alone=True):
                if isinstance(row := self._first_record(file), Mapping):
                    self._first_rows[file] = self.visible(row)
        return self._first_rows[file]

    def _first_record(self, file: Path) -> Any:
        if text_files.suffix_of(file) == ".json":  # Parsing a large array whole would double the wait.
            head = self.head(file, _FIRST_ROW_CHARACTERS)
            return json.JSONDecoder().raw_decode(head.lstrip().removeprefix("[").lstrip())[0]
        with closing(Source(self.folder, self.hints).records(file)) as records:  # type: ignore[type-var]
            return next((row for _, row in records if not isinstance(row, BadRow)), None)

    def visible(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        named = ((columns.canonical(name), value) for name, value in row.items())
        return {name: value for name, value in named if name not in self.hints.ignored}


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]
