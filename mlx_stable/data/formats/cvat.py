"""CVAT for images: one XML file with every image's shapes and tags."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from mlx_stable.core.errors import BadRow, InputError, UnusableData
from mlx_stable.core.wording import excerpt
from mlx_stable.data import split_names
from mlx_stable.data.boxes import declared_size
from mlx_stable.data.formats.base import OUTLINE, SHAPE_DETAILS, Entry, Format
from mlx_stable.data.formats.source import Source, with_suffix

_HEAD = re.compile(r"<annotations>\s*<(version|meta|image|track)\b")


def _files_of(source: Source, files: list[Path]) -> list[Path]:
    return [file for file in with_suffix(files, ".xml") if _HEAD.search(source.head(file))]


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    for path in files:
        try:
            root = source.xml(path)
        except BadRow as error:
            raise InputError(f"{path}: {error}") from error
        if root.find("track") is not None:
            raise UnusableData(f"{path} is CVAT for video, with tracks. Export it as 'CVAT for images'.")
        tags = root.findall("image/tag")
        # CVAT holds text only in attributes, so a tag that is always the same merely carries them.
        are_carriers = (
            len({tag.get("label") for tag in tags}) == 1 and root.find("image/tag/attribute") is not None
        )
        for image in root.findall("image"):
            name, subset = image.get("name", ""), image.get("subset")
            entry = Entry(path, [f"{subset}/{name}" if subset else name], part=f"image {excerpt(name)}")
            entry.split = split_names.in_name(subset or "")
            entry.size = declared_size(image.get("height"), image.get("width"))
            with entry.reading():
                for one in image:
                    if one.tag == "tag":
                        _add_tag(entry, one, are_carriers)
                    else:
                        _add_shape(entry, one)
            yield entry


def _add_tag(entry: Entry, tag: Element, is_carrier: bool) -> None:
    if not is_carrier:
        entry.labels.setdefault("tags", []).append(tag.attrib["label"])
    for attribute in tag.findall("attribute"):
        if text := (attribute.text or "").strip():
            entry.texts.setdefault(attribute.attrib["name"], []).append(text)


def _add_shape(entry: Entry, shape: Element) -> None:
    def numbers(*names: str) -> list[str | None]:
        return list(map(shape.get, names))

    label, degrees = shape.get("label"), shape.get("rotation")
    if shape.tag == "box":
        entry.add_box(label, numbers("xtl", "ytl", "xbr", "ybr"), "xyxy", degrees)
    elif shape.tag == "polygon":
        entry.add_outline(label, [point.split(",") for point in shape.attrib["points"].split(";")])
    elif shape.tag == "ellipse":
        entry.add_ellipse(label, numbers("cx", "cy", "rx", "ry"), degrees)
    elif shape.tag == "mask":
        entry.add_box(label, numbers("left", "top", "width", "height"), "xywh")
        entry.remark(OUTLINE)
    else:
        entry.skip_shape(shape.tag)
    if shape.find("attribute") is not None:
        entry.remark(SHAPE_DETAILS)


FORMAT = Format("CVAT", "the annotations in {files}", _files_of, _read)
