"""What a format is, and the entries that it yields."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.core.wording import excerpt
from mlx_stable.data import images, split_names
from mlx_stable.data.boxes import Box, Size, four_numbers
from mlx_stable.data.formats.source import Source

ROTATED = "a rotated box is learned as the upright box around it."
OUTLINE = "an outline is learned as the box around it."
SHAPE_DETAILS = "only the box and label of a shape are learned, and not its attributes or text."
_DIFFICULT = "an object marked as difficult counts as a crowd, as in VOC's own scoring."


@dataclass(slots=True)
class Entry:
    """What the annotations say about one photo."""

    file: Path
    names: Sequence[str] = ()
    """What the photo may be called, the likeliest first. A name may lack its extension."""
    photo: Path | None = None
    stand_in: str | None = None
    """The photo as a URL or in base64, for when no file is found."""
    row: int | None = None
    """The row of `file`, if that is a table."""
    part: str = ""
    """The part of `file` that is about this photo, for messages."""
    split: str | None = None
    boxes: list[Box] = field(default_factory=list)
    has_boxes: bool = False
    """Whether the file is one of boxes, even if it has none for this photo."""
    size: Size | None = None
    are_fractions: bool = False
    may_overhang: bool = False
    """Whether to cut the boxes to the frame. The corners of a rotated box often lie outside it."""
    labels: dict[str, list[str]] = field(default_factory=dict)
    """The labels of the whole photo, by the name of the field that holds them."""
    texts: dict[str, list[str]] = field(default_factory=dict)
    """Text for the whole photo, by field. Several texts in one field are each right."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Further columns of the row, which are used or reported like any table's."""
    is_row: bool = False
    """Whether `columns` already holds the answer."""
    remarks: tuple[str, ...] = ()
    left_out: str = ""
    """The reason that this photo gives no row."""
    fault: BadRow | None = None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A fault inside becomes this row's problem, so that the other rows are still read."""
        try:
            yield
        except BadRow as error:
            self.fault = error
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            self.fault = BadRow(f"an annotation is not as its tool writes it ({cause}). Export it again.")

    def remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks += (text,)

    def add_box(
        self,
        label: Any,
        numbers: Any,
        layout: str = "xyxy",
        degrees: Any = 0,
        is_crowd: bool = False,
        turns_on_corner: bool = False,
    ) -> None:
        """`degrees` is a clockwise rotation about the box's centre, or else about its top left corner."""
        box = Box.from_numbers(label, numbers, layout, is_crowd)
        if angle := math.radians(float(degrees or 0) % 360):
            left, top, right, bottom = box.corners
            x, y = (left, top) if turns_on_corner else ((left + right) / 2, (top + bottom) / 2)
            cos, sin = math.cos(angle), math.sin(angle)
            offsets = [(across - x, down - y) for across in (left, right) for down in (top, bottom)]
            box = box.moved_to(_around([(x + a * cos - b * sin, y + a * sin + b * cos) for a, b in offsets]))
            self.may_overhang = True
            self.remark(ROTATED)
        self.boxes.append(box)

    def add_outline(self, label: Any, points: Iterable[Sequence[Any]], remark: str = OUTLINE) -> None:
        self.add_box(label, _around(points))
        if remark:
            self.remark(remark)

    def add_ellipse(self, label: Any, centre_and_radii: Sequence[Any], degrees: Any = 0) -> None:
        x, y, a, b = four_numbers(centre_and_radii)
        angle = math.radians(float(degrees or 0))
        cos, sin = math.cos(angle), math.sin(angle)
        self.add_box(
            label, [x, y, 2 * math.hypot(a * cos, b * sin), 2 * math.hypot(a * sin, b * cos)], "cxcywh"
        )
        self.may_overhang = True
        self.remark(OUTLINE)

    def mark_difficult(self) -> None:
        """Marks the last box."""
        self.boxes[-1] = self.boxes[-1]._replace(is_crowd=True)
        self.remark(_DIFFICULT)

    def skip_shape(self, kind: str) -> None:
        self.remark(f"a shape of the kind {excerpt(kind)} gives no box, so it is not learned.")


@dataclass(frozen=True)
class Format:
    name: str
    answers: str
    """Where the answers come from, for `check`. `{files}` stands for the files that were read."""
    files_of: Callable[[Source, list[Path]], list[Path]]
    """Those of the files that are in this format."""
    read: Callable[[Source, list[Path]], Iterable[Entry]]
    is_per_photo: bool = False
    """Whether each photo has a file of its own. A photo's folder may then name its split."""
    unlisted: str = "an image that no annotation file lists is left out."


def table_entries(source: Source, files: list[Path]) -> Iterator[tuple[Entry, Mapping[str, Any]]]:
    """An entry for each row of the tables, with its cells. An unreadable row has a fault and no cells."""
    for file in files:
        for number, row in source.records(file):
            if not isinstance(row, BadRow | Mapping):
                row = BadRow(f"the row is {excerpt(row)}. Make it an object with named columns.")
            is_bad = isinstance(row, BadRow)
            yield Entry(file, row=number, fault=row if is_bad else None), {} if is_bad else row


def leave_out_copies(source: Source, files: list[Path], preferred: list[Path]) -> list[Path]:
    """The preferred files. Beside one for training, a file with no split is the whole that was split up."""
    splits = {file: split_names.in_name(file.stem) or source.split_of(file) for file in preferred}
    chosen = [file for file in preferred if splits[file] or "train" not in splits.values()]
    if others := [file.name for file in files if file not in chosen]:
        source.remarks.append(f"left out {', '.join(others)}. Name a file with --dataset to learn from it.")
    return chosen


def photo_names(source: Source, file: Path, stated: str = "") -> list[str]:
    """The names for a file's own photo. The `stated` one is last, as renaming the files makes it stale."""
    own, other = source.relative(file).with_suffix("").as_posix(), PureWindowsPath(stated)
    if other.suffix.lower() in images.SUFFIXES:
        return [own + other.suffix, own, stated, other.with_suffix("").as_posix()]
    return [own, stated] if stated and other.name != file.name else [own]


def pairs(numbers: Sequence[Any]) -> list[Sequence[Any]]:
    return [numbers[start : start + 2] for start in range(0, len(numbers), 2)]


def _around(points: Iterable[Sequence[Any]]) -> list[float]:
    if not (checked := [four_numbers([*point, *point]) for point in points]):
        raise BadRow("a shape has no points. Remove it.")
    across, down, *_ = zip(*checked, strict=True)
    return [min(across), min(down), max(across), max(down)]
