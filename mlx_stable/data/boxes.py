"""Boxes as a data set gives them, and their mapping onto the upright photo."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data.values import LISTS, as_text, composed

Size = tuple[int, int]
"""Height, width."""

_OVERHANG = 0.01
"""Labelling tools round, and count from 0 or 1. A box may stick out by a pixel and this share."""
_TURNS = {2: "x", 3: "xy", 4: "y", 5: "t", 6: "tx", 7: "txy", 8: "ty"}
"""Each EXIF orientation, as a transposition and the axes to mirror after it."""


class Box(NamedTuple):
    label: str
    left: float
    top: float
    right: float
    bottom: float
    is_crowd: bool = False
    """COCO's region of many objects. A crowd is not learned, and objects found in it are not scored."""

    @classmethod
    def from_numbers(cls, label: Any, numbers: Any, layout: str, is_crowd: bool = False) -> "Box":
        if not (name := " ".join(composed(as_text(label, "a box's label")).split())):
            raise BadRow(f"the box {excerpt(numbers)} has no label. Give it one.")
        a, b, c, d = four_numbers(numbers)
        corners = {
            "xyxy": (a, b, c, d),
            "xywh": (a, b, a + c, b + d),
            "cxcywh": (a - c / 2, b - d / 2, a + c / 2, b + d / 2),
        }
        return cls(name, *corners[layout], is_crowd)

    @property
    def corners(self) -> tuple[float, float, float, float]:
        return self.left, self.top, self.right, self.bottom

    def moved_to(self, corners: Sequence[float]) -> "Box":
        return Box(self.label, corners[0], corners[1], corners[2], corners[3], self.is_crowd)

    def scaled(self, down: float, across: float) -> "Box":
        return self.moved_to([self.left * across, self.top * down, self.right * across, self.bottom * down])


def four_numbers(values: Any) -> list[float]:
    with suppress(TypeError, ValueError, OverflowError):
        numbers = list(map(float, values)) if isinstance(values, LISTS) else []
        if len(numbers) == 4 and all(map(math.isfinite, numbers)):
            return numbers
    raise BadRow(f"the box {excerpt(values)} is not four numbers. Correct it.")


def declared_size(height: Any, width: Any) -> Size | None:
    """Some tools write 0 or nothing for an unknown size, which gives None."""
    with suppress(TypeError, ValueError, OverflowError):
        if min(size := (round(float(height)), round(float(width)))) > 0:
            return size
    return None


@dataclass(frozen=True)
class Annotation:
    boxes: tuple[Box, ...]
    size: Size | None = None
    """The size of the image that was labelled, if the data gives it."""
    are_fractions: bool = False
    frame: str = "auto"
    """The value of --box-frame."""
    fix: str = "Correct it"
    """The advice for a box that is empty or out of frame."""

    @property
    def text(self) -> str:
        """The boxes for people to read. A model gets them in its own convention."""
        boxes = [{"label": box.label, "box": [round(n, 4) for n in box.corners]} for box in self.boxes]
        return json.dumps(boxes, ensure_ascii=False)

    def keeping(self, classes: Sequence[str]) -> "Annotation":
        return replace(self, boxes=tuple(box for box in self.boxes if not classes or box.label in classes))

    def upright(self, size: Size, orientation: int) -> tuple[list[Box], list[str]]:
        """The boxes as fractions of the upright photo, which has `size`, and remarks for the user."""
        turn, remarks = _TURNS.get(orientation, ""), []
        stored = (size[1], size[0]) if "t" in turn else size
        frame = self.frame
        if frame == "auto" and turn and self.boxes:
            fitting = [name for name, own in (("upright", size), ("stored", stored)) if self._fits(own)]
            frame = fitting[0] if fitting else "upright"
            if len(fitting) == 2:
                remarks.append(
                    "the photo is turned by its EXIF tag, and its boxes are taken as drawn on the upright "
                    "picture. Look with check --preview, and set --box-frame to upright or stored."
                )
        actual = stored if frame == "stored" else size
        if self.size and self.size != actual and not self.are_fractions:
            if not self._fits(actual):
                raise BadRow(
                    f"the boxes are for an image of {self.size[1]}x{self.size[0]}, and this one is "
                    f"{actual[1]}x{actual[0]}. Use the image that was labelled, or correct the size."
                )
            remarks.append("the image was resized after it was labelled, so its boxes are scaled with it.")
        if any(box.is_crowd for box in self.boxes):
            remarks.append("a box marks a crowd. It is not learned, and objects found in it are not scored.")
        boxes = [self._as_fractions(box, self.size or actual) for box in self.boxes]
        return [_turned(box, turn) if frame == "stored" else box for box in boxes], remarks

    def _fits(self, size: Size) -> bool:
        if self.are_fractions:
            return True
        if self.size is None:
            return all(box.right <= size[1] + 1 and box.bottom <= size[0] + 1 for box in self.boxes)
        return abs(self.size[0] * size[1] / self.size[1] - size[0]) <= 1 + _OVERHANG * size[0]

    def _as_fractions(self, box: Box, size: Size) -> Box:
        found = box if self.are_fractions else box.scaled(1 / size[0], 1 / size[1])
        slack = [_OVERHANG + 1 / side for side in size[::-1] * 2]
        clipped = found.moved_to([min(max(value, 0.0), 1.0) for value in found.corners])
        if any(abs(a - b) > most for a, b, most in zip(found.corners, clipped.corners, slack, strict=True)):
            limits = "from 0 to 1" if self.are_fractions else f"{size[1]}x{size[0]}"
            raise BadRow(f"{_named(box)} is out of the frame, which is {limits}. {self.fix}.")
        if clipped.right <= clipped.left or clipped.bottom <= clipped.top:
            raise BadRow(f"{_named(box)} is empty. {self.fix}.")
        return clipped


def _named(box: Box) -> str:
    return "the box of {}, from ({:g}, {:g}) to ({:g}, {:g}),".format(excerpt(box.label), *box.corners)


def _turned(box: Box, turn: str) -> Box:
    left, top, right, bottom = (box.top, box.left, box.bottom, box.right) if "t" in turn else box.corners
    left, right = (1 - right, 1 - left) if "x" in turn else (left, right)
    top, bottom = (1 - bottom, 1 - top) if "y" in turn else (top, bottom)
    return box.moved_to([left, top, right, bottom])
