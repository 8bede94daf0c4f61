"""DOTA: a text file for each image. A line has four corners in pixels, a label, and 1 if difficult."""

import re
from collections.abc import Iterator
from pathlib import Path

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data.formats.base import ROTATED, Entry, Format, pairs, photo_names
from mlx_stable.data.formats.source import Source, with_suffix

_LINE = re.compile(r"((?:-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?\s+){8})(\S.*?)(?:\s+([012]))?")
_HEADER = ("imagesource:", "gsd:")


def _is_object(line: str) -> bool:
    """A label that is a number needs the flag after it, to be told from a polygon's next point."""
    found = _LINE.fullmatch(line)
    return bool(found and (re.match(r"[^\W\d]", found[2]) or (found[3] and found[2].isdigit())))


def _files_of(source: Source, files: list[Path]) -> list[Path]:
    """The files with objects, and the photos' other files beside those, which may be empty."""
    texts = with_suffix(files, ".txt")
    found = {file for file in texts if any(map(_is_object, source.head_lines(file)))}
    homes = {file.parent for file in found if source.is_namesake(file)}
    return [file for file in texts if file.parent in homes and (file in found or source.is_namesake(file))]


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    for path in files:
        entry = Entry(path, photo_names(source, path), has_boxes=True, may_overhang=True)
        with entry.reading():
            for number, line in source.lines(path):
                if found := _LINE.fullmatch(line):
                    entry.add_outline(found[2], pairs(found[1].split()), ROTATED)
                    if found[3] not in (None, "0"):
                        entry.mark_difficult()
                elif not line.startswith(_HEADER):
                    raise BadRow(
                        f"line {number}, {excerpt(line)}, is not eight numbers and a label. Correct it."
                    )
        yield entry


FORMAT = Format("DOTA", "the rotated boxes in {files}", _files_of, _read, is_per_photo=True)
