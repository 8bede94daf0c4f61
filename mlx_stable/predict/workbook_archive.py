"""A workbook <-> the bytes of its file, with care for what openpyxl would drop."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection
from datetime import date, time, timedelta
from functools import partial
from typing import Any
from xml.sax.saxutils import escape

import openpyxl
from openpyxl.utils.datetime import to_excel

from mlx_stable.predict.workbook_grid import used_cells

Results = dict[tuple[str, str], Any]
"""What formulas last gave, by the sheet's title and the cell's coordinate."""

_SIGNATURE = b"mlx_stable"
"""The archive's comment, which is gone once another program has saved the file."""
_FRAGILE_PART = re.compile(
    r"xl/(drawings/drawing|slicer|timeline|threadedComments|richData|ctrlProps|embeddings|connections|"
    r"metadata|model|pivot)"
)
_FRAGILE_EXTENSION = re.compile(rb"<x14:(sparklineGroup|conditionalFormatting|dataValidation)")
_FORMULA_CELL = re.compile(r'<c r="(\w+)"([^>]*)>(<f\b[^>]*(?:/>|>[^<]*</f>))<v ?(?:/>|></v>)')


def read(content: bytes) -> Any:
    warnings.filterwarnings("ignore", module="openpyxl")  # Its warnings concern styles and extensions.
    if content:
        return openpyxl.load_workbook(io.BytesIO(content), rich_text=True)
    book = openpyxl.Workbook()
    book.remove(book.active)
    return book


def has_formulas(book: Any) -> bool:
    return any(cell.data_type == "f" for sheet in book.worksheets for cell in used_cells(sheet))


def results_of(content: bytes, sheets: Collection[Any]) -> Results:
    cells = [cell for sheet in sheets for cell in used_cells(sheet) if cell.data_type == "f"]
    if not cells:
        return {}
    values = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    places = ((cell.parent.title, cell.coordinate) for cell in cells)
    return {(title, coordinate): values[title][coordinate] for title, coordinate in places}


def is_fragile(content: bytes) -> bool:
    """Whether another program has put in something that openpyxl drops or simplifies, such as a chart."""
    if not content:
        return False
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if archive.comment == _SIGNATURE:
            return False
        names = archive.namelist()
        sheets = (archive.read(name) for name in names if name.startswith("xl/worksheets/sheet"))
        return any(map(_FRAGILE_PART.match, names)) or any(map(_FRAGILE_EXTENSION.search, sheets))


def as_bytes(book: Any, results: Results) -> bytes:
    """openpyxl saves a formula without its result, so a correction such as =12+3 would be read as empty."""
    if book.calculation:
        book.calculation.fullCalcOnLoad = True
    book.save(saved := io.BytesIO())
    if results:
        titles = {sheet.path.lstrip("/"): sheet.title for sheet in book.worksheets}
        with zipfile.ZipFile(saved) as source, zipfile.ZipFile(saved := io.BytesIO(), "w") as target:
            for member in source.infolist():
                content = source.read(member)
                if title := titles.get(member.filename):
                    restore = partial(_with_result, results, title, book.epoch)
                    content = _FORMULA_CELL.sub(restore, content.decode()).encode()
                target.writestr(member, content)
    with zipfile.ZipFile(saved, "a") as archive:
        archive.comment = _SIGNATURE
    return saved.getvalue()


def _with_result(results: Results, title: str, epoch: date, found: re.Match[str]) -> str:
    coordinate, attributes, formula = found.groups()
    cell = results.get((title, coordinate))
    if cell is None or cell.value is None:
        return found[0]
    value, kind = cell.value, {"s": "str", "d": "n"}.get(cell.data_type, cell.data_type)
    if isinstance(value, date | time | timedelta):
        value = to_excel(value, epoch)
    text = escape(str(int(value) if isinstance(value, bool) else value))
    return f'<c r="{coordinate}"{attributes} t="{kind}">{formula}<v>{text}</v>'
