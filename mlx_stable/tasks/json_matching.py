"""Sets a JSON answer beside the expected one, field by field, with line items matched in any order."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rapidfuzz.distance import Levenshtein

from mlx_stable.tasks.json_values import WHOLE, Fields, canonical, flatten


@dataclass(frozen=True)
class Field:
    path: str
    """Such as `shop.name`, or `items.price` for a field of a line item."""
    given: Any
    expected: Any
    is_right: bool
    items: Sequence["Item"] = ()
    """The field's line items: the expected ones in their order, then any that were made up."""


@dataclass(frozen=True)
class Item:
    """An expected line item and the given one that was matched to it. Either may be absent."""

    fields: Sequence[Field]
    is_given: bool = True
    is_expected: bool = True

    @property
    def is_right(self) -> bool:
        return all(field.is_right for field in self.fields)


def compare(given: Any, expected: Any) -> list[Field]:
    """The fields of two parsed answers. `given` is None if it is not JSON, and then even a null is wrong."""
    is_json = given is not None
    return _fields(flatten(given), flatten(expected), is_json) or [Field(WHOLE, None, None, is_json)]


def counted(fields: Iterable[Field]) -> Iterator[Field]:
    """The fields that each count once in a score: a list of expected line items gives way to their fields."""
    for field in fields:
        if _are_line_items(field.expected):
            yield from counted(inner for item in field.items for inner in item.fields)
        else:
            yield field


def _are_line_items(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _fields(given: Fields, expected: Fields, can_be_right: bool) -> list[Field]:
    """A field that is left out counts as null, and one that is made up counts as wrong."""
    made_up = [path for path, value in given.items() if path not in expected and value is not None]
    return [_field(path, given.get(path), expected.get(path), can_be_right) for path in [*expected, *made_up]]


def _field(path: str, given: Any, expected: Any, can_be_right: bool) -> Field:
    if _are_line_items(expected) or (_are_line_items(given) and not expected):
        listed = given if isinstance(given, list) else [] if given is None else [given]
        items = _items(path, listed, expected or [])
        return Field(path, given, expected, all(item.is_right for item in items), items)
    return Field(path, given, expected, can_be_right and canonical(given) == canonical(expected))


def _items(path: str, given: list[Any], expected: list[Any]) -> list[Item]:
    """Matches as many items as the shorter list has, so a misread item is one mistake and not two."""
    # Sorting makes the choice among equally good matchings independent of either list's order.
    free, wanted = _sorted_places(given), _sorted_places(expected)
    matched: dict[int, Item] = {}

    # Some best matching pairs all the equal items, so only the others need an assignment.
    equal = defaultdict(list)
    for place in free:
        equal[canonical(given[place])].append(place)
    for place in wanted:
        if twins := equal.get(canonical(expected[place])):
            free.remove(twin := twins.pop())
            matched[place] = _paired(path, given[twin], expected[place])

    wanted = [place for place in wanted if place not in matched]
    candidates = [[_paired(path, given[one], expected[other]) for other in wanted] for one in free]
    chosen = _best_assignment(candidates) if free and wanted else {}
    matched |= {wanted[column]: candidates[row][column] for row, column in chosen.items()}
    made_up = sorted(place for row, place in enumerate(free) if row not in chosen)
    return [
        *(matched.get(place) or _left_out(path, item) for place, item in enumerate(expected)),
        *(_made_up(path, given[place]) for place in made_up),
    ]


def _sorted_places(items: list[Any]) -> list[int]:
    return sorted(range(len(items)), key=lambda place: json.dumps(items[place], sort_keys=True))


def _values(path: str, item: Any) -> Fields:
    return flatten(item, f"{path}.") if isinstance(item, dict) else {path: item}


def _paired(path: str, given: Any, expected: Any) -> Item:
    fields = _fields(_values(path, given), _values(path, expected), can_be_right=True)
    return Item(fields or [Field(path, given, expected, isinstance(given, dict))])


def _left_out(path: str, item: Any) -> Item:
    values = {name: value for name, value in _values(path, item).items() if value is not None}
    return Item(_fields({}, values, can_be_right=False) or [Field(path, None, item, False)], is_given=False)


def _made_up(path: str, item: Any) -> Item:
    fields = _fields(_values(path, item), {}, can_be_right=False)
    return Item(fields or [Field(path, item, None, False)], is_expected=False)


def _best_assignment(candidates: list[list[Item]]) -> dict[int, int]:
    """The column for each matched row that gets the most values right. Similar spelling breaks ties."""
    from scipy.optimize import linear_sum_assignment  # Slow to import, and few answers need it.

    def worth(item: Item) -> float:
        fields = list(counted(item.fields))
        right = sum(field.is_right and field.expected is not None for field in fields)
        # All the rows' similarities add up to less than one right value.
        return right + statistics.fmean(map(_similarity, fields)) / (len(candidates) + 1)

    rows, columns = linear_sum_assignment([list(map(worth, row)) for row in candidates], maximize=True)
    return dict(zip(rows.tolist(), columns.tolist(), strict=True))


def _similarity(field: Field) -> float:
    return 1.0 if field.is_right else Levenshtein.normalized_similarity(str(field.given), str(field.expected))
