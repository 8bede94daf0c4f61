"""Fields to extract, as a JSON object."""

import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import plural
from mlx_stable.data.reasoning import final_answer
from mlx_stable.data.values import is_too_deep
from mlx_stable.tasks.base import Answer, Scores, Tally, Task, TrainingAnswers, share
from mlx_stable.tasks.text_scores import normalise

Fields = dict[str, Any]
"""Values by path, such as `shop.name`. A list is one value."""

_FENCE = re.compile(r"\A```\w*\s*|\s*```\Z")
_WHOLE = "items"
"""The field name for an answer that is a list."""
_LEAST_PARSED = 0.9
_MOST_FIELDS = 200


class JsonFields(Task):
    name, headline = "json", "field_accuracy"
    advice = "See in the report which fields fail. Small print needs larger images."

    @classmethod
    def recognises(cls, answers: TrainingAnswers) -> bool:
        parsed = sum(parse(row.expected or "") is not None for row in answers.sample)
        return parsed >= _LEAST_PARSED * len(answers.sample) > 0

    @classmethod
    def fit(cls, answers: TrainingAnswers) -> Self:
        parsed = [value for row in answers.sample if (value := parse(row.expected or "")) is not None]
        if answers.sample and not parsed:
            raise InputError("--task json needs answers that are JSON, and none is. Leave out --task.")
        counts = Counter(path for value in parsed for path in flatten(value))
        fields = tuple(filter(dict(counts.most_common(_MOST_FIELDS)).get, counts))
        return cls(fields, json.dumps(_typical(parsed) if parsed else {}, ensure_ascii=False))

    def describe(self) -> str:
        return f"JSON with {plural(len(self.classes), 'field')}"

    def warnings(self, answers: TrainingAnswers) -> list[str]:
        if not (broken := [row for row in answers.sample if not self.can_score(row)]):
            return []
        return [f"some answers are not valid JSON, as in row {broken[0].row}. They would be learned so."]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.classes

    def cells(self, row: Answer) -> dict[str, Any]:
        fields = flatten(parse(row.answer))
        return {path: fields.get(path) for path in self.classes}

    def can_score(self, row: Answer) -> bool:
        return parse(row.expected or "") is not None

    def is_right(self, row: Answer) -> bool:
        earned, possible = self.tally(row)
        return earned == possible > 0

    def is_well_formed(self, row: Answer) -> bool:
        return parse(row.answer) is not None

    def tally(self, row: Answer) -> Tally:
        pairs = _pairs(row)
        return sum(is_right for *_, is_right in pairs.values()), len(pairs)

    def own_scores(self, rows: Sequence[Answer]) -> Scores:
        by_field = defaultdict(list)
        for row in rows:
            for path, pair in _pairs(row).items():
                by_field[path].append(pair)
        fields = {}
        for path, pairs in by_field.items():
            if path in self.classes or any(expected is not None for _, expected, _ in pairs):
                errors = [abs(a - b) for a, b, _ in pairs if _is_number(a) and _is_number(b)]
                fields[path] = {
                    "accuracy": share(sum(is_right for *_, is_right in pairs), len(pairs)),
                    "numeric_error": statistics.fmean(errors) if errors else None,
                    "expected": len(pairs),
                }
        parse_rate = share(sum(map(self.is_well_formed, rows)), len(rows))
        return {"field_accuracy": self.overall(rows), "parse_rate": parse_rate, "fields": fields}


def parse(text: str) -> dict[str, Any] | list[Any] | None:
    with suppress(ValueError):
        bare = _FENCE.sub("", final_answer(text).strip())
        value = None if is_too_deep(bare) else json.loads(bare, parse_float=_finite, parse_constant=_finite)
        if isinstance(value, dict | list):
            return value
    return None


def flatten(value: Any, prefix: str = "") -> Fields:
    if not isinstance(value, dict):
        return {} if value is None else {_WHOLE: value}
    fields: Fields = {}
    for key, item in value.items():
        is_nested = item and isinstance(item, dict)
        fields |= flatten(item, f"{prefix}{key}.") if is_nested else {prefix + key: item}
    return fields


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _canonical(value: Any) -> Any:
    """A hashable form that is equal for values that count as the same."""
    if isinstance(value, dict):
        return frozenset((key, _canonical(item)) for key, item in value.items() if item is not None)
    if isinstance(value, list):
        return tuple(map(_canonical, value))
    return normalise(value) if isinstance(value, str) else (type(value) is bool, value)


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
        for path in paths or [_WHOLE]:
            a, b = given.get(path), expected.get(path)
            pairs[path] = a, b, value is not None and _canonical(a) == _canonical(b)
        options.append(pairs)
    return max(options, key=lambda pairs: sum(pair[2] for pair in pairs.values()) / len(pairs), default={})


def _typical(values: list[Any]) -> Any:
    """Each field's commonest value, or its median if it holds numbers that never repeat."""
    objects = [value for value in values if value and isinstance(value, dict)]
    if 2 * len(objects) > len(values):
        keys = Counter(key for one in objects for key in one)
        usual = (key for key, count in keys.items() if 2 * count >= len(objects))
        return {key: _typical([one[key] for one in objects if key in one]) for key in usual}
    ((commonest, count),) = Counter(map(_canonical, values)).most_common(1)
    if count == 1 and all(map(_is_number, values)):
        return statistics.median_low(values)
    return next(value for value in values if _canonical(value) == commonest)
