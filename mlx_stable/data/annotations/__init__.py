"""Recognises and reads detection folders: COCO, Pascal VOC and YOLO."""

import re
from functools import partial
from pathlib import Path

from mlx_stable.core import events
from mlx_stable.core.errors import UnusableData
from mlx_stable.data import images
from mlx_stable.data.annotations import coco, voc, yolo
from mlx_stable.data.tables import Splits

_READERS = {"COCO": coco.read_folder, "Pascal VOC": voc.read_folder, "YOLO": yolo.read_folder}
_MASKS = re.compile(r"masks?|annotations?|labels?|segmentation\w*")
_LAYOUT_NAME = re.compile(
    r"(jpeg|png)?(images?|imgs?)|photos|data|obj(_train_data)?|(train|val|valid|test)[a-z]*_?\d*|"
    + _MASKS.pattern
)
_FILES_OPENED = 20


def read_boxes(kind: str, folder: Path, files: list[Path], encoding: str | None) -> Splits:
    with events.phase(f"Reading {folder}"):
        if kind not in _READERS:
            raise UnusableData(
                f"{folder} is a {kind} data set, with masks, and not a folder of classes. "
                "Export its objects as boxes, in COCO, Pascal VOC or YOLO."
            )
        pictures = [file for file in files if file.suffix.lower() in images.SUFFIXES]
        rows = _READERS[kind](folder, files, pictures, encoding)
    if not rows.by_split:
        raise UnusableData(f"{folder} looks like {kind}, and no image in it has boxes. Check its layout.")
    return {split: partial(rows.table, split) for split in rows.by_split}


def may_be_coco(file: Path) -> bool:
    head = _head(file) if file.suffix.lower() == ".json" else b""
    is_one_object = head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and not re.search(rb"\}\s*\{", head)
    return is_one_object and bool(coco.HEAD.search(head))


def kind_of(folder: Path, files: list[Path], wants_boxes: bool) -> str | None:
    """The annotation format of these files, or None if they have none."""
    homes = {file.parent for file in files if file.suffix.lower() in images.SUFFIXES}
    if not homes:
        return None

    def heads(suffix: str) -> list[bytes]:
        own = [file for file in files if file.suffix.lower() == suffix]
        return [_head(file) for file in own[:: len(own) // _FILES_OPENED + 1]]

    if any(yolo.LINES.fullmatch(head.rpartition(b"\n")[0] or head) for head in heads(".txt")):
        return "YOLO"
    names = {home.name.casefold() for home in homes - {folder}}
    if sum(not _LAYOUT_NAME.fullmatch(name) for name in names) > 1 and not wants_boxes:
        return None  # Class folders take priority over annotation files.
    if any(b"<annotation" in head for head in heads(".xml")):
        return "Pascal VOC"
    if any(map(coco.HEAD.search, heads(".json"))):
        return "COCO"
    is_masked = any(map(_MASKS.fullmatch, names)) and all(map(_LAYOUT_NAME.fullmatch, names))
    return "segmentation" if is_masked and len(names) > 1 else None


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(1 << 14)
