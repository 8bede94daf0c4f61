"""Continues an answer file: decides which rows stay, which are answered again, and which are flagged.

One rule covers every change. A cell that the user has edited is never written to, except that a flag is
added to its `review`.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from mlx_stable.core import events, storage
from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import plural
from mlx_stable.predict import inputs, matching
from mlx_stable.predict.answer_file import AnswerFile, Row
from mlx_stable.predict.inputs import RESULT_COLUMNS
from mlx_stable.predict.ledger import Entry, Ledger, Subject
from mlx_stable.predict.matching import Question, is_edited, plain

PHOTO_CHANGED = "photo changed"
_SECONDS_BETWEEN_REWRITES = 10


@dataclass(frozen=True)
class Settings:
    """What the answers depend on, besides their questions."""

    digest: str
    as_version_1: str
    """The digest as release 0.2.0 computed it."""
    answer_limit: int


@dataclass(eq=False)
class _Line:
    row: Row
    entry: Entry


@contextmanager
def open_sheet(
    path: Path, task_columns: Collection[str], settings: Settings, encoding: str | None, overwrite: bool
) -> Iterator["AnswerSheet"]:
    ledger = Ledger(path)
    try:
        with ExitStack() as stack:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not ledger.path.exists():
                (file := AnswerFile.of(path)).load(encoding, lambda _: False)
                _require_our_columns(file, overwrite)
                ledger.path.touch()
            stack.enter_context(storage.locked(ledger.path))
            ledger.load()
            (file := AnswerFile.of(path)).load(encoding, partial(_is_torn, file, ledger))
            sheet = AnswerSheet(file, ledger, task_columns, settings, overwrite)
            stack.callback(sheet.save)
            yield sheet
    except BlockingIOError:
        raise InputError(f"Another command is writing {path}. Wait for it to end.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Run the command again to go on.") from error


def _require_our_columns(file: AnswerFile, overwrite: bool) -> None:
    """A file that the ledger does not know may be the user's own: add to it, but never overwrite it."""
    if file.titles and (overwrite or not file.titles.keys() >= {"file", *RESULT_COLUMNS}):
        raise InputError(
            f"{file.path} is in the way. Nothing shows that predict wrote it, so it stays as it is. Move it, "
            "or choose another --output-path."
        )


def _is_torn(file: AnswerFile, ledger: Ledger, text: str) -> bool:
    """Whether this incomplete last row is the start of a row that we were writing."""
    written = (file.text_of(file.as_row(entry.cells)) for entry in reversed(ledger.entries))
    return ledger.is_version_1 or any(line.startswith(text) for line in written)


class AnswerSheet:
    def __init__(
        self,
        file: AnswerFile,
        ledger: Ledger,
        task_columns: Collection[str],
        settings: Settings,
        overwrite: bool,
    ) -> None:
        self._file, self._ledger = file, ledger
        self._settings, self._overwrite = settings, overwrite
        self._results = [*RESULT_COLUMNS, *task_columns]
        self._by_question: dict[int, _Line] = {}
        self._is_unsaved, self._saved_at = False, time.monotonic()
        self.review_column = ledger.header.get("review_column") if file.rows else None
        """The name of the file's review column, or None if the file has not fixed one yet."""
        if ledger.is_version_1 and file.rows and inputs.REVIEW in file.titles:
            self.review_column = inputs.review_column(file.titles)

    def take_up(self, questions: Sequence[Question], review_column: str) -> list[int]:
        """Match the file's rows to the questions. Returns the indices of the questions that need answers."""
        self._questions, self._review = questions, review_column
        own = list(dict.fromkeys(name for question in questions for name in question.cells))
        self._columns = [*own, *self._results, review_column]
        lines = self._match_lines()
        if self._overwrite:
            lines = self._for_overwriting(lines)
        else:
            self._require_same_settings(lines)
        if self._ledger.is_version_1 or not self._ledger.header or not lines:
            self._ledger.start_again(review_column, [line.entry for line in lines])
        deleted = {name for line in lines for name in line.entry.cells} - self._file.titles.keys()
        self._columns = [name for name in self._columns if name not in deleted]
        places = matching.rows_of(questions, [line.entry for line in lines], own)
        self._by_question = {index: lines[place] for index, place in places.items()}
        changed = [line for at, line in self._by_question.items() if _photos_differ(line, questions[at])]
        paired = set(self._by_question.values())
        unpaired = [line for line in lines if line not in paired]
        displaced = self._displaced(unpaired)
        self._flag([line for line in (*changed, *displaced) if self._is_corrected(line)])
        outdated = unpaired if self._overwrite else displaced
        self._withdraw([line for line in outdated if not self._is_corrected(line)])
        waiting = [index for index in range(len(questions)) if self._settle(index)]
        self.save()
        return waiting

    def put(self, index: int, results: dict[str, Any], is_cut: bool) -> None:
        question, line = self._questions[index], self._by_question.get(index)
        cells = (line.entry.cells if line else question.cells) | results
        limit = self._settings.answer_limit if is_cut else 0
        entry = Entry(cells, question.subject, self._settings.digest, limit)
        if line is None:
            self._ledger.add([entry])
            self._file.add_columns(self._columns)
            self._file.append(cells)
        else:
            self._update(line, entry)
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_REWRITES:
            self.save()

    def save(self) -> None:
        """Rewrite the file if any existing row has changed."""
        if self._is_unsaved:
            self._is_unsaved = False
            self._file.rewrite()
        self._saved_at = time.monotonic()

    def _match_lines(self) -> list[_Line]:
        file, ledger = self._file, self._ledger
        entries = matching.entries_of(file.rows, ledger.entries, self._columns)
        if file.rows and not (ledger.is_version_1 or any(entries)):
            _require_our_columns(file, self._overwrite)

        def adopted(row: Row) -> Entry:
            cells = {name: row[name] for name in self._columns if name in row}
            name = plain(row.get("file"))
            subject = Subject(inputs.place_of([Path(name)]) if name else None)
            if plain(row.get("error")) and not plain(row.get("answer")):
                return Entry(cells, subject)
            return Entry(cells, subject, author="unknown" if ledger.is_version_1 else "user")

        return [_Line(row, entry or adopted(row)) for row, entry in zip(file.rows, entries, strict=True)]

    def _is_corrected(self, line: _Line) -> bool:
        answers = (name for name in self._results if name != "error" and name in line.row)
        edits = (is_edited(line.row, line.entry, name) for name in answers)
        return line.entry.author != "predict" or any(edits)

    def _require_same_settings(self, lines: list[_Line]) -> None:
        answered = (line for line in lines if not (line.entry.cells.get("error") or self._is_corrected(line)))
        found, known = {line.entry.settings for line in answered}, {None, self._settings.digest}
        if self._ledger.is_version_1 and lines:
            found, known = {self._ledger.header["settings"]}, {self._settings.as_version_1}
        if not found <= known:
            raise InputError(
                f"{self._file.path} holds the answers of another adapter, prompt or setting. Pass "
                "--overwrite to replace those that you have not corrected, or use another --output-path."
            )

    def _for_overwriting(self, lines: list[_Line]) -> list[_Line]:
        """The lines that stay: all of them if the user has changed anything, and otherwise none."""
        if unknown := [line for line in lines if line.entry.author == "unknown"]:
            self._keep_a_copy()
            for line in unknown:
                line.entry = replace(line.entry, author="predict")
        written = {name for line in lines for name in line.entry.cells}
        if lines and (any(map(self._is_edited, lines)) or not self._file.titles.keys() <= written):
            return lines
        self._file.start_again()
        self._file.add_columns(self._columns)
        self._file.rewrite()
        return []

    def _keep_a_copy(self) -> None:
        path = self._file.path
        names = (path.with_stem(f"{path.stem}-earlier{number or ''}") for number in count())
        storage.write_atomically(copy := next(name for name in names if not name.exists()), path.read_bytes())
        events.note(f"An earlier release kept no record of your corrections, so {path} is copied to {copy}.")

    def _is_edited(self, line: _Line) -> bool:
        return self._is_corrected(line) or any(is_edited(line.row, line.entry, name) for name in line.row)

    def _displaced(self, unpaired: list[_Line]) -> list[_Line]:
        """The rows that match no question, and whose file name now belongs to another photo."""
        by_name = defaultdict(list)
        for question in self._questions:
            by_name[plain(question.cells["file"])].append(question)
        pairs = ((line, by_name[plain(line.row.get("file"))]) for line in unpaired)
        return [line for line, named in pairs if named and all(_photos_differ(line, one) for one in named)]

    def _flag(self, lines: list[_Line]) -> None:
        """Mark corrected rows whose photo changed. Save now, before the ledger records the new photo."""
        lines = [line for line in lines if PHOTO_CHANGED not in plain(line.row.get(self._review))]
        for line in lines:
            reasons = filter(None, [plain(line.row.get(self._review)), PHOTO_CHANGED])
            self._file.add_columns([self._review])
            line.row |= self._file.as_row({self._review: ", ".join(reasons)})
        if lines:
            self._file.rewrite()
            events.warn(
                f"The photo has changed in {plural(len(lines), 'row')} that you corrected. Your "
                f"answer stays, and the column {self._review} says '{PHOTO_CHANGED}'."
            )

    def _withdraw(self, lines: list[_Line]) -> None:
        """Remove our answers from these rows, and delete the rows that the user has not edited."""
        gone = {id(line.row) for line in lines if not self._is_edited(line)}
        for line in lines:
            self._update(line, self._emptied(line.entry))
        self._file.rows = [row for row in self._file.rows if id(row) not in gone]
        self._is_unsaved |= bool(gone)

    def _emptied(self, entry: Entry) -> Entry:
        return Entry(entry.cells | dict.fromkeys([*self._results, self._review]), entry.subject)

    def _settle(self, index: int) -> bool:
        """Bring the question's row up to date with its input. Returns whether it needs an answer."""
        if (line := self._by_question.get(index)) is None:
            return True
        question = self._questions[index]
        is_changed = _photos_differ(line, question)
        # A file keeps the name that it had. An embedded image is named by its row, which may have moved.
        name = {} if question.is_embedded else {"file": line.entry.cells.get("file")}
        entry = replace(line.entry, cells=line.entry.cells | question.cells | name)
        entry = replace(entry, subject=question.subject) if question.subject.photos else entry
        if self._is_corrected(line):
            self._update(line, replace(entry, author="user") if is_changed else entry)
            return False
        has_failed = bool(entry.cells.get("error"))
        is_stale = self._overwrite or is_changed or entry.settings != self._settings.digest
        self._update(line, self._emptied(entry) if is_stale and not has_failed else entry)
        return is_stale or has_failed or 0 < entry.cut_at < self._settings.answer_limit

    def _update(self, line: _Line, entry: Entry) -> None:
        new = {n: value for n, value in entry.cells.items() if plain(value) != plain(line.entry.cells.get(n))}
        if new or replace(entry, cells={}) != replace(line.entry, cells={}):
            self._ledger.add([entry])
        if new := {name: value for name, value in new.items() if not is_edited(line.row, line.entry, name)}:
            self._file.add_columns(self._columns)
            line.row |= self._file.as_row(new)
            self._is_unsaved = True
        line.entry = entry


def _photos_differ(line: _Line, question: Question) -> bool:
    """Whether the row is known to be about other photos than the question."""
    then, now = line.entry.subject.photos, question.subject.photos
    return None not in (then, now) and then != now
