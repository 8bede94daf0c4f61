"""A list with a file name and its text on each line, as OCR sets and Flickr8k have."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from mlx_stable.core.errors import BadRow, UnusableData
from mlx_stable.core.wording import excerpt
from mlx_stable.data import columns, images, split_names
from mlx_stable.data.formats.base import Entry, Format
from mlx_stable.data.formats.source import Source, with_suffix
from mlx_stable.data.values import composed

_EXTENSION = "|".join(map(re.escape, images.SUFFIXES))
_LINE = re.compile(rf'"?([^\t",;|]{{1,500}}?(?:{_EXTENSION}))(?:#\d+)?"?(?:( *[\t,;|] *| +)(.*))?', re.I)
_ID_LINE = re.compile(r"([^\t]+?)(\t)(.*)|(\S+)( +)(.*)")
_BOXES = re.compile(r'(.*[\s,;])?(-?[\d.]+[,;] ?){3}-?[\d.]+([\s,;].*)?|(-?[\d.]+\s+){4}\S+|.*"points"\s*:.*')
_TITLE_LINES = 5
_EMPTY_ROW = ',;|\t" '


def _split_line(source: Source, line: str) -> tuple[str, str] | None:
    """The photo's name and the text. A name without an extension counts only if there is such a photo."""
    if found := _LINE.fullmatch(line):
        name, separator, text = found[1], found[2] or "", found[3] or ""
    elif found := _ID_LINE.fullmatch(line):
        name, separator, text = (group for group in found.groups() if group is not None)
        if separator != "\t" and composed(PureWindowsPath(name).name) not in source.photo_names:
            return None
    else:
        return None
    is_quoted = re.fullmatch(r'"(""|\\"|[^"])*"', text) and (separator.strip() or '""' in text[1:-1])
    return name, (re.sub(r'["\\]"', '"', text[1:-1]) if is_quoted else text).strip()


def _is_header(line: str) -> bool:
    cells = [columns.canonical(cell.strip('" ')) for cell in re.split(r"[\t,;|]", line)]
    return len(cells) > 1 and cells[0] in (*columns.KNOWN, "id", "name") and not _LINE.fullmatch(line)


def _files_of(source: Source, files: list[Path]) -> list[Path]:
    def is_list(file: Path) -> bool:
        lines = [line for line in source.head_lines(file) if line.strip(_EMPTY_ROW)]
        if file.suffix.lower() != ".txt" and not (lines and _LINE.fullmatch(lines[0])):
            return False  # A table with column names.
        listed = [found for line in lines if (found := _split_line(source, line)) and found[1]]
        named = [name for name, _ in listed if _names_a_photo(source, name)]
        return (
            bool(named)
            and 2 * len(listed) >= len(lines) - _TITLE_LINES
            and not _numbers_the_folders(source, file)
        )

    return [
        file
        for file in with_suffix(files, ".txt", ".csv", ".tsv")
        if not source.is_namesake(file) and is_list(file)
    ]


def _names_a_photo(source: Source, name: str) -> bool:
    """A list that was named, or whose photos are elsewhere, is one even if none of them is found here."""
    is_elsewhere = source.only or source.hints.image_root
    return (
        bool(is_elsewhere and _LINE.fullmatch(name))
        or composed(PureWindowsPath(name).name) in source.photo_names
    )


def _numbers_the_folders(source: Source, file: Path) -> bool:
    """Whether the list only gives each class folder a number, as in `cat/1.jpg 0`. The names teach more."""
    pairs = set()
    for _, line in source.lines(file):
        if source.only or not (found := _split_line(source, line)) or not found[1].isdigit():
            return False
        pairs.add((PureWindowsPath(found[0]).parent.name, found[1]))
    return len(pairs) > 1 and all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    splits = _listed_splits(source)
    files = _without_copies(source, files)
    for path in files:
        by_photo: dict[object, Entry] = {}
        for number, line in _body(source, path):
            if found := _split_line(source, line):
                entry = by_photo.setdefault(found[0], Entry(path, found[:1], row=number))
                entry.split = splits.get(found[0])
                if splits and not entry.split:
                    entry.left_out = "an image that no split's list names is left out."
                entry.texts.setdefault("text", []).extend(filter(None, found[1:]))
            else:
                fault = BadRow(f"the line {excerpt(line)} is not a photo's name and a text. Correct it.")
                by_photo[number] = Entry(path, row=number, fault=fault)
        texts = [text for entry in by_photo.values() for text in entry.texts.get("text", ())]
        if source.hints.task == "auto" and 2 * sum(bool(_BOXES.fullmatch(text)) for text in texts) > len(
            texts
        ):
            raise UnusableData(
                f"{path} seems to be a list of boxes, as Keras, RetinaNet and PaddleOCR write. Export them "
                "as COCO, or as a CSV file with the columns filename, class, xmin, ymin, xmax and ymax. "
                "--task text learns the lines as they are."
            )
        yield from by_photo.values()


def _body(source: Source, path: Path) -> list[tuple[int, str]]:
    """The lines below any column names, without the empty rows that a spreadsheet leaves."""
    lines = [(number, line) for number, line in source.lines(path) if line.strip(_EMPTY_ROW)]
    place = next((place for place, (_, line) in enumerate(lines[:_TITLE_LINES]) if _is_header(line)), None)
    if place is None or any(_LINE.fullmatch(line) for _, line in lines[:place]):
        return lines
    if len(re.split(r"[\t,;|]", header := lines[place][1])) > 2:
        raise UnusableData(f"{path} is a table with the columns {excerpt(header)}. Rename it to end in .csv.")
    return [(number, line) for number, line in lines[place + 1 :] if line != header]


def _without_copies(source: Source, files: list[Path]) -> list[Path]:
    """Flickr8k also has its captions as lemmas, and lists of people's ratings."""
    chosen = [
        file for file in files if file.name.endswith(".token.txt") and ".lemma." not in file.name
    ] or files
    if "train" in (named := {file: split_names.in_name(file.stem) for file in chosen}).values():
        chosen = [file for file in chosen if named[file]]
    if others := [file.name for file in files if file not in chosen]:
        source.remarks.append(f"left out {', '.join(others)}. Name a file with --dataset to learn from it.")
    return chosen


def _listed_splits(source: Source) -> dict[str, str]:
    """The split of each photo, from files such as Flickr_8k.devImages.txt that hold only names."""
    listed: dict[str, str] = {}
    for file in () if source.only else with_suffix(source.documents, ".txt"):
        if (split := split_names.in_name(file.stem)) and not source.is_namesake(file):
            lines = [_LINE.fullmatch(line) for _, line in source.lines(file)]
            if all(found and not found[3] for found in lines):
                listed |= {found[1]: split for found in lines if found}
    return listed if "train" in listed.values() else {}


FORMAT = Format(
    "a list of file names and text",
    "the text after each name in {files}",
    _files_of,
    _read,
    unlisted="an image that no line names is left out.",
)
