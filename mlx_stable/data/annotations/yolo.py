"""YOLO: a text file for each image, with a line for each box."""

import re
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.core.wording import excerpt
from mlx_stable.data import split_names, text_files
from mlx_stable.data.annotations.rows import Rows
from mlx_stable.data.boxes import Annotation, Box, four_numbers

LINES = re.compile(rb"(\xef\xbb\xbf)?(\d+(\.0)?([ \t]+-?[01](\.\d+)?(e-\d+)?){4,}\s*)+")
SETTINGS_SUFFIXES = (".yaml", ".yml")


def read_folder(folder: Path, files: list[Path], pictures: list[Path], encoding: str | None) -> Rows:
    rows = Rows(folder)
    settings = _settings(files)
    names = _names(settings, files, encoding)
    rows.categories.update(map(str, names.values()))
    if not names:
        rows.remarks.append("the classes have only numbers. Name them in a data.yaml or a classes.txt.")
    places = _splits_by_path(settings, files, encoding)
    present = set(files)
    by_split: dict[str, dict[Path, Path | None]] = {}
    for picture in pictures:
        parts = picture.relative_to(folder).parts
        tails = (own[start:] for own in (parts, parts[:-1]) for start in range(len(own)))
        split = next(filter(None, map(places.get, tails)), None) or rows.split_of(picture) or "train"
        by_split.setdefault(split, {})[picture] = _label_file(folder, picture, present)
    bare: list[Path] = []
    for split, labels in by_split.items():
        if not any(labels.values()):
            rows.remark_on(labels, f"the split {split!r} has no label files, so it is left out.")
            continue
        for picture, path in labels.items():
            bare += [] if path else [picture]
            reader = partial(_annotation, path, names, "kpt_shape" in settings, encoding)
            rows.add(split, str((path or picture).relative_to(folder)), picture, reader)
    rows.remark_on(bare, "an image with no label file is taken to show no object, as YOLO does.")
    return rows


def _settings(files: list[Path]) -> dict[str, Any]:
    for path in sorted((f for f in files if f.suffix in SETTINGS_SUFFIXES), key=lambda f: len(f.parts)):
        try:
            content = yaml.load(path.read_bytes(), yaml.BaseLoader)  # BaseLoader keeps a class "no" as text.
        except (yaml.YAMLError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"{path} is not valid YAML ({cause}). Mend it.") from error
        if isinstance(content, dict) and isinstance(content.get("names"), list | dict):
            return content
    return {}


def _names(settings: dict[str, Any], files: list[Path], encoding: str | None) -> dict[str, Any]:
    lists = (file for file in files if file.name in ("classes.txt", "labels.txt") or file.suffix == ".names")
    names = settings.get("names") or next((_lines(file, encoding) for file in lists), [])
    return names if isinstance(names, dict) else {str(number): name for number, name in enumerate(names)}


def _splits_by_path(settings: dict[str, Any], files: list[Path], encoding: str | None) -> dict[Any, str]:
    """The split of each listed folder or image, keyed by its path's end: roots differ by machine."""
    lists = {file.name: file for file in files if file.suffix == ".txt"}
    places: dict[tuple[str, ...], str] = {}
    for key, split in split_names.SPLITS.items():
        usual = [name for name in (f"{key}.txt", f"autosplit_{key}.txt") if name in lists]
        given = settings.get(key) or usual
        for entry in map(str, given if isinstance(given, list) else [given]):
            listing = lists.get(PureWindowsPath(entry).name)
            for name in _lines(listing, encoding) if listing else [entry]:
                parts = PureWindowsPath(name).parts
                for start in range(len(parts) if listing else max(len(parts) - 1, 1)):
                    places.setdefault(parts[start:], split)
    return places


def _label_file(folder: Path, picture: Path, present: set[Path]) -> Path | None:
    parts = picture.relative_to(folder).with_suffix(".txt").parts
    swapped = ((*parts[:n], "labels", *parts[n + 1 :]) for n in reversed(range(len(parts) - 1)))
    return next((path for own in (parts, *swapped) if (path := folder.joinpath(*own)) in present), None)


def _lines(path: Path, encoding: str | None) -> list[str]:
    with text_files.open_text(path, encoding) as file:
        return [line.strip() for line in file if line.strip()]


def _annotation(
    path: Path | None, names: dict[str, Any], has_keypoints: bool, encoding: str | None
) -> Annotation:
    boxes = []
    for line in _lines(path, encoding) if path else ():
        number, *values = line.split()
        if not (number := number.removesuffix(".0")).isdigit() or (names and number not in names):
            raise BadRow(f"the line {excerpt(line)} starts with no known class's number. Correct it.")
        label = names.get(number, number)
        if len(values) < 6 or len(values) % 2 or has_keypoints:  # Keypoints or a confidence may follow.
            boxes.append(Box.from_numbers(label, values[:4], "cxcywh"))
            continue
        points = [four_numbers(values[start : start + 2] * 2) for start in range(0, len(values), 2)]
        across, down, *_ = zip(*points, strict=True)
        boxes.append(Box.from_numbers(label, [min(across), min(down), max(across), max(down)], "xyxy"))
    return Annotation(tuple(boxes), are_fractions=True)
