"""The rows of a detection folder, by split."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import plural
from mlx_stable.data import objects, split_names
from mlx_stable.data.boxes import Annotation
from mlx_stable.data.tables import SpooledTable, Table


@dataclass
class Rows:
    folder: Path
    by_split: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    remarks: list[str] = field(default_factory=list)
    categories: set[str] = field(default_factory=set)

    def add(self, split: str, source: str, image: Path | str, read: Callable[[], Annotation]) -> None:
        """Add an image's row. Errors name `source` as the place of its boxes."""
        name = image.relative_to(self.folder) if isinstance(image, Path) else image
        try:
            annotation = replace(read(), fix=f"Correct it in {source}")
            self.by_split[split].append({"image": str(name), objects.COLUMN: annotation})
        except BadRow as error:
            self.by_split[split].append(BadRow(f"in {source}, {error}"))

    def remark_on(self, files: Iterable[Path], what: str) -> None:
        if found := sorted(files):
            example = found[0].relative_to(self.folder)
            self.remarks.append(f"{what} This goes for {plural(len(found), 'image')}, such as {example}.")

    def split_of(self, file: Path) -> str | None:
        """The innermost folder with a split's name decides."""
        folders = reversed(file.relative_to(self.folder).parent.parts)
        return next(filter(None, map(split_names.in_name, folders)), None)

    def table(self, split: str) -> Table:
        name = str(self.folder) if len(self.by_split) == 1 else f"{self.folder} ({split})"
        table = SpooledTable(name, self.folder, enumerate(self.by_split[split], 1))
        table.warn(self.folder, *self.remarks)
        table.categories = frozenset(self.categories)
        return table
