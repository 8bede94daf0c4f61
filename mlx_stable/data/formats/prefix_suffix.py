"""PaliGemma's rows, as Roboflow exports them: a `prefix` to ask and a `suffix` to learn."""

import re
from collections.abc import Iterator
from pathlib import Path

from mlx_stable.core.errors import BadRow
from mlx_stable.data import columns
from mlx_stable.data.formats.base import Entry, Format
from mlx_stable.data.formats.photo_ids import UNNAMED, photo_column, photo_rows
from mlx_stable.data.formats.source import Source
from mlx_stable.data.values import is_blank

_BOX = re.compile(r"\s*" + r"<loc(\d{4})>" * 4 + r"([^<;]+)")
_STEPS = 1024


def _files_of(source: Source, files: list[Path]) -> list[Path]:
    others = {*source.hints.named_columns, *columns.QUESTION, *columns.ANY_ANSWER}
    return [
        file
        for file, row in source.tables(files)
        if {"prefix", "suffix"} <= row.keys() and photo_column(source, row) and not row.keys() & others
    ]


def _boxes(suffix: object) -> list[re.Match[str]] | None:
    """None if the suffix holds anything but boxes."""
    pieces = [] if is_blank(suffix) else [piece for piece in str(suffix).split(";") if piece.strip()]
    boxes = [found for piece in pieces if (found := _BOX.fullmatch(piece))]
    return boxes if len(boxes) == len(pieces) else None


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    """Boxes are converted, so that any model can learn them in its own form."""
    rows = [(entry, source.visible(cells)) for entry, cells in photo_rows(source, files)]
    found = [_boxes(cells.get("suffix")) for _, cells in rows]
    are_boxes = source.hints.task in ("auto", "detection") and sum(map(bool, found)) > found.count(None)
    for (entry, cells), boxes in zip(rows, found, strict=True):
        suffix, entry.columns = cells.pop("suffix", None), cells
        entry.columns["question"] = cells.pop("prefix", None)
        if not are_boxes:
            entry.columns["answer"], entry.is_row = suffix, True
        with entry.reading():
            if are_boxes and boxes is None:
                raise BadRow("the suffix is not boxes, as most are. Correct it, or pass --task text.")
            for box in boxes if are_boxes and boxes else ():
                top, left, bottom, right = (int(number) / _STEPS for number in box.groups()[:4])
                entry.add_box(box[5], [left, top, right, bottom])
        entry.are_fractions = True
        yield entry


FORMAT = Format(
    "prefix and suffix rows",
    "the column 'suffix' of {files}",
    _files_of,
    _read,
    unlisted=UNNAMED,
)
