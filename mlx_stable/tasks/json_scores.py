"""Scores JSON answers, field by field."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from mlx_stable.tasks.base import Answer, Scores, Tally, share
from mlx_stable.tasks.json_values import WHOLE, canonical, flatten, is_number, parse


def tally(row: Answer) -> Tally:
    pairs = _pairs(row)
    return sum(is_right for *_, is_right in pairs.values()), len(pairs)


def wrong_fields(row: Answer) -> list[str]:
    return [path for path, (*_, is_right) in _pairs(row).items() if not is_right]


def scores(rows: Sequence[Answer], known: Collection[str]) -> Scores:
    by_field = defaultdict(list)
    for row in rows:
        for path, pair in _pairs(row).items():
            by_field[path].append(pair)
    fields = {}
    for path, pairs in by_field.items():
        if path in known or any(expected is not None for _, expected, _ in pairs):
            errors = [abs(a - b) for a, b, _ in pairs if is_number(a) and is_number(b)]
            fields[path] = {
                "accuracy": share(sum(is_right for *_, is_right in pairs), len(pairs)),
                "numeric_error": statistics.fmean(errors) if errors else None,
                "expected": len(pairs),
            }
    parse_rate = share(sum(parse(row.answer) is not None for row in rows), len(rows))
    return {"parse_rate": parse_rate, "fields": fields}


def _pairs(row: Answer) -> dict[str, tuple[Any, Any, bool]]:
    """Each field's given and expected value, and whether they agree, for the closest right answer.

    A missing field counts as null, and an invented field as wrong.
    """
    value, options = parse(row.answer), []
    given = flatten(value)
    for right in (one for one in map(parse, row.right_answers) if one is not None):
        expected = flatten(right)
        paths = [*expected, *(path for path in given if path not in expected and given[path] is not None)]
        pairs = {}
        for path in paths or [WHOLE]:
            a, b = given.get(path), expected.get(path)
            pairs[path] = a, b, value is not None and canonical(a) == canonical(b)
        options.append(pairs)
    return max(options, key=lambda pairs: sum(pair[2] for pair in pairs.values()) / len(pairs), default={})
