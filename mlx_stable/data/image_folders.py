"""Folders of images with no table: one subfolder for each class, or a .txt beside each image."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_stable import console
from mlx_stable.data import images, limits, text_files
from mlx_stable.data.tables import SpooledTable, Table
from mlx_stable.errors import BadRow, InputError


def visible_entries(folder: Path) -> list[Path]:
    """Sorted, and without what macOS leaves behind: .DS_Store, ._* and __MACOSX."""
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return sorted(entries, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def read(folder: Path) -> Table:
    files = list(_walk(folder, frozenset()))
    pictures = [file for file in files if file.suffix.lower() in images.SUFFIXES]
    texts = {_stem(file): file for file in files if file.suffix.lower() == ".txt"}
    captions = [texts.get(_stem(picture)) or texts.get(_name(picture)) for picture in pictures]
    if not any(captions) and all(picture.parent == folder for picture in pictures):
        found = "images but no answers" if pictures else "no data files and no images"
        raise InputError(
            f"{folder} has {found}. It needs a train.jsonl, a metadata.csv, a subfolder of images for each "
            "class, or a .txt beside each image."
        )
    if unused := sorted(set(files) - set(pictures) - set(captions)):
        console.warn(
            f"{folder}: left out {console.plural(len(unused), 'file')} of no known use, such as {unused[0]}."
        )

    def record(picture: Path, caption: Path | None) -> Any:
        relative = picture.relative_to(folder)
        if caption is not None:
            with text_files.open_text(caption) as file:
                return {"image": str(relative), "caption": file.read(2 * limits.ROW_TEXT_CHARACTERS).strip()}
        if any(captions):
            return BadRow(f"{relative} has no caption. Add {relative.with_suffix('.txt')}.")
        if len(relative.parts) == 1:
            return BadRow(f"{relative} is in no class's subfolder. Move it into one.")
        return {"image": str(relative), "label": unicodedata.normalize("NFC", relative.parts[0])}

    return SpooledTable(str(folder), folder, enumerate(map(record, pictures, captions), 1))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # A symbolic link can point back up.
        for entry in visible_entries(folder):
            yield from _walk(entry, above | {real}) if entry.is_dir() else [entry]


def _name(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path))


def _stem(path: Path) -> str:
    return _name(path.with_suffix(""))
