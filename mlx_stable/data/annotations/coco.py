"""COCO: one JSON file for each split."""

import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.core.wording import excerpt, plural
from mlx_stable.data import split_names
from mlx_stable.data.annotations.rows import Rows
from mlx_stable.data.boxes import Annotation, Box, declared_size

HEAD = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[\s*\{')
_TRIED_NAMES = 20


def load(path: Path) -> dict[str, Any] | None:
    """The COCO document, or None for other JSON."""
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Mend it, or export it again.") from error
    return document if isinstance(document, dict) and {"images", "annotations"} <= document.keys() else None


def read_folder(folder: Path, files: list[Path], pictures: list[Path], encoding: str | None) -> Rows:
    rows = Rows(folder)
    found = [file for file in files if file.suffix.lower() == ".json"]
    # Prefer `instances` files: COCO also ships captions and keypoints for the same images.
    for path in [file for file in found if file.name.startswith("instances")] or found:
        if document := load(path):
            _add(rows, path, document, split_names.in_name(path.stem) or rows.split_of(path) or "train")
    records = [row for own in rows.by_split.values() for row in own]
    if all(isinstance(row, dict) for row in records):
        listed = {folder / row["image"] for row in records}
        rows.remark_on(set(pictures) - listed, "an image that no annotation file lists is left out.")
    return rows


def read_file(path: Path, document: dict[str, Any]) -> Rows:
    rows = Rows(path.parent.parent if path.parent.name.casefold() == "annotations" else path.parent)
    _add(rows, path, document, "train")
    return rows


def _add(rows: Rows, path: Path, document: dict[str, Any], split: str) -> None:
    try:
        names = {_key(category["id"]): category["name"] for category in document.get("categories", ())}
        rows.categories.update(map(str, names.values()))
        by_image = defaultdict(list)
        for entry in document["annotations"]:
            by_image[_key(entry["image_id"])].append(dict(entry))
        files = [PureWindowsPath(image["file_name"]).as_posix() for image in document["images"]]
        numbers = [_key(image["id"]) for image in document["images"]]
        strays = by_image.keys() - set(numbers)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not laid out as COCO is ({cause}). Export it again.") from error
    if len(set(numbers)) < len(numbers):
        raise InputError(f"{path} gives two images the same id, so their boxes are mixed. Export it again.")
    if strays:
        count = plural(len(strays), "image")
        rows.remarks.append(f"{path.name} has boxes for {count} that it does not list. They are left out.")
    if any(entry.get("segmentation") or entry.get("keypoints") for entry in document["annotations"]):
        rows.remarks.append(f"only the boxes of {path.name} are learned, and not its masks or keypoints.")
    home = _image_folder(rows, path, files[:_TRIED_NAMES])
    for image, name, number in zip(document["images"], files, numbers, strict=True):
        source = f"{path.name}, image {excerpt(image['id'])}"
        places = (home / own for own in (name.lstrip("/"), Path(name).name) if home)
        picture = next(filter(Path.is_file, places), name)
        rows.add(split, source, picture, partial(_annotation, image, by_image[number], names))


def _key(number: Any) -> str:
    """Scripts write the same id as 7, 7.0 or "7"."""
    return str(int(number) if isinstance(number, float) and number.is_integer() else number)


def _annotation(image: Any, entries: list[dict[str, Any]], names: dict[str, Any]) -> Annotation:
    boxes = []
    for entry in entries:
        if _key(number := entry.get("category_id")) not in names:
            raise BadRow(f"the category {excerpt(number)} is not among 'categories'. Add it.")
        label = names[_key(number)]
        boxes.append(Box.from_numbers(label, entry.get("bbox"), "xywh", entry.get("iscrowd") == 1))
    return Annotation(tuple(boxes), declared_size(image.get("height"), image.get("width")))


def _image_folder(rows: Rows, path: Path, names: list[str]) -> Path | None:
    """The folder with most of `names`. Splits may share names, so the split of `path` wins a tie."""
    split = split_names.in_name(path.stem) or rows.split_of(path)
    folders = [path.parent, rows.folder, *sorted(rows.folder.glob("*/")), *sorted(rows.folder.glob("*/*/"))]
    folders += sorted(path.parent.parent.glob("*/")) if path.parent != rows.folder else []

    def fit(home: Path) -> tuple[int, int, bool]:
        whole = sum((home / name).is_file() for name in names)
        bare = sum((home / Path(name).name).is_file() for name in names)
        return max(whole, bare), whole, rows.split_of(home / "image") == split

    best = max(folders, key=fit)
    return best if fit(best)[0] else None
