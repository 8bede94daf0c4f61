"""A JSON answer, and the columns that repeat its fields -> the answer as the user has corrected it."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data.answer_columns import nested
from mlx_stable.data.item_sheets import ItemRows, is_mark, share_out
from mlx_stable.data.predictions.resaving import Column, is_same
from mlx_stable.data.predictions.written import item_column, plain
from mlx_stable.data.reasoning import final_answer
from mlx_stable.data.values import FENCE, as_json, is_blank, is_empty, is_too_deep, parse_json

Keys = tuple[str, ...]
"""The way to a field. Empty for an answer that is a list."""

_WHOLE = "items"
_SPACE_AFTER_MARK = re.compile(r'("(?:[^"\\]|\\.)*")|(?<=[,:]) ')


def parse(answer: str) -> dict[str, Any] | list[Any] | None:
    with suppress(ValueError):
        if not is_too_deep(text := _bare(answer)) and isinstance(value := parse_json(text), dict | list):
            return value
    return None


def spelled(answer: str, value: Any) -> str:
    """`value` in place of the answer's JSON, with the same reasoning and spacing, and with no code fence."""
    text = _bare(answer)
    if (before := parse(answer)) is None or as_json(before, "the answer") != as_json(value, "the answer"):
        is_compact = before and '":' in text and '": ' not in text
        text = as_json(value, "the answer")
        text = _SPACE_AFTER_MARK.sub(lambda found: found[1] or "", text) if is_compact else text
    return answer.removesuffix(final_answer(answer)) + text


def _bare(answer: str) -> str:
    return FENCE.sub("", final_answer(answer).strip())


def places(value: Any, keys: Keys = ()) -> Iterator[tuple[str, Keys]]:
    """Each field's dotted name, and the way to it. A list is one field."""
    if isinstance(value, dict) and (value or not keys):
        for key, item in value.items():
            yield from places(item, (*keys, key))
    elif keys or value is not None:
        yield ".".join(keys) or _WHOLE, keys


def value_at(value: Any, keys: Keys) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _with_value(whole: Any, keys: Keys, value: Any) -> Any:
    if not keys:
        return value
    whole = copy.copy(whole) if isinstance(whole, dict) else {}
    whole[keys[0]] = _with_value(whole.get(keys[0]), keys[1:], value)
    return whole


class ItemColumns:
    """Reads a sheet of items as lists like those that were written."""

    def __init__(self, name: str, rows: Sequence[tuple[Mapping[str, Any], Any]]) -> None:
        """`rows` has each row's cells, with its items under `name`, and the list that was written.

        Each row comes with all the items of its file, and is left with its own.
        """
        lists = [(cells[name], _listed(then)) for cells, then in rows]
        found = (place for _, then in lists for item in then if item for place in places(item))
        self._keys = {item_column(key): keys for key, keys in found}
        both = [pair for items, then in lists for pair in zip(items, then, strict=False)]
        headings = dict.fromkeys(key for items, _ in lists for row in items for key in row)
        marks = [key for key in headings if is_mark(key) and key not in self._keys]
        self.unknown = [key for key in headings if self._keys and key not in (*self._keys, *marks)]
        """The sheet's columns that no item of any answer has, such as the user's notes."""
        self._columns = {
            key: Column(f"{name}.{key}", [(row.get(key), self._of(item, key)) for row, item in both], False)
            for key in headings
            if key not in (*self.unknown, *marks)
        }
        self.strays: list[str] = []
        """The files with an item that belongs to none of their rows."""
        namesakes = defaultdict(list)
        for cells, then in rows:
            namesakes[plain(cells.get("file"))].append((cells, _listed(then)))
        for file, group in namesakes.items():
            owning, written = zip(*group, strict=True)
            items = [item for item in owning[0][name] if any(item.get(key) for key in self._columns)]
            owners = share_out(
                items, owning, [key for key in marks if key in owning[0]], written, self._is_item
            )
            for place, cells in enumerate(owning):
                cells[name][:] = [item for item, owner in zip(items, owners, strict=True) if owner == place]
            self.strays += [file] if None in owners else []

    def is_unchanged(self, rows: ItemRows, then: Any) -> bool:
        """The order does not count, since sorting the sheet corrects nothing."""
        then = [item for item in _listed(then) if not is_empty(item)]
        return len(rows) == len(then) and None not in self._places(rows, then)

    def corrected(self, rows: ItemRows, then: Any) -> list[Any]:
        then = _listed(then)
        found = self._places(rows, then)
        kept = [place for place in found if place is not None]
        vacant = (place for place in count() if place not in kept)
        items, is_sorted = [], kept != sorted(kept)
        for row, place in zip(rows, found, strict=True):
            if place is None:
                place = next(vacant)
                before = then[place] if place < len(then) else None
                items.append((place, item := self._item(row, before)))
                # An item that keeps some of its values was corrected, and not added.
                is_alike = any(is_same(self._of(item, key), self._of(before, key)) for key in self._columns)
                is_sorted |= is_alike and len(rows) == len(then)
            else:
                items.append((place, then[place]))
        if is_sorted:  # The document's order is the written one.
            items.sort(key=lambda item: item[0])
        return [item for _, item in items]

    def _places(self, rows: Sequence[Mapping[str, Any]], then: list[Any]) -> list[int | None]:
        """Where each row is among the written items. None for a row that is new or corrected."""
        found: list[int | None] = []
        for row in rows:
            free = (place for place in range(len(then)) if place not in found)
            found.append(next((place for place in free if self._is_item(row, then[place])), None))
        return found

    def _item(self, row: Mapping[str, Any], before: Any) -> Any:
        def value(key: str, column: Column) -> Any:
            then = self._of(before, key)
            return then if column.is_unchanged(row.get(key), then) else column.corrected(row.get(key), None)

        cells = {key: value(key, column) for key, column in self._columns.items()}
        if not self._keys:
            return nested(cells.items())
        item = None
        for key, keys in self._keys.items():
            if key not in cells and self._of(before, key) is not None:  # The user has deleted its column.
                cells[key] = self._of(before, key)
            if key in cells and not isinstance(value_at(item, keys), dict):
                item = _with_value(item, keys, cells[key])
        return item

    def _is_item(self, row: Mapping[str, Any], item: Any) -> bool:
        return all(
            column.is_unchanged(row.get(key), self._of(item, key)) for key, column in self._columns.items()
        )

    def _of(self, item: Any, key: str) -> Any:
        return _leaf(item, self._keys.get(key, (key,)))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _leaf(value: Any, keys: Keys) -> Any:
    """A field's value. An object's fields have columns of their own, so its own column is empty."""
    found = value_at(value, keys)
    return None if isinstance(found, dict) and found else found


class FieldColumns:
    def __init__(
        self, fields: Mapping[str, Keys], rows: Sequence[tuple[Mapping[str, Any], Any]], is_exact: bool
    ) -> None:
        """`fields` is by column name. `rows` has each row's cells, and the answer that was written."""
        self._fields = fields
        self.columns: dict[str, Column | ItemColumns] = {}
        for name, keys in fields.items():
            having = [(cells, _leaf(then, keys)) for cells, then in rows if name in cells]
            if any(isinstance(cells[name], ItemRows) for cells, _ in having):
                self.columns[name] = ItemColumns(name, having)
            else:
                self.columns[name] = Column(name, [(cells[name], then) for cells, then in having], is_exact)

    def corrections(
        self, cells: Mapping[str, Any], then: Any, were_written: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The new values by column. An empty cell in a column that the user has added corrects nothing."""
        found = {}
        for name, keys in self._fields.items():
            if name not in cells or (is_blank(cells[name]) and name not in were_written):
                continue
            column, before = self.columns[name], _leaf(then, keys)
            if not column.is_unchanged(cells[name], before):
                found[name] = column.corrected(cells[name], before)
        return found

    def applied(self, corrections: Mapping[str, Any], answer: Any, then: Any) -> Any:
        """The `answer` with the corrections in it. `then` is the answer as it was written."""
        if answer is None:  # The user has filled in a row that had no answer.
            for name, keys in self._fields.items():
                is_sheet = isinstance(self.columns[name], ItemColumns)
                if not isinstance(value_at(answer, keys), dict):
                    answer = _with_value(answer, keys, [] if is_sheet else None)
            then = answer
        had = set(answer) if isinstance(answer, dict) else set()
        for name, value in corrections.items():
            keys = self._fields[name]
            other = _leaf(answer, keys)
            if not is_same(other, _leaf(then, keys)) and not is_same(other, value):
                raise BadRow(
                    f"the column {excerpt(name)} was corrected to {_quoted(value)}, and 'answer' to "
                    f"{_quoted(other)}. Make them agree."
                )
            answer = _with_value(answer, keys, value)
        # A key that the model left out goes in its place.
        if isinstance(answer, dict) and answer.keys() != had:
            order = [keys[0] for keys in self._fields.values() if keys and keys[0] in answer]
            answer = dict.fromkeys(order) | answer
        return answer


def _quoted(value: Any) -> str:
    return excerpt(as_json(value, "a field"))[1:-1]
