"""A format's entries -> tables of rows, by split."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from mlx_stable.core.errors import BadRow, UnusableData
from mlx_stable.core.wording import plural
from mlx_stable.data import columns, objects, split_names
from mlx_stable.data.boxes import Annotation, Box
from mlx_stable.data.formats.answers import Answers
from mlx_stable.data.formats.base import Entry, Format
from mlx_stable.data.formats.photos import Photos, is_drawn_copy
from mlx_stable.data.formats.source import Source
from mlx_stable.data.tables import JoinedTable, Splits, SpooledTable, Table

_DRAWN = "a copy with masks or answers drawn on it is left out."


class Rows:
    def __init__(self, source: Source, layout: Format, files: list[Path]) -> None:
        self._source, self._format = source, layout
        self._entries = list(layout.read(source, files))
        self._photos = Photos(source)
        self.answers = Answers(self._entries, source.hints)

    def splits(self) -> Splits:
        source, entries, is_per_photo = self._source, self._entries, self._format.is_per_photo
        declared = {file: self._declared_split(file) for file in {entry.file for entry in entries}}
        for entry in entries:
            entry.split = entry.split or declared[entry.file]
        self._photos.match(entries, by_folder=is_per_photo)
        by_split = defaultdict(list)
        for entry in entries:
            if not entry.left_out and (values := self._values(entry)) is not None:
                of_photo = source.split_of(entry.photo) if is_per_photo and entry.photo else None
                by_split[entry.split or of_photo or "train"].append((entry, values))
        self._add_remarks()
        if not by_split:
            cause = " ".join(remark[0].upper() + remark[1:] for remark in source.remarks[-2:])
            raise UnusableData(
                f"{source.only or source.folder} looks like {self._format.name}, and no image in it has "
                f"a box, a label or a text. {cause or 'Check its layout.'}"
            )
        if source.only and len(by_split) == 1:
            return {"train": partial(self._table, "", *by_split.values())}
        suffixes = {split: f" ({split})" if len(by_split) > 1 else "" for split in by_split}
        return {split: partial(self._table, suffixes[split], rows) for split, rows in by_split.items()}

    def _declared_split(self, file: Path) -> str | None:
        is_of_one = self._format.is_per_photo or self._source.is_namesake(file)
        return (None if is_of_one else split_names.in_name(file.stem)) or self._source.split_of(file)

    def _values(self, entry: Entry) -> dict[str, Any] | BadRow | None:
        hints = self._source.hints
        if entry.fault:
            return entry.fault if entry.row else BadRow(f"in {self._place(entry)}, {entry.fault}")
        if self._format.is_per_photo and not (entry.photo or entry.stand_in):
            return BadRow(
                f"the image for {self._place(entry)} is missing from {self._photos.root}. Restore it, remove "
                "that file, or name the images' folder with --image-root."
            )
        if (own := self.answers.columns_of(entry)) is None and hints.needs_answers:
            entry.left_out = "an image with no answer is left out."
            return None
        own = (own or {}) | ({objects.COLUMN: self._annotation(entry)} if self.answers.are_boxes else {})
        # A column that came with the photo must not be learned in place of its annotation.
        taken = {*columns.ANY_ANSWER, objects.COLUMN} - hints.named_columns if own else ()
        others = {f"data_{n}" if columns.canonical(n) in taken else n: v for n, v in entry.columns.items()}
        return {hints.image_column or "image": self._image(entry)} | others | own

    def _image(self, entry: Entry) -> str:
        if entry.photo is None:
            return entry.stand_in or next(iter(entry.names), "")
        roots = (
            root for root in (self._photos.root, self._source.folder) if entry.photo.is_relative_to(root)
        )
        root = next(roots, None)
        return str(entry.photo.relative_to(root) if root else entry.photo.absolute())

    def _place(self, entry: Entry) -> str:
        return ", ".join(filter(None, [str(self._source.relative(entry.file)), entry.part]))

    def _annotation(self, entry: Entry) -> Annotation:
        boxes = _cut_to_frame(entry) if entry.may_overhang else entry.boxes
        return Annotation(
            tuple(boxes), entry.size, entry.are_fractions, fix=f"Correct it in {self._place(entry)}"
        )

    def _add_remarks(self) -> None:
        source, about = self._source, defaultdict(list)
        source.remarks += self.answers.remarks()
        for entry in self._entries:
            name = source.relative(entry.photo) if entry.photo else next(iter(entry.names), entry.file.name)
            for remark in [entry.left_out] if entry.left_out else entry.remarks:
                about[remark].append(str(name))
        if not (source.only or source.hints.image_root or any(entry.fault for entry in self._entries)):
            unlisted = set(source.pictures) - {entry.photo for entry in self._entries}
            for photo in sorted(map(source.relative, unlisted)):
                about[_DRAWN if is_drawn_copy(photo) else self._format.unlisted].append(str(photo))
        for remark, names in about.items():
            if names:
                source.remarks.append(
                    f"{remark} This goes for {plural(len(names), 'image')}, such as {min(names)}."
                )

    def _table(self, suffix: str, rows: list[tuple[Entry, Any]]) -> Table:
        """A table's rows keep their file and numbers. Other rows are counted within their split."""
        source, by_file = self._source, defaultdict(list)
        for number, (entry, values) in enumerate(rows, 1):
            if entry.row and not source.is_namesake(entry.file):
                by_file[str(entry.file)].append((entry.row, values))
            else:
                by_file[f"{source.folder}{suffix}"].append((number, values))
        table = JoinedTable.of(SpooledTable(name, source.folder, own) for name, own in by_file.items())
        table.warn(source.only or source.folder, *dict.fromkeys(source.remarks))
        table.categories = frozenset(source.categories)
        files = dict.fromkeys(entry.file for entry in self._entries if entry.file != entry.photo)
        return table.taken_for(
            self._format.name, self._format.answers.format(files=_listed(files or [source.folder]))
        )


def _listed(files: Iterable[Path]) -> str:
    first, *others = files
    return f"{first} and {plural(len(others), 'more file')}" if others else str(first)


def _cut_to_frame(entry: Entry) -> list[Box]:
    """A box whose centre is outside the frame is a mistake, and stays as it is to be reported."""
    size = (1, 1) if entry.are_fractions else entry.size
    if size is None and entry.photo:
        with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(entry.photo) as image:
            size = image.height, image.width
    if size is None:
        return entry.boxes
    height, width = size
    return [
        box.moved_to([max(box.left, 0), max(box.top, 0), min(box.right, width), min(box.bottom, height)])
        if 0 <= box.left + box.right <= 2 * width and 0 <= box.top + box.bottom <= 2 * height
        else box
        for box in entry.boxes
    ]
