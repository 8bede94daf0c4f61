"""Scores JSON answers: by field, by line item, and as whole documents."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache

from mlx_stable.tasks.base import Answer, Scores, Tally, retrieval_scores, share
from mlx_stable.tasks.json_matching import Field, Item, compare, counted
from mlx_stable.tasks.json_values import is_number, parse


def compared(row: Answer) -> Sequence[Field]:
    """The answer's fields beside those of the closest right answer. Empty if no right answer is JSON."""
    return _closest(row.answer, tuple(row.right_answers))


def tally(row: Answer) -> Tally:
    """Each field of each line item counts as a field, since each is a cell that someone would correct."""
    return _tally(compared(row))


def wrong_fields(row: Answer) -> list[str]:
    return list(dict.fromkeys(field.path for field in counted(compared(row)) if not field.is_right))


def scores(rows: Sequence[Answer], known: Collection[str]) -> Scores:
    documents = list(map(compared, rows))
    right = sum(bool(fields) and all(field.is_right for field in fields) for fields in documents)
    fields = [field for document in documents for field in document]
    lists = _expected_lists(fields)
    whole = _item_scores([item for items in lists.values() for item in items])
    return {
        "document_accuracy": share(right, len(rows)),
        **{f"item_{name}": value if lists else None for name, value in whole.items()},
        "parse_rate": share(sum(parse(row.answer) is not None for row in rows), len(rows)),
        "fields": {
            path: _field_scores(own)
            for path, own in _by_path(fields).items()
            if path in known or any(field.expected is not None for field in own)
        },
        "line_items": dict(_line_item_scores(lists)) or None,
    }


@lru_cache(maxsize=1024)  # The scores, the verdict and the report each ask, and long lists are slow to match.
def _closest(answer: str, right_answers: tuple[str, ...]) -> Sequence[Field]:
    given = parse(answer)
    options = [compare(given, right) for right in map(parse, right_answers) if right is not None]
    return tuple(max(options, key=lambda fields: share(*_tally(fields)), default=()))


def _tally(fields: Iterable[Field]) -> Tally:
    marks = [field.is_right for field in counted(fields)]
    return sum(marks), len(marks)


def _by_path(fields: Iterable[Field]) -> dict[str, list[Field]]:
    found = defaultdict(list)
    for field in fields:
        found[field.path].append(field)
    return found


def _field_scores(fields: Sequence[Field]) -> Scores:
    accuracy = share(sum(field.is_right for field in fields), len(fields))
    return {"accuracy": accuracy, "numeric_error": _numeric_error(fields), "expected": len(fields)}


def _numeric_error(fields: Iterable[Field]) -> float | None:
    numbers = [field for field in fields if is_number(field.given) and is_number(field.expected)]
    return statistics.fmean(abs(field.given - field.expected) for field in numbers) if numbers else None


def _expected_lists(fields: Iterable[Field]) -> dict[str, list[Item]]:
    """The items of all documents by their list's path, for the lists in which some item is expected."""
    lists = {path: [item for field in own for item in field.items] for path, own in _by_path(fields).items()}
    return {path: items for path, items in lists.items() if any(item.is_expected for item in items)}


def _item_scores(items: Sequence[Item]) -> dict[str, float]:
    right = sum(item.is_right for item in items)
    given = sum(item.is_given for item in items)
    return retrieval_scores(right, given, sum(item.is_expected for item in items))


def _line_item_scores(lists: dict[str, list[Item]]) -> Iterator[tuple[str, Scores]]:
    """The scores of each list's whole items, then those of each field of its items."""
    for path, items in lists.items():
        expected = sum(item.is_expected for item in items)
        yield path, _item_scores(items) | {"numeric_error": None, "expected": expected}
        fields = [field for item in items for field in item.fields if field.path != path]
        inner_lists = _expected_lists(fields)
        for name, own in _by_path(fields).items():
            if name not in inner_lists and any(field.expected is not None for field in own):
                yield name, _value_scores(own)
        yield from _line_item_scores(inner_lists)


def _value_scores(fields: Sequence[Field]) -> Scores:
    """Precision and recall count values, so a null is neither given nor expected."""
    given = [field for field in fields if field.given is not None]
    expected = sum(field.expected is not None for field in fields)
    found = retrieval_scores(sum(field.is_right for field in given), len(given), expected)
    return found | {"numeric_error": _numeric_error(fields), "expected": expected}
