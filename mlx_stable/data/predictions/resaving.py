"""Tells a correction from what a spreadsheet program does to a cell by opening and saving it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data.answer_columns import as_kind, kind_of
from mlx_stable.data.predictions.written import decoded, plain
from mlx_stable.data.values import JSON_NUMBER, Number, Stored, is_blank, is_number

_ISO = "%Y-%m-%d"
_EXCELS_OWN = "%d-%b-%y"
"""What Excel makes of any date with a month's name."""
_DAYS = (
    *(
        _ISO,
        "%Y/%m/%d",
        "%Y.%m.%d",
        "%d %b %Y",
        "%d %B %Y",
        "%b %d, %Y",
        "%B %d, %Y",
        "%d-%b-%Y",
        _EXCELS_OWN,
    ),
    *(
        mark.join([*order, year])
        for year in ("%Y", "%y")
        for mark in "/.-"
        for order in (("%m", "%d"), ("%d", "%m"))
    ),
)
_TIMES = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")
_MOMENT = re.compile(r"(?P<day>\w{1,9}[-/. ]\w{1,9},?[-/. ]\d{1,4})?\s?(?P<time>\d\d?(:\d\d){1,2}( [AP]M)?)?")
_DECIMAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,3})?%?", re.ASCII)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", re.ASCII)
_LOSES_ZEROS = re.compile(r"-?(0\d+(\.\d+)?|\d+\.\d*0)")
_DAY_ZERO = datetime(1899, 12, 30)
_EXACT_DIGITS = 15
_LONG_CELL = 16_000


def as_decimal(text: str) -> Decimal | None:
    """The number that the text spells, with a decimal point or comma, or as a percentage."""
    if not _DECIMAL.fullmatch(text):
        return None
    number = Decimal(text.removesuffix("%").replace(",", "."))
    return number / 100 if text.endswith("%") else number


def is_same(one: Any, other: Any) -> bool:
    """Whether two JSON values are equal, however their numbers are spelled. A null may be left out."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(is_same(one.get(key), other.get(key)) for key in one.keys() | other.keys())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    if is_number(one) and is_number(other):
        return Decimal(str(one)) == Decimal(str(other))
    return plain(one) == plain(other)


class Column:
    """Reads the cells of one column as values like those that `predict` wrote there."""

    def __init__(self, name: str, pairs: Sequence[tuple[Any, Any]], is_exact: bool) -> None:
        """`pairs` has each row's cell and the value that was written. JSON Lines `is_exact`."""
        self._name, self._is_exact = name, is_exact
        kinds = {kind_of(then) for _, then in pairs} - {None}
        self._kind = kinds.pop() if len(kinds) == 1 else None
        texts = [(cell, plain(then)) for cell, then in pairs if kind_of(then) == "text" and not is_exact]
        self._dates = _date_formats(texts)
        self._date_format = _shared_format(then for _, then in texts)
        fragile = [plain(cell) == then for cell, then in texts if _LOSES_ZEROS.fullmatch(then)]
        self._has_lost_zeros = bool(fragile) and not any(fragile)
        places = {
            len(then.partition(".")[2]) if as_decimal(then) is not None else 0 for _, then in texts if then
        }
        self._places = places.pop() if len(places) == 1 else 0
        """The number of decimals that all the written texts have, or 0."""

    def is_unchanged(self, cell: Any, then: Any) -> bool:
        if is_same(cell, then) or (is_blank(cell) and then in ([], {})):
            return True
        if isinstance(cell, Stored) and _has_value(cell, plain(then)):
            return True
        kind, text = kind_of(then), plain(cell)
        if kind == "number":
            return any(is_same(number, then) for number in _numbers_in(cell)) or _is_rounded(text, str(then))
        if kind != "text":
            return is_same(as_kind(cell, kind), then)
        # predict shortens text that a cell cannot hold.
        if text.endswith("\u2026") and len(text) > _LONG_CELL:
            return plain(then).startswith(text[:-1])
        return not self._is_exact and self._is_resaved(plain(as_kind(cell, "text")), plain(then))

    def corrected(self, cell: Any, then: Any) -> Any:
        """The value that the user meant by the cell. It has the type and the form of those around it."""
        kind = kind_of(then) or self._kind
        if is_blank(cell) or not isinstance(cell, str) or isinstance(cell, Number):
            return as_kind(cell, kind)
        if kind == "number" and len(numbers := _numbers_in(cell)) == 1:
            return numbers[0]
        value = as_kind(cell, kind)
        if kind_of(value) != kind and kind == self._kind and kind and not self._is_exact:
            wanted = {"number": "a number such as 1234.5", "boolean": "true or false", "json": "valid JSON"}
            raise BadRow(
                f"the column {excerpt(self._name)} holds {excerpt(str(cell))}. Make it {wanted[kind]}, as in "
                "the other rows, or empty."
            )
        if isinstance(cell, Stored) and self._date_format and (moments := _moments(cell)):
            return next(iter(moments.values())).strftime(self._date_format)
        has_lost_zeros = self._has_lost_zeros or isinstance(cell, Stored)
        return self._as_written(value, has_lost_zeros) if kind_of(value) == "text" else value

    def _is_resaved(self, text: str, then: str) -> bool:
        if text == then or (then.lower() in ("true", "false") and text == then.upper()):
            return True
        if "_x" in text + then and plain(decoded(text)) == plain(decoded(then)):
            return True
        if (number := as_decimal(then)) is not None:
            only_its_mark = text.replace(",", ".") == then.removeprefix("+")
            lost_zeros = self._has_lost_zeros and as_decimal(text) == number and len(text) < len(then)
            return only_its_mark or lost_zeros or _is_rounded(text, then)
        now, before = _moments(text), _moments(then)
        if _ISO in before and text == str((before[_ISO] - _DAY_ZERO).days):  # The cell has lost its format.
            return True
        if self._dates and self._dates[0] in before and (moment := now.get(self._dates[1])):
            return _is_same_moment(moment, before[self._dates[0]], self._dates[1])
        saved_as = [_EXCELS_OWN, *self._dates[1:]] if self._dates else [_EXCELS_OWN]
        pairs = ((form, one) for form in saved_as if form in now for one in before.values())
        return any(_is_same_moment(now[form], one, form) for form, one in pairs)

    def _as_written(self, text: str, has_lost_zeros: bool) -> str:
        """A correction is saved in the spreadsheet's form too, which the model must not learn."""
        if self._dates and (moment := _moments(text).get(self._dates[1])):
            return moment.strftime(self._dates[0])
        pointed = text if _GROUPED.fullmatch(text) else text.replace(",", ".")
        if self._places and has_lost_zeros and JSON_NUMBER.fullmatch(pointed) and "e" not in pointed.lower():
            whole, _, decimals = pointed.partition(".")
            return f"{whole}.{decimals.rstrip('0').ljust(self._places, '0')}"
        return text


def _has_value(cell: Stored, then: str) -> bool:
    """Whether a real number or date is the one that the text spells."""
    from openpyxl.utils.datetime import from_excel  # Importing openpyxl at the top would slow every command.

    if (number := as_decimal(then)) is None:
        return not set(_moments(cell).values()).isdisjoint(_moments(then).values())
    if is_number(cell.meaning):
        return number == as_decimal(cell)
    with suppress(OverflowError, ValueError):  # A date's format makes a number read as a date.
        return str(from_excel(float(number))) in (cell, f"{cell} 00:00:00")
    return False


def _shared_format(texts: Iterable[str]) -> str | None:
    """The one format that spells all the dates or times among the texts."""
    found = [
        {form for form, moment in moments.items() if moment.strftime(form) == text}
        for text in texts
        if (moments := _moments(text))
    ]
    shared = set.intersection(*found) if found else set()
    return shared.pop() if len(shared) == 1 else None


def _numbers_in(cell: Any) -> list[Number]:
    """The numbers that a cell could mean. `1,234` could mean two."""
    if is_number(number := as_kind(cell, "number")):
        return [Number(number)]
    text = plain(cell)
    found = [Number(text.replace(",", ""))] if _GROUPED.fullmatch(text) else []
    return found + ([] if (decimal := as_decimal(text)) is None else [Number(decimal)])


def _is_rounded(text: str, then: str) -> bool:
    """Whether `text` is a long number as Excel saves it: as 4.00638E+12, or with only 15 digits."""
    now, before = as_decimal(text), as_decimal(then)
    if now is None or before is None:
        return False
    if "E" in text:
        return len(then) > len(text) and abs(now - before) * 2 <= Decimal(10) ** int(now.as_tuple().exponent)
    is_long = len(before.as_tuple().digits) > _EXACT_DIGITS >= len(now.normalize().as_tuple().digits)
    return is_long and abs(now - before) < abs(before) / 10 ** (_EXACT_DIGITS - 1)


@lru_cache(4096)
def _moments(text: str) -> dict[str, datetime]:
    """The dates or times that the text could be, by format."""
    if not text or not (parts := _MOMENT.fullmatch(text)):
        return {}
    found = {}
    for day in _DAYS if parts["day"] else [""]:
        for time in _TIMES if parts["time"] else [""]:
            form = f"{day} {time}".strip()
            with suppress(ValueError):
                found[form] = datetime.strptime(text, form)
    return found


def _is_same_moment(now: datetime, then: datetime, form: str) -> bool:
    if "%y" not in form:
        return now == then
    return now.strftime("%y %m %d %X") == then.strftime("%y %m %d %X")  # The century is lost.


def _date_formats(pairs: Iterable[tuple[Any, str]]) -> tuple[str, str] | None:
    """The format that dates were written in and the one that they now have, if most have changed so."""
    kept, changed = 0, Counter[tuple[str, str]]()
    for cell, then in pairs:
        if not (before := _moments(then)):
            continue
        if (text := plain(as_kind(cell, "text"))) == then:
            kept += 1
            continue
        for new, moment in _moments(text).items():
            # ISO text in place of another form is a person's doing.
            if new != _ISO or isinstance(cell, Stored):
                changed.update((old, new) for old, one in before.items() if _is_same_moment(moment, one, new))
    forms, count = changed.most_common(1)[0] if changed else (None, 0)
    # Dropping the zero of 03/20/2026 leaves 10/20/2026 as it was.
    return forms if forms and (count > kept or forms[0] == forms[1]) else None
