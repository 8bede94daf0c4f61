"""A row's `objects` column -> its boxes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data import columns
from mlx_stable.data.boxes import Annotation, Box, declared_size, four_numbers
from mlx_stable.data.fields import Fields, Ledger
from mlx_stable.data.values import LISTS, as_list, is_blank, is_number, unpacked

COLUMN = "objects"
_BOX = ("bbox", "bboxes", "box", "boxes")
_LABEL = (
    *("category_name", "class_name", "name", "names", "label", "labels", "category", "categories"),
    *("class", "classes", "category_id", "class_id"),
)


@dataclass(frozen=True)
class BoxReading:
    """What the user said about boxes."""

    task: str = "auto"
    layout: str | None = None
    frame: str = "auto"

    def applies_to(self, row: Fields) -> bool:
        """Whether to learn the row's boxes. An answer column wins, unless --task is detection."""
        value = unpacked(row.values.get(COLUMN))
        if isinstance(value, Annotation) and self.task not in ("auto", "detection"):
            raise BadRow(f"the row has boxes, which --task {self.task} cannot use. Leave out --task.")
        if self.task == "auto":
            return _holds_boxes(value) and not row.present(columns.ANY_ANSWER)
        return self.task == "detection" and COLUMN in row.values

    def annotation(self, row: Fields, ledger: Ledger) -> Annotation:
        value = unpacked(row.take(COLUMN))
        if isinstance(value, Annotation):
            if self.layout:
                raise BadRow(
                    "--box-format is for an 'objects' column. This format has its own: leave it out."
                )
            return value if self.frame == "auto" else replace(value, frame=self.frame)
        if is_blank(value):
            raise BadRow(f"the column {COLUMN!r} is empty. Write [] for an image with no object.")
        objects = [_fields(one, ledger) for one in as_list(value or [], f"the column {COLUMN!r}")]
        numbers = [four_numbers(one.take(*_BOX)) for one in objects]
        areas = [one.take("area") for one in objects]
        if (layout := self.layout or _layout_by_area(numbers, areas)) is None and numbers:
            ledger.remarks.append(
                "boxes are taken as COCO's x, y, width and height. Look with check --preview, and set "
                "--box-format to xywh, xyxy or cxcywh."
            )
        boxes = []
        for one, own in zip(objects, numbers, strict=True):
            is_crowd = str(one.take("iscrowd")) in ("1", "True")
            boxes.append(Box.from_numbers(one.take(*_LABEL), own, layout or "xywh", is_crowd))
        size = declared_size(row.take("height"), row.take("width"))
        are_fractions = bool(numbers) and max(map(max, numbers)) <= 1
        return Annotation(tuple(boxes), size, are_fractions, self.frame, "Correct it, or set --box-format")


def _holds_boxes(value: Any) -> bool:
    if isinstance(value, LISTS):
        return not len(value) or (isinstance(value[0], Mapping) and _holds_boxes(value[0]))
    is_named = isinstance(value, Mapping) and any(columns.canonical(key) in _BOX for key in value)
    return is_named or isinstance(value, Annotation)


def _fields(item: Any, ledger: Ledger) -> Fields:
    if not isinstance(item, Mapping):
        raise BadRow(
            f"the column {COLUMN!r} holds {excerpt(item)}. Give each object a 'bbox' and a 'category'."
        )
    return ledger.open(item, f"in the column {COLUMN!r}")


def _layout_by_area(boxes: list[list[float]], areas: list[Any]) -> str | None:
    """Data sets on the Hub use both xywh and xyxy. The stated areas tell which."""
    if not all(map(is_number, areas)):
        return None
    computed = {"xywh": [c * d for _, _, c, d in boxes], "xyxy": [(c - a) * (d - b) for a, b, c, d in boxes]}
    for layout, own in computed.items():
        if all(math.isclose(one, float(area), rel_tol=0.01) for one, area in zip(own, areas, strict=True)):
            return layout
    return None
