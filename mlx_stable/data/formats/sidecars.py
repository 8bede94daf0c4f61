"""A file for each image that holds its answer, beside it as in WebDataset, or in a sibling folder."""

from collections.abc import Iterator
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from mlx_stable.core.errors import BadRow, UnusableData
from mlx_stable.core.wording import plural
from mlx_stable.data import columns, limits
from mlx_stable.data.formats.base import Entry, Format
from mlx_stable.data.formats.photos import Photos
from mlx_stable.data.formats.source import Source, with_suffix
from mlx_stable.data.values import composed, parse_json

_CHARACTERS = 2 * limits.ROW_TEXT_CHARACTERS


def _photo_of(file: Path) -> Path:
    """The path without the file's own ending. Tesseract's transcriptions end in `.gt.txt`."""
    return file.with_name(composed(file.stem.removesuffix(".gt") or file.stem))


def _files_of(suffix: str, source: Source, files: list[Path]) -> list[Path]:
    """A file away from its photo counts only where most photos have one, as names can match by chance."""
    found = [file for file in with_suffix(files, suffix) if _photo_of(file).name in source.photo_names]
    if suffix == ".json":
        found = list(filter(source.is_namesake, found))
    homes = {picture.parent for picture in source.pictures}
    own = (
        {composed(str(path)) for photo in source.pictures for path in (photo, photo.with_suffix(""))}
        if found
        else ()
    )
    if beside := [file for file in found if composed(str(_photo_of(file))) in own]:
        return beside
    apart = [file for file in found if file.parent not in homes]
    return apart if 2 * len(apart) >= len(source.pictures) else []


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    suffix = files[0].suffix.lower()
    paired = _paired(source, files)
    entries = []
    for picture in source.pictures:
        file = paired.get(picture)
        # The folders around a photo with a file beside it have been searched for splits, and may be classes.
        is_apart = file is not None and file.parent != picture.parent
        entries.append(entry := Entry(file or picture, photo=picture, split=None if is_apart else "train"))
        with entry.reading():
            if file is None:
                raise BadRow(f"the image has no {suffix} file with its answer. Add {picture.stem}{suffix}.")
            if suffix == ".json":
                entry.columns, entry.is_row = {"answer": _parsed(source.text(file))}, True
            else:
                entry.columns = {
                    "label" if suffix == ".cls" else "caption": source.text(file)[:_CHARACTERS].strip()
                }
                entry.is_row = True
    if suffix == ".json":
        _open_rows(source, entries)
    if unused := sorted(set(source.documents) - set(paired.values())):
        source.remarks.append(f"left out {plural(len(unused), 'file')} of no known use, such as {unused[0]}.")
    return iter(entries)


def _paired(source: Source, files: list[Path]) -> dict[Path, Path]:
    """Each picture's file."""
    by_name = {composed(str(_photo_of(file))): file for file in files}
    keys = (
        (photo, composed(str(path))) for photo in source.pictures for path in (photo, photo.with_suffix(""))
    )
    if beside := {photo: by_name[key] for photo, key in keys if key in by_name}:
        return beside
    entries = [
        Entry(file, [source.relative(_photo_of(file)).as_posix()], split=source.split_of(file))
        for file in files
    ]
    Photos(source).match(entries, by_folder=True)
    if fault := next((entry.fault for entry in entries if entry.fault), None):
        raise UnusableData(f"{source.folder}: {fault}")
    return {entry.photo: entry.file for entry in entries if entry.photo}


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except JSONDecodeError as error:
        raise BadRow(f"the JSON is not valid ({error}). Mend it.") from error


def _open_rows(source: Source, entries: list[Entry]) -> None:
    """Where the files hold a chat, a question or a caption, their keys are the rows' columns."""

    def is_row(value: Any) -> bool:
        keys = set(map(columns.canonical, value)) if isinstance(value, dict) else set()
        has_pair = keys & set(columns.QUESTION) and keys & {*columns.ANSWER, *columns.ACCEPTED}
        return bool(
            has_pair
            or keys & {"messages", "conversations", "caption", "captions", *source.hints.named_columns}
        )

    readable = [entry for entry in entries if not entry.fault]
    if 2 * sum(is_row(entry.columns["answer"]) for entry in readable) > len(readable):
        for entry in readable:
            if isinstance(value := entry.columns["answer"], dict):
                entry.columns = {
                    name: cell for name, cell in value.items() if columns.canonical(name) != "image"
                }


TEXT, CLASS, JSON = (
    Format(
        f"images with a {suffix} file each", "{files}", partial(_files_of, suffix), _read, is_per_photo=True
    )
    for suffix in (".txt", ".cls", ".json")
)
