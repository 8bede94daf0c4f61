"""A cell's value as text, as a list or as JSON."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import accumulate
from typing import Any

import numpy as np

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data import limits

LISTS = (list, tuple, np.ndarray)
JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
FENCE = re.compile(r"\A```\w*\s*|\s*```\Z")
"""The marks of a Markdown code block, which models put around JSON."""
_TOO_DEEP = f"the row nests more than {limits.NESTING} levels deep. Flatten it."
_OPENS_JSON = re.compile(r"\s*(```\w*\s*)?[\[{]")
_ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*+"?|[^"\[\]{}]+')


class Number(str):
    """A number in a JSON file, kept as it was written, so that an answer of 1.50 keeps its zero."""

    __slots__ = ()


class Shown(str):
    """A workbook's number, date or truth value, as the text that Excel shows."""

    meaning: Number | str | bool
    """The cell as a field of a JSON answer. A date is ISO text."""


class Stored(Shown):
    """A workbook's number, date or time, as the text of its value, whatever its format shows."""

    shown: str


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if record[key] != value:
                raise BadRow(f"the key {excerpt(key)} has two values in one object. Keep one.")
    return record


_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_unique
)


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None


def require_shallow(value: Any, depth: int = 0) -> None:
    if isinstance(value, (dict, list, tuple)):
        if depth >= limits.NESTING:
            raise BadRow(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str):
                require_shallow(item, depth + 1)


def is_too_deep(text: str) -> bool:
    """Whether text starts as JSON does, and nests too deeply for the code that scores it."""
    if not _OPENS_JSON.match(text):
        return False
    brackets = _ALL_BUT_BRACKETS.sub("", text)
    return max(accumulate(1 if one in "[{" else -1 for one in brackets)) > limits.ANSWER_NESTING


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def is_empty(value: Any) -> bool:
    """Whether a value is blank, or is a list or object of only empty values."""
    if isinstance(value, (*LISTS, dict)):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return is_blank(value) or (isinstance(value, str) and value in ("[]", "{}"))


def is_number(value: Any) -> bool:
    return isinstance(value, Number | int | float | Decimal | np.number) and not isinstance(value, bool)


def as_text(value: Any, what: str) -> str:
    """A list or an object becomes JSON."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return str(value)
    if is_blank(value):
        return ""
    if isinstance(value, (bool, dict, *LISTS)):
        return as_json(value, what)
    if is_number(value) or hasattr(value, "isoformat"):
        return str(value)
    raise BadRow(f"{what} holds {excerpt(value)}, which is not text. Make it a string.")


def composed(text: str) -> str:
    """The text in Unicode NFC. A Mac's file names may have decomposed accents."""
    return unicodedata.normalize("NFC", text)


def as_json(value: Any, what: str) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{as_json(str(key), what)}: {as_json(item, what)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, LISTS):
        return "[" + ", ".join(as_json(item, what) for item in value) + "]"
    if is_number(value):
        return str(value) if isinstance(value, str) or math.isfinite(value) else "null"
    if value is None or isinstance(value, bool | np.bool_):
        return json.dumps(value if value is None else bool(value))
    return json.dumps(as_text(value, what), ensure_ascii=False)


def with_real_numbers(value: Any) -> Any:
    """Turn each `Number` into an int or a float, for a user's code."""
    if isinstance(value, dict):
        return {key: with_real_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_real_numbers, value))
    return json.loads(value) if isinstance(value, Number) else value


def unpacked(value: Any) -> Any:
    """The list or object that a CSV cell spells, in JSON or Python. Other values are unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (parse_json, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                require_shallow(parsed := parse(value.strip()))
                if isinstance(parsed, list | dict):
                    return parsed
    return value


def as_list(value: Any, what: str) -> list[Any]:
    value = unpacked(value)
    is_columns = isinstance(value, dict) and all(isinstance(item, LISTS) for item in value.values())
    if is_columns and len(set(map(len, value.values()))) == 1:  # Arrow's form of a list of objects.
        return [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=True)]
    if not isinstance(value, LISTS):
        raise BadRow(f"{what} is {excerpt(value)}. Make it a list, which a text cell holds as valid JSON.")
    return list(value)
