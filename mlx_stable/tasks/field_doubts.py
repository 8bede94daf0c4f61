"""How sure a model was of each field of a JSON answer, and which numbers are unlike training's."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from mlx_stable.data.reasoning import final_answer
from mlx_stable.tasks.base import Piece
from mlx_stable.tasks.json_values import WHOLE, flatten, is_number

Ranges = Mapping[str, Sequence[float]]
"""The least and the greatest number of each field. An item's field is named as in `items.price`."""

_LEAST_FOR_A_RANGE = 8
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})([.,][0-9]{1,2}|\.[0-9]+)?")
_KEY = re.compile(r'\s*[{,]\s*(?=")')
_COLON = re.compile(r"\s*:\s*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Reading:
    confidence: float
    is_forced: bool


def readings(pieces: Sequence[Piece]) -> dict[str, Reading]:
    """A reading for each field that the answer completed.

    A value's confidence includes the character on each side of it, where the model chose its type and end.
    """
    text = "".join(piece.text for piece in pieces)
    ends = list(accumulate(len(piece.text) for piece in pieces))

    def covering(start: int, end: int) -> Sequence[Piece]:
        return pieces[bisect_right(ends, start) : bisect_left(ends, end) + 1]

    found = {}
    if opening := re.compile(r"[{\[]").search(text, len(text) - len(final_answer(text))):
        with suppress(ValueError, RecursionError):  # A cut answer keeps the fields before the cut.
            for path, key, start, end in _spans(text, opening.start()):
                log_probability = sum(piece.log_probability for piece in covering(start - 1, end + 1))
                is_forced = any(piece.is_overruled for piece in covering(key, end + 1))
                found[path] = Reading(math.exp(log_probability), is_forced)
    return found


def _spans(text: str, at: int, prefix: str = "") -> Iterator[tuple[str, int, int, int]]:
    """Each field's path, where its key starts, and where its value starts and ends."""
    if text[at] == "[":
        yield WHOLE, at, at + 1, _DECODER.raw_decode(text, at)[1]
        return
    while before := _KEY.match(text, at):
        key, end = _DECODER.raw_decode(text, before.end())
        start = colon.end() if (colon := _COLON.match(text, end)) else len(text)
        value, at = _DECODER.raw_decode(text, start)
        if value and isinstance(value, dict):
            yield from _spans(text, start, f"{prefix}{key}.")
        else:
            yield prefix + key, before.end(), start, at


def ranges_of(values: Iterable[Any]) -> Ranges:
    found = defaultdict(list)
    for value in values:
        for _, name, number in _numbers(value):
            found[name].append(number)
    return {name: [min(own), max(own)] for name, own in found.items() if len(own) >= _LEAST_FOR_A_RANGE}


def unusual(value: Any, ranges: Ranges) -> set[str]:
    """The fields with a number further outside its range than the range is wide, or of a new sign."""
    fields = set()
    for path, name, number in _numbers(value):
        if name in ranges:
            least, most = ranges[name]
            width = most - least or abs(most)
            if not least - width <= number <= most + width or number < 0 <= least:
                fields.add(path)
    return fields


def _numbers(value: Any) -> Iterator[tuple[str, str, float]]:
    """Each number's field, its name in `Ranges`, and its value. Amounts that are typed as text count."""
    for path, own in flatten(value).items():
        for item in own if isinstance(own, list) else [own]:
            named = flatten(item, f"{path}.") if isinstance(item, dict) else {path: item}
            for name, one in named.items():
                if is_number(one) or (isinstance(one, str) and _PLAIN_NUMBER.fullmatch(one)):
                    yield path, name, float(str(one).replace(",", "."))
