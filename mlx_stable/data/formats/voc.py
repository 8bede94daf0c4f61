"""Pascal VOC: an XML file for each image."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

from mlx_stable.core.errors import BadRow
from mlx_stable.data import split_names
from mlx_stable.data.boxes import declared_size
from mlx_stable.data.formats.base import Entry, Format, photo_names
from mlx_stable.data.formats.source import Source, with_suffix

_ROOT = re.compile(r"<annotation[\s/>]")


def _files_of(source: Source, files: list[Path]) -> list[Path]:
    """All the XML files, if any is VOC's, so that a damaged one is reported."""
    found = with_suffix(files, ".xml")
    return found if any(_ROOT.search(source.head(file)) for file in found) else []


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    listed = _listed_splits(source)
    for path in files:
        entry = Entry(path, photo_names(source, path), split=listed.get(path.stem), has_boxes=True)
        if listed and path.stem not in listed:
            entry.left_out = "an image that no list in ImageSets names is left out."
        with entry.reading():
            if (root := source.xml(path)).tag != "annotation":
                raise BadRow("there is no <annotation>. Move the file elsewhere.")
            entry.names = photo_names(
                source, path, PureWindowsPath((root.findtext("filename") or "").strip()).name
            )
            entry.size = declared_size(root.findtext("size/height"), root.findtext("size/width"))
            for one in (*root.findall("object"), *root.findall("objects/object")):
                _add_object(entry, one)
        yield entry


def _add_object(entry: Entry, one: Element) -> None:
    def numbers(parent: str, *names: str) -> list[str | None]:
        return [one.findtext(f"{parent}/{name}") for name in names]

    label = one.findtext("name")
    if one.find("robndbox") is not None:  # roLabelImg's rotated box, in radians.
        degrees = math.degrees(float(one.findtext("robndbox/angle") or 0))
        entry.add_box(label, numbers("robndbox", "cx", "cy", "w", "h"), "cxcywh", degrees)
    elif one.find("bndbox") is None and (points := one.findall("polygon/pt")):
        entry.add_outline(label, [(point.findtext("x"), point.findtext("y")) for point in points])
    else:
        degrees = float(
            one.findtext("attributes/attribute[name='rotation']/value") or 0
        )  # As CVAT writes it.
        entry.add_box(label, numbers("bndbox", "xmin", "ymin", "xmax", "ymax"), "xyxy", degrees)
    if (one.findtext("difficult") or "").strip().lower() in ("1", "true"):
        entry.mark_difficult()


def _listed_splits(source: Source) -> dict[str, str]:
    lists = {
        file.stem.casefold(): file
        for file in with_suffix(source.documents, ".txt")
        if file.parent.name == "ImageSets" or file.parent.parts[-2:] == ("ImageSets", "Main")
    }
    listed: dict[str, str] = {}
    for name, split in {"trainval": "train", **split_names.SPLITS}.items():
        if name in lists:
            listed |= {line: split for _, line in source.lines(lists[name])}
    return listed


FORMAT = Format(
    "Pascal VOC",
    "the boxes in {files}",
    _files_of,
    _read,
    is_per_photo=True,
    unlisted="an image with no XML file is left out. One with no object in it is a row.",
)
