"""Lists the files of a folder, and tells photos and tables by their names."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mlx_stable.data import images, text_files
from mlx_stable.data.values import composed


def visible_entries(folder: Path) -> list[Path]:
    """The sorted entries, without macOS and Office litter: .DS_Store, ._*, __MACOSX and ~$*."""
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX", "~$")))
    return sorted(entries, key=lambda entry: composed(entry.name))


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # A symbolic link can point back up.
        for entry in visible_entries(folder):
            yield from walk(entry, above | {real}) if entry.is_dir() else [entry]


def nearby(folder: Path, depth: int) -> Iterator[Path]:
    """The files at most `depth` folders down. These are only searched, so a locked folder is passed over."""
    with suppress(PermissionError):
        for entry in visible_entries(folder):
            if not entry.is_dir():
                yield entry
            elif depth:
                yield from nearby(entry, depth - 1)


def is_photo(file: Path) -> bool:
    return file.suffix.lower() in images.SUFFIXES


def pictures_among(files: list[Path]) -> list[Path]:
    """The photos, or else the PDFs. A PDF beside photos is probably their licence."""
    return list(filter(is_photo, files)) or [file for file in files if file.suffix.lower() == ".pdf"]


def is_table(path: Path) -> bool:
    return text_files.suffix_of(path) in text_files.SUFFIXES or path.suffix.lower() in (".parquet", ".xlsx")
