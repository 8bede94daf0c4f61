"""A workbook's cell -> the text that Excel shows, or the value that it stores."""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.datetime import from_excel, to_excel
from openpyxl.utils.escape import unescape
from xlfmt import format_value

from mlx_stable.data.values import JSON_NUMBER, Number, Shown, Stored

ERROR = "\0"
"""The prefix for a cell that shows an error. No real cell can hold this character."""
DIGITS = 15
"""Excel keeps this many digits of a number."""
FIXED = re.compile(r"0(?:\.(0+))?")
"""A format with a fixed number of decimals."""

_DAY = 86_400
_LOCAL_DATE, _LOCAL_DATE_AND_TIME = BUILTIN_FORMATS[14], BUILTIN_FORMATS[22]
_ASIAN_DATES = {*range(27, 37), *range(50, 59)}
"""The ids of built-in formats that differ between East Asian locales. openpyxl takes them for numbers."""
_CORRECTED = {
    BUILTIN_FORMATS[44]: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)',
    BUILTIN_FORMATS[47]: "mm:ss.0",
}
"""The built-in formats that openpyxl misspells."""
_SYSTEM_DATE = re.compile(r"\[\$-(f800|x-sysdate)\]", re.I)
_SYSTEM_TIME = re.compile(r"\[\$-(f400|x-systime)\]", re.I)
_NOT_ENGLISH = re.compile(r"\[\$-(?!en\b|[0-9a-f]*09\])", re.I)
_LITERAL = r'"[^"]*"|\\.|\[(?![hms]+\])[^\]]*\]'
_DOT = re.compile(rf"({_LITERAL})|\.(?!0)", re.I)
_QUANTITY = re.compile(r"\W*(0|[1-9][\d,]*)?(\.\d*)?\W*")
"""A number with at most a sign, a currency symbol and separators. `007` and `555-1234` are codes."""


def read(cell: Any) -> str:
    """The text that the cell shows. That of a number, a date or a truth value also knows its value."""
    text, value = shown(cell), cell.value
    if not text or text.startswith(ERROR) or isinstance(value, str | time | timedelta):
        return text
    typed = Shown(text)
    if isinstance(value, bool):
        typed.meaning = value
    elif isinstance(value, date):
        typed.meaning = value.isoformat()[:10]
        # Programs such as pandas give a plain date a format that shows midnight.
        if ":" in text and isinstance(value, datetime) and value.time() != time():
            typed.meaning = value.isoformat(" ", "seconds" if text.count(":") > 1 else "minutes")
    elif JSON_NUMBER.fullmatch(text):
        typed.meaning = Number(text)
    else:
        typed.meaning = Number(f"{value:.{DIGITS}g}") if _QUANTITY.fullmatch(text) else text
    return typed


def read_stored(cell: Any) -> str:
    """The cell's value as text, for a reader that must tell an edit from a change of format."""
    if cell.value is None or cell.data_type in ("b", "e"):
        return read(cell)
    value = stored(cell)
    if isinstance(cell.value, str):
        return value.replace("\r\n", "\n").strip()
    as_shown = read(cell)
    is_code = as_shown.isdecimal() and int(as_shown) == cell.value  # The format may give 007 its zeros.
    typed = Stored(as_shown if is_code else value)
    typed.meaning = value
    typed.shown = value if as_shown.startswith(ERROR) else as_shown
    return typed


def stored(cell: Any) -> str:
    """A filled cell's value, with every digit that its format may hide. A date is ISO text."""
    value = cell.value
    if isinstance(value, int | float):
        fixed = FIXED.fullmatch(cell.number_format)
        digits = f"{value:.{len(fixed[1] or '')}f}" if fixed else None
        return Number(digits if digits and float(digits) == value else f"{value:.{DIGITS}g}")
    return _iso(value) if isinstance(value, date | time | timedelta) else str(unescape(str(value)))


def shown(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if cell.data_type == "e":
        return ERROR + value
    code = _CORRECTED.get(cell.number_format, cell.number_format)
    if isinstance(value, str):
        text = value.replace("_x000D_", "")
        return str(format_value(text, code) if "@" in code else text).strip()
    try:
        if not isinstance(value, int | float):
            return _date_or_time(value, code).strip()
        if cell.style_array.numFmtId in _ASIAN_DATES:
            return _iso(from_excel(value, cell.parent.parent.epoch))
        digits = str(value) if isinstance(value, int) else f"{value:.{DIGITS}g}"
        if code.lower() in ("general", "@"):  # Excel rounds these to the column's width, which is not data.
            return digits
        return str(format_value(Decimal(digits), code)).strip()
    except (ArithmeticError, ValueError):
        return f"{ERROR}#### for {value}"


def _date_or_time(value: date | time | timedelta, code: str) -> str:
    code = "hh:mm:ss" if _SYSTEM_TIME.search(code) else code
    fields = re.sub(f"{_LITERAL}|am/pm|a/p", "", code.lower())
    if isinstance(value, timedelta) and value < timedelta(0):
        return "-" + _date_or_time(-value, code)
    if isinstance(value, datetime):
        # xlfmt has English names, and no calendar of eras.
        is_foreign = _NOT_ENGLISH.search(code) and re.search("mmm|ddd|[ageb]", fields)
        if code == _LOCAL_DATE or _SYSTEM_DATE.search(code):
            return value.date().isoformat()
        if code == _LOCAL_DATE_AND_TIME:
            return value.isoformat(" ", "minutes")
        if is_foreign or value.year < 1900:
            return _iso(value)
    if fields == "general":
        return _iso(value)
    seconds = Decimal(f"{to_excel(value) * _DAY:.3f}")
    if "s" not in fields:  # Excel cuts 9:05:50 to 9:05, where xlfmt would round it up.
        unit = 60 if "m" in fields.rpartition("h")[2] else 3600
        seconds = Decimal(round(seconds) // unit * unit)
    # xlfmt drops a bare dot, as in dd.mm.yyyy.
    return str(format_value(seconds / _DAY, _DOT.sub(lambda found: found[1] or r"\.", code)))


def _iso(value: date | time | timedelta) -> str:
    return str(value).removesuffix(" 00:00:00")
