"""LabelMe: a JSON file for each image, with its shapes and its flags."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_stable.data.boxes import declared_size
from mlx_stable.data.formats.base import ROTATED, SHAPE_DETAILS, Entry, Format, photo_names
from mlx_stable.data.formats.source import Source, with_suffix

_SHAPES = re.compile(r'"shapes"\s*:\s*\[')
_OWN_KEY = re.compile(r'"(imagePath|imageData|flags|shape_type)"\s*:')
_STARTS_WITH_PHOTO = re.compile(r'"imageData"\s*:\s*"[^"]*\Z')
_NO_CLASS = ("__ignore__", "_background_")


def is_labelme(source: Source, file: Path) -> bool:
    head = source.head(file).lstrip()
    has_keys = (_SHAPES.search(head) and _OWN_KEY.search(head)) or _STARTS_WITH_PHOTO.search(head)
    return head.startswith("{") and bool(has_keys)


def _files_of(source: Source, files: list[Path]) -> list[Path]:
    """LabelMe's files, and the photos' other JSON files beside them, so that a damaged one is reported."""
    candidates = with_suffix(files, ".json")
    found = {file for file in candidates if is_labelme(source, file)}
    homes = {file.parent for file in found}
    return [
        file for file in candidates if file in found or (file.parent in homes and source.is_namesake(file))
    ]


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    for path in files:
        entry = Entry(path, photo_names(source, path))
        with entry.reading():
            document = source.json(path)
            entry.names = photo_names(source, path, document.get("imagePath") or "")
            if document.get("imageData") and not source.is_namesake(path):
                entry.stand_in = document["imageData"]
            entry.size = declared_size(document.get("imageHeight"), document.get("imageWidth"))
            flags = {
                name: is_set
                for name, is_set in (document.get("flags") or {}).items()
                if name not in _NO_CLASS
            }
            source.categories.update(flags)
            if chosen := [name for name, is_set in flags.items() if is_set]:
                entry.labels["flags"] = chosen
            if text := (document.get("description") or "").strip():
                entry.texts["description"] = [text]
            for shape in document["shapes"]:
                _add_shape(entry, shape)
        yield entry


def _add_shape(entry: Entry, shape: dict[str, Any]) -> None:
    kind, label, points = shape.get("shape_type") or "polygon", shape["label"], shape["points"]
    if label in _NO_CLASS:
        entry.remark(f"a shape labelled {label} marks no object, so it is not learned.")
    elif kind == "rectangle":  # Its two corners are in the order that they were drawn.
        entry.add_outline(label, points, remark="")
    elif kind in ("polygon", "mask"):
        entry.add_outline(label, points)
    elif kind in ("rotation", "oriented_rectangle"):
        entry.add_outline(label, points, ROTATED)
        entry.may_overhang = True
    elif kind == "circle":
        radius = math.dist(*points)
        entry.add_ellipse(label, [*points[0], radius, radius])
    else:
        entry.skip_shape(kind)
    if shape.get("description") or any((shape.get("flags") or {}).values()):
        entry.remark(SHAPE_DETAILS)


FORMAT = Format(
    "LabelMe",
    "the annotations in {files}",
    _files_of,
    _read,
    is_per_photo=True,
    unlisted="an image with no JSON file is left out.",
)
