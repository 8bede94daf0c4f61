"""A table with one box in each row, as Roboflow's and TensorFlow's CSV files are."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.data import columns, objects
from mlx_stable.data.boxes import declared_size, four_numbers
from mlx_stable.data.formats.base import Entry, Format
from mlx_stable.data.formats.photo_ids import photo_column, photo_rows
from mlx_stable.data.formats.source import Source
from mlx_stable.data.values import is_blank, is_empty, unpacked

_LAYOUTS: dict[str, str | None] = {
    "xmin ymin xmax ymax": "xyxy",
    "x0 y0 x1 y1": "xyxy",
    "x1 y1 x2 y2": "xyxy",
    "xtl ytl xbr ybr": "xyxy",
    "left top right bottom": "xyxy",
    "bboxx bboxy bboxwidth bboxheight": "xywh",
    **{
        f"{corner} {size}": "xywh" for corner in ("xmin ymin", "left top") for size in ("w h", "width height")
    },
    **{
        f"{centre} {size}": "cxcywh"
        for centre in ("cx cy", "xcenter ycenter", "centerx centery")
        for size in ("w h", "width height")
    },
    **dict.fromkeys(["x y w h", "x y width height", "bbox", "box"]),
}
"""The columns of a box, without underscores. None marks those that do not say which point they give."""
_LABEL = (
    *("class_name", "label_name", "labelname", "category_name"),
    *columns.LABEL,
    "name",
    "class_id",
    "category_id",
)
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))")
"""`1,234` is not matched, as its comma may separate thousands."""


def _box_columns(row: dict[str, Any]) -> tuple[list[str], str | None] | None:
    names = {name.replace("_", ""): name for name in row}
    for keys, layout in _LAYOUTS.items():
        if names.keys() >= set(keys.split()) and "x3" not in names:
            return [names[key] for key in keys.split()], layout
    return None


def _files_of(source: Source, files: list[Path]) -> list[Path]:
    hints = source.hints
    answers = {*columns.ANY_ANSWER, *columns.QUESTION, objects.COLUMN, *hints.named_columns}
    answers -= set(columns.LABEL) - hints.named_columns
    if not hints.needs_answers or hints.task not in ("auto", "detection"):
        return []
    return [
        file
        for file, row in source.tables(files)
        if _box_columns(row) and photo_column(source, row) and not row.keys() & answers
    ]


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    by_photo: dict[tuple[Any, ...], Entry] = {}
    for own, cells in photo_rows(source, files):
        entry = by_photo.setdefault((own.file, next(iter(own.names), own.row)), own)
        with own.reading():
            if not own.fault:
                _add_row(source, entry, source.visible(cells))
        if own.fault and own is not entry:  # One bad box spoils the photo, which would teach a missed object.
            entry.fault, entry.row = own.fault, own.row
    for entry in by_photo.values():
        entry.are_fractions = bool(entry.boxes) and all(max(box.corners) <= 1.01 for box in entry.boxes)
        yield entry


def _add_row(source: Source, entry: Entry, row: dict[str, Any]) -> None:
    if (found := _box_columns(source.first_row(entry.file))) is None:
        raise BadRow("the row has no box. Give it one.")
    keys, layout = found
    numbers = [_with_point(row.pop(key, None)) for key in keys]
    numbers = unpacked(numbers[0]) if len(keys) == 1 else numbers
    key = next((key for key in _LABEL if key in row), None)
    label = row.pop(key) if key else "object"
    if key is None:
        entry.remark("no column gives a class, so each box is labelled 'object'.")
    size = [row.pop(f"image_{side}", None) or row.pop(side, None) for side in ("height", "width")]
    entry.size = declared_size(*size)
    degrees = _with_point(row.pop("rotation", None)) if layout else None
    others = ((name, value) for name, value in row.items() if not is_blank(value))
    entry.columns |= {f"box_{name}" if name in columns.LABEL else name: value for name, value in others}
    if layout is None:  # The reader of an `objects` column knows --box-format, and says what it assumed.
        entry.is_row = True
        entry.columns |= {"height": size[0], "width": size[1]}
        boxes = entry.columns.setdefault(objects.COLUMN, [])
        boxes += [] if is_empty(numbers) else [{"bbox": four_numbers(numbers), "category": label}]
    else:
        entry.has_boxes = True
        if not is_empty(numbers):
            entry.add_box(label, numbers, layout, degrees)


def _with_point(cell: Any) -> Any:
    return cell.replace(",", ".") if isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell) else cell


FORMAT = Format(
    "a table of boxes",
    "the boxes in {files}",
    _files_of,
    _read,
    unlisted="an image that no row names is left out. One whose row has blank coordinates is kept.",
)
