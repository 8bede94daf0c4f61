"""Decides what each row of an answer file teaches: the model's answer, or the user's correction of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_stable.core.errors import BadRow, UnwantedRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data import label_sets
from mlx_stable.data.boxes import Annotation, Box
from mlx_stable.data.item_sheets import ItemRows
from mlx_stable.data.predictions import fields
from mlx_stable.data.predictions.fields import FieldColumns, ItemColumns
from mlx_stable.data.predictions.layout import BOXES, LABELS, LIKELIEST, PROBABILITIES, ColumnRoles
from mlx_stable.data.predictions.originals import Original
from mlx_stable.data.predictions.resaving import Column, as_decimal, is_same
from mlx_stable.data.predictions.written import plain
from mlx_stable.data.reasoning import final_answer
from mlx_stable.data.values import as_list, as_text, is_blank, unpacked

_AMBIGUOUS = (
    "'answer' and {column} differ, and predict's hidden record of this file is missing, so it is unknown "
    "which was corrected. {taken} is learned. Make them agree if that is wrong."
)


@dataclass(frozen=True)
class Line:
    """A row of the file, and how it was when written."""

    cells: Mapping[str, Any]
    original: Original | None

    @property
    def is_known(self) -> bool:
        return bool(self.original and self.original.is_known)

    @property
    def then(self) -> Mapping[str, Any]:
        """The cells as they were written, or as they are if that is unknown."""
        return self.original.cells if self.original and self.original.is_known else self.cells


@dataclass(frozen=True)
class Lesson:
    answer: str | list[str] | Annotation
    """Text, a set of labels, or boxes."""
    is_corrected: bool
    remark: str = ""


class Corrections:
    def __init__(self, lines: Sequence[Line], roles: ColumnRoles, is_exact: bool) -> None:
        self._roles = roles
        self._texts = {name: _text_column(name, lines, is_exact) for name in ("answer", LIKELIEST)}
        rows = [(line.cells, fields.parse(_text(line.then.get("answer")))) for line in lines]
        self._fields = FieldColumns(roles.fields, rows, is_exact)
        self._has_field_columns = any(name in line.cells for line in lines for name in roles.fields)
        boxes = [(line.cells, unpacked(line.then.get(BOXES))) for line in lines]
        is_sheet = BOXES in roles.of_task and any(isinstance(row.get(BOXES), ItemRows) for row, _ in boxes)
        self._box_sheet = ItemColumns(BOXES, boxes) if is_sheet else None

    @property
    def item_sheets(self) -> dict[str, ItemColumns]:
        columns = {**self._fields.columns, **({BOXES: self._box_sheet} if self._box_sheet else {})}
        return {name: column for name, column in columns.items() if isinstance(column, ItemColumns)}

    def lesson(self, line: Line) -> Lesson:
        """The answer is empty for a row that has none."""
        answer, is_edited = self._current(line, "answer")
        if BOXES in self._roles.of_task:
            return self._boxes(line, is_edited)
        if LABELS in self._roles.of_task:
            return _labels(line, answer, is_edited)
        if LIKELIEST in self._roles.of_task:
            return self._label(line, answer, is_edited)
        if self._has_field_columns:
            return self._json(line, answer, is_edited)
        return Lesson(
            answer if (value := fields.parse(answer)) is None else fields.spelled(answer, value), is_edited
        )

    def _current(self, line: Line, name: str) -> tuple[str, bool]:
        """A column's text, and whether the user has changed it."""
        column, then = self._texts[name], _text(line.then.get(name))
        if name not in line.cells or column.is_unchanged(line.cells[name], then):
            return then, False
        return _text(column.corrected(line.cells[name], then)), True

    def _json(self, line: Line, answer: str, is_edited: bool) -> Lesson:
        before = _text(line.then.get("answer"))
        value, then = fields.parse(answer), fields.parse(before)
        if is_edited and answer and value is None:
            raise BadRow(
                f"the corrected 'answer' is not valid JSON: {excerpt(answer)}. Mend it, or empty it and "
                "correct the fields' own columns."
            )
        corrections = self._fields.corrections(line.cells, then, line.then)
        if (
            not answer
            and all(value in (None, []) for value in corrections.values())
            and self._is_cleared(line)
        ):
            return Lesson("", is_edited)
        if not answer:  # A stale answer was cleared, and the columns say it all.
            answer, value, is_edited = before, then, False
        if value is None and not corrections:
            raise UnwantedRow(
                "the answer is not valid JSON, so the row is left out. Fill in its fields' columns to use it."
            )
        remark = ""
        if corrections and value is not None and not line.is_known:
            remark = _AMBIGUOUS.format(
                column=excerpt(next(iter(corrections))), taken="The field's own column"
            )
        whole = self._fields.applied(corrections, value, then)
        return Lesson(fields.spelled(answer, whole), is_edited or bool(corrections), remark)

    def _is_cleared(self, line: Line) -> bool:
        return all(is_blank(cell := line.cells.get(name)) or cell == [] for name in self._roles.fields)

    def _label(self, line: Line, answer: str, is_edited: bool) -> Lesson:
        label, is_picked = self._current(line, LIKELIEST)
        chances = unpacked(line.then.get(PROBABILITIES))
        chances = chances if isinstance(chances, dict) else {}
        said = _key(answer)
        if not line.is_known:
            # The probabilities still say which label was the likeliest.
            top = max(chances, key=lambda name: as_decimal(plain(chances[name])) or 0, default=None)
            spelling = {as_decimal(name): name for name in chances}
            if label not in chances and as_decimal(label) is not None:  # A spreadsheet has made 007 a number.
                label = spelling.get(as_decimal(label), label)
            if answer not in chances and as_decimal(answer) is not None:
                said = _key(answer := spelling.get(as_decimal(answer), answer))
            if top is None and answer and label and said != _key(label):
                return Lesson(answer, True, _AMBIGUOUS.format(column=repr(LIKELIEST), taken="'answer'"))
            is_picked = bool(label) and _key(label) != _key(top or answer)
            is_edited = bool(answer) and said != _key(top or label)
        if is_picked and is_edited and answer and label and said != _key(label):
            raise _disagreement(LIKELIEST, label, answer)
        if (is_picked and label) or not answer:
            return Lesson(label if is_picked else "", is_picked)
        if chances and not is_edited and said not in map(_key, chances):
            return Lesson(
                label or answer, False, "the answer is none of the labels, so 'likeliest' is learned."
            )
        return Lesson(answer, is_edited)

    def _boxes(self, line: Line, is_edited: bool) -> Lesson:
        cell, then = line.cells.get(BOXES, line.then.get(BOXES)), unpacked(line.then.get(BOXES))
        if isinstance(cell, ItemRows) and self._box_sheet:
            is_moved = line.is_known and not self._box_sheet.is_unchanged(cell, then)
            cell = cell if cell or plain(line.then.get("answer")) else None
        else:
            is_moved = not is_same(unpacked(cell), then)
        if is_edited and not is_moved:
            raise BadRow(
                "'answer' was corrected, but it is in the model's own coordinates, and 'boxes' is what is "
                "learned. Make the correction there, in pixels."
            )
        if is_blank(cell):
            return Lesson("", is_moved)
        boxes = []
        for one in as_list(cell, f"the column {BOXES!r}"):
            if not isinstance(one, dict):
                raise BadRow(
                    f"the column {BOXES!r} holds {excerpt(one)}. Give each object a 'label' and a 'box'."
                )
            boxes.append(Box.from_numbers(one.get("label"), unpacked(one.get("box")), "xyxy"))
        remark = "'answer' and 'boxes' were both corrected, and 'boxes' is learned." if is_edited else ""
        return Lesson(Annotation(tuple(boxes), frame="upright"), is_moved, remark)


def _labels(line: Line, answer: str, is_edited: bool) -> Lesson:
    def keys(text: str) -> set[str]:
        return set(map(_key, label_sets.read(text)))

    then = _text(line.then.get(LABELS))
    now = _text(line.cells.get(LABELS, then))
    answer = final_answer(answer).strip()
    is_picked = bool(now) and keys(now) != keys(then if line.is_known else answer)
    if is_picked and is_edited and answer and keys(now) != keys(answer):
        raise _disagreement(LABELS, now, answer)
    is_ambiguous = is_picked and answer and not line.is_known
    remark = _AMBIGUOUS.format(column=repr(LABELS), taken=repr(LABELS)) if is_ambiguous else ""
    chosen = now if is_picked or (now and not is_edited) else answer
    return Lesson(chosen and label_sets.read(chosen), is_picked or is_edited, remark)


def _text_column(name: str, lines: Sequence[Line], is_exact: bool) -> Column:
    return Column(name, [(line.cells.get(name), _text(line.then.get(name))) for line in lines], is_exact)


def _text(value: Any) -> str:
    return as_text(value, "the answer").strip()


def _key(label: str) -> str:
    return plain(final_answer(label)).casefold().rstrip(".")


def _disagreement(column: str, value: str, answer: str) -> BadRow:
    return BadRow(
        f"the column {column!r} was corrected to {excerpt(value)}, and 'answer' to {excerpt(answer)}. "
        "Make them agree."
    )
