"""The table on a JSON answer's card: each field's expected value beside the given one."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_stable.tasks import json_scores
from mlx_stable.tasks.base import Answer
from mlx_stable.tasks.json_matching import Field, Item
from mlx_stable.tasks.json_values import parse

_MOST_LINES = 40


@dataclass(frozen=True)
class Line:
    path: str
    item: str
    """The number of the line item, such as "2", or "2.1" in a list within a list. Empty outside a list."""
    expected: str | None
    """None for a line item that was made up."""
    given: str | None
    """None for a line item that was left out."""
    is_right: bool


@dataclass(frozen=True)
class FieldTable:
    lines: Sequence[Line]
    hidden_right: int
    hidden_wrong: int
    is_json: bool
    """Whether the answer could be parsed."""


def field_table(row: Answer) -> FieldTable | None:
    """A long document shows only its mistakes. None if there is no JSON to compare the answer with."""
    if not (lines := list(_lines(json_scores.compared(row)))):
        return None
    wrong = [line for line in lines if not line.is_right]
    shown = lines if len(lines) <= _MOST_LINES else (wrong or lines)[:_MOST_LINES]
    hidden_wrong = max(len(wrong) - _MOST_LINES, 0)
    hidden_right = len(lines) - len(shown) - hidden_wrong
    return FieldTable(shown, hidden_right, hidden_wrong, parse(row.answer) is not None)


def _lines(fields: Iterable[Field], within: str = "") -> Iterator[Line]:
    for field in fields:
        if not field.items:
            yield Line(field.path, within, *_texts(field), field.is_right)
        for number, item in enumerate(field.items, 1):
            yield from _item_lines(field.path, f"{within}.{number}".lstrip("."), item)


def _item_lines(path: str, number: str, item: Item) -> Iterator[Line]:
    """An item that is partly wrong has a line for each field. Any other item fits on one line."""
    if item.is_given and item.is_expected and not item.is_right:
        yield from _lines(item.fields, number)
    else:
        expected = _joined(field.expected for field in item.fields) if item.is_expected else None
        given = _joined(field.given for field in item.fields) if item.is_given else None
        yield Line(path, number, expected, given, item.is_right)


def _texts(field: Field) -> tuple[str, str]:
    """The expected and the given value. Quotes show where text such as "5" was given for a number."""
    expected, given = _plain(field.expected), _plain(field.given)
    differs_in_type = isinstance(field.given, str) != isinstance(field.expected, str)
    if differs_in_type and (expected == given or None not in (field.expected, field.given)):
        return _as_json(field.expected), _as_json(field.given)
    return expected, given


def _joined(values: Iterable[Any]) -> str:
    return " · ".join(_plain(value) for value in values if value is not None)


def _plain(value: Any) -> str:
    return value if isinstance(value, str) and value.strip() else _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
