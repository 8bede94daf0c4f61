"""A value <-> a workbook's cell. Numbers and dates become real ones, and all other text stays text."""

import re
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any

from openpyxl.styles import PatternFill
from openpyxl.styles.numbers import is_date_format

from mlx_stable.data.cell_text import DIGITS, FIXED, stored
from mlx_stable.data.predictions.written import decoded, encodable, plain
from mlx_stable.data.values import Number, as_text, is_number

MOST_CHARACTERS = 32_767
_GENERAL_DIGITS = 11
"""The General format shows a longer whole number with an exponent. In text, such a number is an id."""
_FIRST_DATE = date(1900, 3, 1)
"""Spreadsheets disagree about earlier days."""
_LONGEST_IN_TEXT_FORMAT = 255
"""Some versions of Excel show longer text as #### in the Text format."""

_GENERAL, _TEXT, _ISO_DATE = "General", "@", "yyyy-mm-dd"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(?:\.([0-9]+))?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_PART_OF_AN_ESCAPE = re.compile(r"_(x[0-9A-F]{0,4})?\Z")
_SHADE = PatternFill("solid", fgColor="FFFFE8A3")


def write(cell: Any, value: Any, as_typed: bool = False) -> None:
    """With `as_typed`, the value is text whatever it looks like. A format of the user's stays if it suits."""
    held, code = (None if as_typed else _real(value)) or (_fitted(value) or None, _TEXT)
    before = cell.number_format
    cell.value = held
    if isinstance(held, str):
        cell.data_type = "s"  # openpyxl takes "=1+1" for a formula, and "#N/A" for an error.
        code = code if len(held) <= _LONGEST_IN_TEXT_FORMAT else _GENERAL
    if cell.quotePrefix != (is_like_formula := isinstance(held, str) and held[0] in "=+-@"):
        cell.quotePrefix = is_like_formula  # The cell stays text when the user edits it.
    is_ours = before in (_GENERAL, _TEXT, _ISO_DATE) or FIXED.fullmatch(before)
    if is_ours or (held is not None and is_date_format(before) != isinstance(held, date)):
        cell.number_format = _GENERAL if held is None else code


def read(cell: Any) -> Any:
    """The cell's value, with every digit that its format may hide. A formula is read as its text."""
    value = cell.value
    if cell.data_type == "f":
        return str(getattr(value, "text", value))
    return value if value is None or isinstance(value, bool) else stored(cell)


def comparable(value: Any) -> str:
    """A text that is the same for a value and for its cell, however that has been formatted or saved."""
    if real := _real(value):
        return f"{real[0]:.{DIGITS}g}" if is_number(real[0]) else as_text(real[0], "a cell")
    # openpyxl drops the mark of text that only looks like an escape, so such text is decoded on both sides.
    return plain(decoded(_fitted(value)))


def is_too_long(value: Any) -> bool:
    return _fitted(value) != _escaped(value)


def shade(cell: Any, is_doubtful: bool) -> None:
    """Add or remove our shade. A colour of the user's stays."""
    if not cell.fill.fill_type:
        if is_doubtful:
            cell.fill = _SHADE
    elif not is_doubtful and is_shaded(cell):
        cell.fill = PatternFill()


def is_shaded(cell: Any) -> bool:
    return (
        str(cell.fill.fgColor.rgb)[2:] == _SHADE.fgColor.rgb[2:] if cell.fill.fill_type == "solid" else False
    )


def _real(value: Any) -> tuple[bool | float | date, str] | None:
    """The truth value, number or date that a cell can hold without loss, with the format that shows it."""
    if isinstance(value, bool):
        return value, _GENERAL
    text = as_text(value, "a cell")
    if text and is_number(value):
        if Decimal(f"{float(text):.{DIGITS}g}") != Decimal(text) or abs(float(text)) >= 10**DIGITS:
            return None
        is_long = abs(number := float(text)) >= 10**_GENERAL_DIGITS and number.is_integer()
        # A number of the input keeps the zeros that it was written with.
        spelled = _real(str(text)) if isinstance(value, Number) else None
        return spelled or (number, "0" if is_long else _GENERAL)
    if found := _NUMBER.fullmatch(text):
        whole, decimals = found[1], found[2] or ""
        is_negative_zero = text.startswith("-") and not float(text)
        if len(whole) <= _GENERAL_DIGITS and len(whole + decimals) <= DIGITS and not is_negative_zero:
            return float(text), f"0.{'0' * len(decimals)}" if decimals else _GENERAL
    if _DATE.fullmatch(text):
        with suppress(ValueError):
            return (day, _ISO_DATE) if (day := date.fromisoformat(text)) >= _FIRST_DATE else None
    return None


def _escaped(value: Any) -> str:
    """The value's text, with the workbook's escapes for the characters that XML cannot hold."""
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", encodable(value))


def _fitted(value: Any) -> str:
    text = _escaped(value)
    units = text.encode("utf-16-le")  # Excel counts an emoji as two characters.
    if len(units) <= 2 * MOST_CHARACTERS:
        return text
    start = units[: 2 * (MOST_CHARACTERS - 1)].decode("utf-16-le", "ignore")
    return _PART_OF_AN_ESCAPE.sub("", start) + "\u2026"
