"""A view is an altered copy of a photo. This file holds its geometry, which boxes and pixels both follow."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import product
from typing import NamedTuple

from mlx_stable.core import storage
from mlx_stable.data.boxes import Box, Size

VIEWS_VERSION = 1
"""Part of a view's cache key. Raise it when the same `View` would give other pixels."""

Point = tuple[float, float]
"""Across, down."""


class Window(NamedTuple):
    """A rectangle, in the upright photo's pixels."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def around(cls, points: Sequence[Point]) -> "Window":
        # Rounding first keeps a float's last bit from adding a line of pixels.
        across, down = ([round(point[axis], 6) for point in points] for axis in (0, 1))
        return cls(
            math.floor(min(across)), math.floor(min(down)), math.ceil(max(across)), math.ceil(max(down))
        )

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def centre(self) -> Point:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2


@dataclass(frozen=True)
class View:
    """The window is turned about its centre, stretched to the photo's size, mirrored, and then coloured."""

    window: Window
    degrees: float = 0.0
    """How far the photo appears turned, anticlockwise, before any mirroring."""
    is_mirrored: bool = False
    saturation: float = 1.0
    contrast: float = 1.0
    brightness: float = 1.0

    @classmethod
    def whole(cls, size: Size) -> "View":
        """The view that changes nothing."""
        return cls(Window(0, 0, size[1], size[0]))

    @property
    def digest(self) -> str:
        return storage.digest_values(VIEWS_VERSION, astuple(self))

    def to_photo(self, point: Point) -> Point:
        """The photo's pixel at these fractions of the view, before any mirroring."""
        window = self.window
        across, down = turned(
            ((point[0] - 0.5) * window.width, (point[1] - 0.5) * window.height), self.degrees
        )
        return window.centre[0] + across, window.centre[1] + down

    def region(self, size: Size) -> Window:
        """The part of the photo that the view reads."""
        reach = Window.around([self.to_photo(corner) for corner in product((0, 1), (0, 1))])
        return Window(
            max(reach.left, 0), max(reach.top, 0), min(reach.right, size[1]), min(reach.bottom, size[0])
        )

    def moved(self, box: Box, size: Size) -> Box:
        """From fractions of the photo to fractions of the view. A turned box becomes the box around it."""
        corners = _corners([box], size, self.window.centre, self.degrees)
        across = [0.5 + (-x if self.is_mirrored else x) / self.window.width for x, _ in corners]
        down = [0.5 + y / self.window.height for _, y in corners]
        edges = min(across), min(down), max(across), max(down)
        return box.moved_to([min(max(edge, 0.0), 1.0) for edge in edges])


def turned(point: Point, degrees: float) -> Point:
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return cosine * point[0] - sine * point[1], sine * point[0] + cosine * point[1]


def frame(size: Size, degrees: float, scale: float, place: Point, kept: Sequence[Box]) -> Window:
    """A window with the photo's shape, about `scale` of its sides, that holds the whole of each `kept` box.

    `place` runs from -1 to 1 across the room that the window has. The window leaves the photo only if it is
    turned, and the boxes need that.
    """
    sides = size[1], size[0]
    middle = sides[0] / 2, sides[1] / 2
    # The upright box around a window of scale 1.
    reach = turned((sides[0], -sides[1]), abs(degrees))[0], turned(sides, abs(degrees))[1]
    scale = min(scale, sides[0] / reach[0], sides[1] / reach[1])
    corners = _corners(kept, size, middle, degrees)
    spans = [(min(values), max(values)) for values in zip(*corners, strict=True)]
    for (low, high), side in zip(spans, sides, strict=False):
        scale = max(scale, (high - low) / side)
    room = [max(sides[axis] - scale * reach[axis], 0) / 2 for axis in (0, 1)]
    half = [scale * side / 2 for side in sides]
    offset = list(turned((place[0] * room[0], place[1] * room[1]), -degrees))
    for axis, (low, high) in enumerate(spans):
        offset[axis] = min(max(offset[axis], high - half[axis]), low + half[axis])
    shift = turned((offset[0], offset[1]), degrees)
    across, down = middle[0] + shift[0], middle[1] + shift[1]
    return Window.around([(across - half[0], down - half[1]), (across + half[0], down + half[1])])


def _corners(boxes: Sequence[Box], size: Size, centre: Point, degrees: float) -> list[Point]:
    """The boxes' corners in pixels from `centre`, along the sides of a window that is turned by `degrees`."""
    return [
        turned((across * size[1] - centre[0], down * size[0] - centre[1]), -degrees)
        for box in boxes
        for across, down in product((box.left, box.right), (box.top, box.bottom))
    ]
