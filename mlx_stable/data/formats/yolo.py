"""YOLO: a text file for each image, with a line for each box."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.core.wording import excerpt
from mlx_stable.data import folders, split_names
from mlx_stable.data.formats.base import ROTATED, Entry, Format, pairs
from mlx_stable.data.formats.photos import is_drawn_copy
from mlx_stable.data.formats.source import Source, with_suffix

SETTINGS_SUFFIXES = (".yaml", ".yml")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_LARGEST_FRACTION = 2


def _numbers(line: str) -> list[float]:
    """The line's numbers, or none if it holds anything else. Some locales write a decimal comma."""
    words = line.split()
    return [float(word.replace(",", ".")) for word in words] if all(map(_NUMBER.fullmatch, words)) else []


def _is_box(line: str) -> bool:
    numbers = _numbers(line)
    return len(numbers) > 4 and numbers[0].is_integer() and max(map(abs, numbers[1:5])) < _LARGEST_FRACTION


def _files_of(source: Source, files: list[Path]) -> list[Path]:
    """Empty files say nothing, since most photos may have no box. One caption of numbers is outvoted."""
    labelled = (file for file in with_suffix(files, ".txt") if source.is_namesake(file))
    votes = {file: any(map(_is_box, lines)) for file in labelled if (lines := source.head_lines(file))}
    found = [file for file, is_box in votes.items() if is_box]
    return found if 2 * len(found) >= len(votes) else []


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    settings = _settings(source)
    names = _names(source, settings)
    source.categories.update(map(str, names.values()))
    if not names:
        source.remarks.append("the classes have only numbers. Name them in a data.yaml or a classes.txt.")
    places, present, entries = _splits_by_path(source, settings), set(source.documents), []
    for picture in filter(folders.is_photo, source.pictures):
        parts = source.relative(picture).parts
        tails = (own[start:] for own in (parts, parts[:-1]) for start in range(len(own)))
        split = next(filter(None, map(places.get, tails)), None) or source.split_of(picture) or "train"
        label_file = _label_file(source.folder, picture, present)
        if is_drawn_copy(source.relative(picture)) and label_file != picture.with_suffix(".txt"):
            continue
        entries.append(
            Entry(label_file or picture, photo=picture, split=split, has_boxes=True, are_fractions=True)
        )
    lines = {one.file: [line for _, line in source.lines(one.file)] for one in entries if one.file in present}
    if strays := [file for file in files if file not in lines]:
        source.remarks.append(
            f"a label file with no image is left out, such as {source.relative(strays[0])}."
        )
    are_boxes = "kpt_shape" in settings or _are_boxes(
        [_numbers(x)[1:] for own in lines.values() for x in own]
    )
    labelled = {entry.split for entry in entries if entry.file in lines}
    for entry in entries:
        if entry.split not in labelled:
            entry.left_out = f"the split {entry.split!r} has no label files, so it is left out."
        elif entry.file not in lines:
            entry.remark("an image with no label file is taken to show no object, as YOLO does.")
        with entry.reading():
            for line in lines.get(entry.file, ()):
                _add_line(entry, line, names, are_boxes)
        yield entry


def _are_boxes(lines: list[list[float]]) -> bool:
    """Whether the long lines are boxes with more after them, and not polygons. All the files decide."""
    long = [numbers for numbers in lines if len(numbers) > 5]
    if len(lengths := set(map(len, long))) != 1:
        return False
    if (length := lengths.pop()) == 6:  # A confidence, and then a track id, which counts from 1.
        return all(numbers[5] >= 1 and numbers[5].is_integer() for numbers in long)
    flags = {flag for numbers in long for flag in numbers[6::3]}
    return (length - 4) % 3 == 0 and (length % 2 == 1 or flags <= {0, 1, 2})


def _add_line(entry: Entry, line: str, names: dict[str, Any], are_boxes: bool) -> None:
    if len(numbers := _numbers(line)) < 5:
        raise BadRow(f"the line {excerpt(line)} is not a class's number and four more numbers. Correct it.")
    number, values = f"{numbers[0]:.12g}", numbers[1:]
    if not number.isdigit() or (names and number not in names):
        raise BadRow(f"the line {excerpt(line)} starts with no known class's number. Correct it.")
    label = names.get(number, number)
    if are_boxes or len(values) < 6 or (len(values) == 6 and values[5] >= _LARGEST_FRACTION):
        entry.add_box(label, values[:4], "cxcywh")
        if values[4:]:
            entry.remark(
                "only a line's box is learned, and not the keypoints, confidence or track id after it."
            )
        return
    # A polygon's points may be followed by a confidence, a track id, or both.
    extras = len(values) % 2 or 2 * (values[-1] >= _LARGEST_FRACTION)
    points = pairs(values[: len(values) - extras])
    if len(points) == 4:
        entry.add_outline(label, points, ROTATED)
        entry.may_overhang = True
    else:
        entry.add_outline(label, points)


def _settings(source: Source) -> dict[str, Any]:
    for path in sorted(with_suffix(source.documents, *SETTINGS_SUFFIXES), key=lambda file: len(file.parts)):
        try:
            content = yaml.load(source.text(path), yaml.BaseLoader)  # BaseLoader keeps a class "no" as text.
        except (yaml.YAMLError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"{path} is not valid YAML ({cause}). Mend it.") from error
        if isinstance(content, dict) and isinstance(content.get("names"), list | dict):
            return content
    return {}


def _names(source: Source, settings: dict[str, Any]) -> dict[str, Any]:
    lists = (f for f in source.documents if f.name in ("classes.txt", "labels.txt") or f.suffix == ".names")
    names = settings.get("names") or next(([line for _, line in source.lines(file)] for file in lists), [])
    return names if isinstance(names, dict) else {str(number): name for number, name in enumerate(names)}


def _splits_by_path(source: Source, settings: dict[str, Any]) -> dict[Any, str]:
    """The split of each listed folder or image, keyed by its path's end: roots differ by machine."""
    lists = {file.name: file for file in with_suffix(source.documents, ".txt")}
    places: dict[tuple[str, ...], str] = {}
    for key, split in split_names.SPLITS.items():
        usual = [name for name in (f"{key}.txt", f"autosplit_{key}.txt") if name in lists]
        given = settings.get(key) or usual
        for entry in map(str, given if isinstance(given, list) else [given]):
            listing = lists.get(PureWindowsPath(entry).name)
            for _, name in source.lines(listing) if listing else [(0, entry)]:
                parts = PureWindowsPath(name).parts
                for start in range(len(parts) if listing else max(len(parts) - 1, 1)):
                    places.setdefault(parts[start:], split)
    return places


def _label_file(folder: Path, picture: Path, present: set[Path]) -> Path | None:
    """Beside the photo, or with `labels` in place of one of its folders, or else in `labels` beside it."""
    parts = picture.relative_to(folder).with_suffix(".txt").parts
    swapped = ((*parts[:n], "labels", *parts[n + 1 :]) for n in reversed(range(len(parts) - 1)))
    places = (parts, *swapped, (*parts[:-1], "labels", parts[-1]))
    return next((path for own in places if (path := folder.joinpath(*own)) in present), None)


FORMAT = Format("YOLO", "the boxes in {files}", _files_of, _read, is_per_photo=True)
