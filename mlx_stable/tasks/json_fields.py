"""Fields to extract, as a JSON object."""

import json
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import plural
from mlx_stable.tasks import json_scores
from mlx_stable.tasks.base import Answer, Scores, Tally, Task, TrainingAnswers
from mlx_stable.tasks.json_values import canonical, flatten, is_number, parse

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

    @property
    def fields(self) -> tuple[str, ...]:
        return self.classes

    @property
    def item_fields(self) -> dict[str, tuple[str, ...]]:
        lists = {
            name: value for name, value in flatten(parse(self.constant)).items() if isinstance(value, list)
        }
        keys = {
            name: [key for one in items if isinstance(one, dict) for key in flatten(one)]
            for name, items in lists.items()
        }
        return {name: tuple(dict.fromkeys(found)) for name, found in keys.items() if found}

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
        return json_scores.tally(row)

    def wrong_fields(self, row: Answer) -> list[str]:
        return json_scores.wrong_fields(row)

    def own_scores(self, rows: Sequence[Answer]) -> Scores:
        return {"field_accuracy": self.overall(rows)} | json_scores.scores(rows, self.classes)


def _typical(values: list[Any]) -> Any:
    """Each field's commonest value, or its median if it holds numbers that never repeat."""
    objects = [value for value in values if value and isinstance(value, dict)]
    if 2 * len(objects) > len(values):
        keys = Counter(key for one in objects for key in one)
        usual = (key for key, count in keys.items() if 2 * count >= len(objects))
        return {key: _typical([one[key] for one in objects if key in one]) for key in usual}
    ((commonest, count),) = Counter(map(canonical, values)).most_common(1)
    if count == 1 and all(map(is_number, values)):
        return statistics.median_low(values)
    return next(value for value in values if canonical(value) == commonest)
