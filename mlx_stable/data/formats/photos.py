"""Finds the photo that each entry names. Tools write paths of their own, or only a name."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data import folders
from mlx_stable.data.formats.base import Entry
from mlx_stable.data.formats.source import Source
from mlx_stable.data.values import composed

PHOTO_FOLDER = re.compile(r"(jpe?g|png|raw|all)?_?(images?|imgs?)|photos|pictures|pics|raw|originals?", re.I)
DRAWN_FOLDER = re.compile(r".*visuali[sz]\w*|segmentation(class|object)\w*|vi[sz]|overlays?|previews?", re.I)
"""A folder of copies with the answers drawn on them, which must never stand in for the photos."""


def is_drawn_copy(relative: Path) -> bool:
    return any(map(DRAWN_FOLDER.fullmatch, relative.parent.parts))


class _Claim(NamedTuple):
    """How well a photo answers to an entry's name. A greater claim is a better one."""

    priority: int
    is_exact: bool
    shared_tail: int = 0
    is_same_spelling: bool = True
    is_in_split: bool = True
    nearness: int = 0


class Photos:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.root = source.hints.image_root or source.folder

    @cached_property
    def _by_tail(self) -> dict[tuple[str, ...], list[Path]]:
        """The photos by name, and by folder and name, each with and without its extension."""
        source = self._source
        found: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        is_own = self.root == source.folder
        for photo in source.pictures if is_own else folders.pictures_among(list(folders.walk(self.root))):
            if not is_drawn_copy(photo.relative_to(self.root)):
                for name in map(_folded, (photo.name, photo.stem)):
                    found[name,].append(photo)
                    found[_folded(photo.parent.name), name].append(photo)
        return dict(found)

    def candidates(self, name: str) -> list[Path]:
        tail = tuple(map(_folded, PureWindowsPath(name).parts[-2:]))
        return self._by_tail.get(tail) or self._by_tail.get(tail[-1:], [])

    def match(self, entries: Iterable[Entry], by_folder: bool) -> None:
        """Sets each entry's photo. A photo goes to the name that fits it best, and never to two names."""
        groups: dict[Path, list[Entry]] = defaultdict(list)
        for entry in entries:
            if entry.names and not entry.photo:
                groups[entry.file.parent if by_folder else entry.file].append(entry)
        claims: dict[Path, list[tuple[_Claim, Entry]]] = defaultdict(list)
        for group in groups.values():
            for entry, claim, photo in self._choose(group):
                claims[photo].append((claim, entry))
        for photo, rivals in claims.items():
            best = max(claim for claim, _ in rivals)
            winners = {entry.names[0] for claim, entry in rivals if claim == best}
            splits = {entry.split for claim, entry in rivals if claim == best}
            for claim, entry in rivals:
                is_its_own_path = claim.is_exact and claim.priority == 0
                if is_its_own_path or (winners == {entry.names[0]} and entry.split in splits):
                    entry.photo = photo
                elif claim == best:
                    one, other = map(excerpt, sorted(winners)[:2])
                    fix = "Give each its own photo, or remove one."
                    entry.fault = entry.fault or BadRow(f"{one} and {other} could both be {photo}. {fix}")

    def _choose(self, group: list[Entry]) -> Iterator[tuple[Entry, _Claim, Path]]:
        options = [self._options(entry) for entry in group]
        # Where these files' photos have a home, a photo elsewhere only shares the name of one that is gone.
        for is_at_home in (self._is_in_split, self._is_below):
            if any(
                is_at_home(entry, photo) for entry, own in zip(group, options, strict=True) for photo in own
            ):
                options = [
                    {p: c for p, c in own.items() if c.is_exact or c.shared_tail > 1 or is_at_home(entry, p)}
                    for entry, own in zip(group, options, strict=True)
                ]
        homes = Counter(photo.parent for own in options for photo in own)
        for entry, own in zip(group, options, strict=True):
            ranks = {
                p: (c, homes[p.parent], bool(PHOTO_FOLDER.fullmatch(p.parent.name))) for p, c in own.items()
            }
            highest = max(ranks.values(), default=None)
            best = [photo for photo, rank in ranks.items() if rank == highest]
            if len(best) == 1:
                yield entry, own[best[0]], best[0]
            elif best:
                entry.fault = entry.fault or BadRow(
                    f"{excerpt(entry.names[0])} could be {best[0]} or {best[1]}. Remove one, or name the "
                    "right folder with --image-root."
                )

    def _options(self, entry: Entry) -> dict[Path, _Claim]:
        """The photos that answer to the first of the entry's names that has any."""
        bases = [self.root] if self._source.hints.image_root else [entry.file.parent, self.root]
        for place, name in enumerate(entry.names):
            path = PureWindowsPath(name)
            for base in bases:
                # os.path, unlike pathlib, takes an impossible name as simply absent.
                if os.path.isfile(exact := os.path.normpath(base / path.as_posix())):  # noqa: PTH113
                    return {Path(exact): _Claim(-place, is_exact=True)}
            if found := self.candidates(name):
                return {photo: self._claim(entry, -place, path, photo) for photo in found}
        return {}

    def _claim(self, entry: Entry, priority: int, name: PureWindowsPath, photo: Path) -> _Claim:
        wanted, actual = (map(_folded, reversed(path.parent.parts)) for path in (name, photo))
        return _Claim(
            priority,
            is_exact=False,
            shared_tail=1 + _shared(wanted, actual),
            is_same_spelling=composed(name.name) in (composed(photo.name), composed(photo.stem)),
            is_in_split=self._is_in_split(entry, photo),
            nearness=_shared(entry.file.parent.parts, photo.parent.parts),
        )

    def _is_in_split(self, entry: Entry, photo: Path) -> bool:
        return entry.split is not None and entry.split == self._source.split_of(photo)

    def _is_below(self, entry: Entry, photo: Path) -> bool:
        return photo.is_relative_to(entry.file.parent)


def _shared(one: Iterable[str], other: Iterable[str]) -> int:
    return len(os.path.commonprefix([list(one), list(other)]))  # noqa: RUF071 - of parts, not of letters


def _folded(name: str) -> str:
    """A name as it survives Windows, and an upload that turns spaces into `_` and drops brackets."""
    return re.sub(r"[()\[\],'&+]", "", composed(name).casefold().replace(" ", "_"))
