"""The fields of a JSON answer: their types, and their values to and from the text that a person edits."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mlx_stable.core.wording import excerpt
from mlx_stable.data.answer_columns import nested
from mlx_stable.data.values import parse_json
from mlx_stable.studio.errors import BadValue
from mlx_stable.tasks.json_values import Fields, flatten, is_number
from mlx_stable.tasks.schemas import Schema

TYPES = {"text": "Text", "number": "Number", "boolean": "Yes or no", "items": "Table", "json": "JSON"}
_NUMBER = re.compile(r"[-+]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_SCHEMA_TYPES = {"text": "string", "number": "number", "boolean": "boolean"}


@dataclass(frozen=True)
class Field:
    name: str
    """A dot nests, as in `shop.name`."""
    type: str = "text"
    columns: tuple["Field", ...] = ()
    """The fields of each item, for the type "items"."""

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Field":
        return cls(saved["name"], saved["type"], tuple(map(cls.from_json, saved["columns"])))


def infer(answers: Sequence[Fields], in_items: bool = False) -> tuple[Field, ...]:
    """The fields of these answers, each with the type that keeps all its values as they are."""
    found = []
    for name in dict.fromkeys(name for answer in answers for name in answer):
        values = [answer[name] for answer in answers if answer.get(name) is not None]
        items = [item for value in values if isinstance(value, list) for item in value]
        is_table = all(isinstance(v, list) for v in values) and all(isinstance(i, dict) for i in items)
        if all(isinstance(value, str) for value in values):
            found.append(Field(name))
        elif all(map(is_number, values)):
            found.append(Field(name, "number"))
        elif all(isinstance(value, bool) for value in values):
            found.append(Field(name, "boolean"))
        elif is_table and any(items) and not in_items:
            found.append(Field(name, "items", infer(list(map(flatten, items)), in_items=True)))
        else:
            found.append(Field(name, "json"))
    # `shop` may stand beside `shop.name` in other answers. If it is always null, it is no field of its own.
    parents = {one.name for one in found if any(other.name.startswith(f"{one.name}.") for other in found)}
    wholes = {name for name in parents if any(answer.get(name) is not None for answer in answers)}
    inside = tuple(f"{name}." for name in wholes)
    kept = (one for one in found if one.name not in parents - wholes and not one.name.startswith(inside))
    return tuple(Field(one.name, "json") if one.name in wholes else one for one in kept)


def as_typed(fields: Sequence[Field], values: Fields) -> dict[str, Any]:
    """The values as the page edits them: text, or for items a list of rows of text."""
    return {field.name: _as_typed(field, values.get(field.name)) for field in fields}


def _as_typed(field: Field, value: Any) -> Any:
    if field.type == "items":
        items = value if isinstance(value, list) else []
        return [as_typed(field.columns, flatten(item)) for item in items if isinstance(item, dict)]
    if value is None:
        return ""
    return value if isinstance(value, str) and field.type != "json" else json.dumps(value, ensure_ascii=False)


def parse(fields: Sequence[Field], typed: Any, owner: str = "") -> Fields:
    """`owner` is the field of items that these fields are the columns of."""
    if not isinstance(typed, dict):
        raise BadValue("The answer must have a value for each field. Reload the page.", owner)
    if unknown := [name for name in typed if name not in {field.name for field in fields}]:
        raise BadValue(f"There is no field {excerpt(unknown[0])} any more. Reload the page.", owner)
    return {field.name: _parse(field, typed.get(field.name), owner or field.name) for field in fields}


def _parse(field: Field, typed: Any, owner: str) -> Any:
    name = excerpt(field.name)
    if field.type == "items":
        if not isinstance(typed, list | None):
            raise BadValue(f"{name} must be a list of rows. Reload the page.", owner)
        rows = (parse(field.columns, item, owner) for item in typed or ())
        return [nested(row.items()) for row in rows if any(value is not None for value in row.values())]
    if not isinstance(typed, str | None):
        raise BadValue(f"{name} must be sent as text. Reload the page.", owner)
    if not (text := (typed or "").strip()):
        return None
    if field.type == "text":
        return text
    if field.type == "number":
        if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
            return int(text) if text.lstrip("+-").isdecimal() else float(text)
        fix = "Write a number such as 1234.50, with no unit or comma, or change the field's type to text."
    elif field.type == "boolean":
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        fix = "Write true or false, or leave it empty."
    else:
        with suppress(ValueError, RecursionError):
            return json.loads(json.dumps(parse_json(text), allow_nan=False))
        fix = 'Write JSON, such as ["a", "b"] or "some text".'
    raise BadValue(f"{name} is {excerpt(text)}. {fix}", owner)


def schema_of(fields: Sequence[Field]) -> Schema:
    """What the base model's answers are held to, so that they can fill in these fields."""
    return _object(nested((field.name, field) for field in fields))


def _object(tree: Mapping[str, Any]) -> Schema:
    properties = {key: _object(own) if isinstance(own, dict) else _leaf(own) for key, own in tree.items()}
    return {"type": "object", "properties": properties, "required": list(tree), "additionalProperties": False}


def _leaf(field: Field) -> Schema:
    if field.type == "items":
        return {"type": "array", "items": schema_of(field.columns)}
    return {"type": [_SCHEMA_TYPES[field.type], "null"]} if field.type in _SCHEMA_TYPES else {}
