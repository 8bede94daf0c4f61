"""Folders of images with no table: one subfolder for each class, or a .txt beside each image."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.core.wording import plural
from mlx_stable.data import images, limits, text_files
from mlx_stable.data.tables import SpooledTable, Table
from mlx_stable.data.values import composed


def visible_entries(folder: Path) -> list[Path]:
    """The sorted entries, without macOS and Office litter: .DS_Store, ._*, __MACOSX and ~$*."""
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX", "~$")))
    return sorted(entries, key=lambda entry: composed(entry.name))


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # A symbolic link can point back up.
        for entry in visible_entries(folder):
            yield from walk(entry, above | {real}) if entry.is_dir() else [entry]


def pictures_among(files: list[Path]) -> list[Path]:
    """The photos, or else the PDFs. A PDF beside photos is probably their licence."""
    photos = [file for file in files if file.suffix.lower() in images.SUFFIXES]
    return photos or [file for file in files if file.suffix.lower() == ".pdf"]


def read_folder(folder: Path, files: list[Path], encoding: str | None) -> Table:
    pictures = pictures_among(files)
    texts = {_key(file.with_suffix("")): file for file in files if file.suffix.lower() == ".txt"}
    captions = [texts.get(_key(file.with_suffix(""))) or texts.get(_key(file)) for file in pictures]
    homes = {picture.relative_to(folder).parent.parts for picture in pictures} - {()}
    if not (has_captions := any(captions)) and not homes:
        found = "images but no answers" if pictures else "no data files and no images"
        raise InputError(
            f"{folder} has {found}. It needs a train.jsonl, a metadata.csv, a subfolder of images for each "
            "class, or a .txt beside each image."
        )
    # The classes are at the level where the folder tree first branches.
    deepest = list(homes - {home[:length] for home in homes for length in range(len(home))})
    level = min(len(os.path.commonprefix(deepest)), max(map(len, deepest), default=1) - 1)  # noqa: RUF071

    def record(picture: Path, caption: Path | None) -> Any:
        relative = picture.relative_to(folder)
        if caption is not None:
            with text_files.open_text(caption, encoding) as file:
                return {"image": str(relative), "caption": file.read(2 * limits.ROW_TEXT_CHARACTERS).strip()}
        if has_captions:
            return BadRow(f"{relative} has no caption. Add {relative.with_suffix('.txt')}.")
        if not (names := [composed(name) for name in relative.parent.parts[level:]]):
            return BadRow(f"{relative} is in no class's subfolder. Move it into one.")
        return {"image": str(relative), "label": names[0]} | ({"subfolder": names[-1]} if names[1:] else {})

    table = SpooledTable(str(folder), folder, enumerate(map(record, pictures, captions), 1))
    if not has_captions:
        table.categories = frozenset(composed(home[level]) for home in deepest if home[level:])
    if unused := sorted(set(files) - set(pictures) - set(captions)):
        table.warn(folder, f"left out {plural(len(unused), 'file')} of no known use, such as {unused[0]}.")
    if not has_captions and len(classes := {home[level] for home in deepest}) == 1:
        table.warn(
            folder,
            f"every image has the one class {classes.pop()!r}, so the adapter would learn to say nothing "
            "else. Add a subfolder for each class.",
        )
    return table


def _key(path: Path) -> str:
    return composed(str(path))
