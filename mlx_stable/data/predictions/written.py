"""What `predict` writes, for both its writer and its reader: column names, escapes and the hidden ledger."""

import json
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from mlx_stable.core import storage
from mlx_stable.data.values import as_text, composed, parse_json

RESULT_COLUMNS = ("answer", "confidence", "error")
LEDGER_VERSION = 2
ANSWERS_SHEET = "answers"
PHOTO_CHANGED = "photo changed"
BETWEEN_PHOTOS = "; "
"""Separates the names in a `file` cell."""
FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
"""The start of text that a spreadsheet would run. In a CSV file it gets an apostrophe before it."""
BOOKKEEPING = re.compile(r"(?:predict_)*(review|calibrated_confidence|confidence\..+)", re.S)
"""The columns after a task's own. Each has the prefix as often as it takes to differ from a user's."""
_LONGEST_TITLE = 31
_NOT_IN_A_TITLE = re.compile(r"[\\/*?:\[\]\x00-\x1f]|^'|'$")


def task_column(name: str) -> str:
    """The output column for a task's field. A JSON field's name may clash with ours, and gets a prefix."""
    return f"answer_{name}" if name in ("file", *RESULT_COLUMNS) or name.startswith("answer_") else name


def item_column(key: str) -> str:
    """The column for an item's key, on a sheet whose first column is `file`."""
    return task_column(key) if key.removeprefix("answer_") == "file" else key


def sheet_titles(fields: Iterable[str]) -> dict[str, str]:
    """The title of each list's sheet, which is the field's name as far as Excel allows that."""
    titles, taken = {}, {ANSWERS_SHEET, "history"}  # Excel reserves "History".
    for name in fields:
        stem = _NOT_IN_A_TITLE.sub("_", name[:_LONGEST_TITLE]) or "_"
        endings = (f" {number}" if number > 1 else "" for number in count(1))
        choices = (stem[: _LONGEST_TITLE - len(ending)] + ending for ending in endings)
        titles[name] = next(title for title in choices if title.lower() not in taken)
        taken.add(titles[name].lower())
    return titles


def encodable(value: Any) -> str:
    """A value as text that any file can hold. A lone surrogate is spelled out."""
    return as_text(value, "a cell").encode(errors="backslashreplace").decode()


def plain(value: Any) -> str:
    """A cell's text, apart from its line ends, its accents' form and a leading apostrophe."""
    return re.sub(r"\r\n?", "\n", composed(encodable(value))).lstrip("'").strip()


def decoded(text: str) -> str:
    """The text without a workbook's escapes, such as `_x0001_`. Programs differ in how often they decode."""
    from openpyxl.utils.escape import unescape  # Importing openpyxl at the top would slow every command.

    while (shorter := unescape(text)) != text:
        text = shorter
    return text


def unescaped(cell: Any) -> Any:
    is_escaped = isinstance(cell, str) and cell.startswith("'") and FORMULA.match(cell[1:])
    return cell[1:] if is_escaped else cell


def place_of(paths: Iterable[Path]) -> str:
    """A hash of the photos' real paths, so it does not depend on how the input spells them."""
    return storage.digest_values([composed(os.path.realpath(path)) for path in paths])


def ledger_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.json")


def read_ledger(path: Path) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
    """The header and the entries. The header is None for a file that is no ledger."""
    first, *lines = path.read_bytes().splitlines() or [b""]
    header, entries = {}, []
    with suppress(ValueError):
        header = found if isinstance(found := json.loads(first), dict) else {}
    if first and not header.keys() & {"settings", "review_column"}:
        return None, []
    if header:
        storage.require_known_format(path, header, LEDGER_VERSION)
    for line in lines:
        with suppress(ValueError):  # A kill may have cut a line short.
            saved = found if isinstance(found := parse_json(line.decode()), dict) else {}
            if isinstance(saved.get("header"), dict):  # A later line may amend the header.
                header |= saved["header"]
            elif isinstance(saved.get("cells"), dict):
                entries.append(saved)
    return header, entries


def is_output(path: Path, names: Collection[str]) -> bool:
    """Whether a table with these canonical column names is `predict`'s. The user may have deleted some."""
    if "file" not in names:
        return False
    has_ours = any(name in ("likeliest", "predicted_labels") or BOOKKEEPING.fullmatch(name) for name in names)
    results = sum(name in names for name in RESULT_COLUMNS)
    return results + has_ours >= 3 or ledger_path(path).is_file()
