"""A field that is a list of objects <-> its rows on a sheet of its own, which name their answer's file."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from mlx_stable.data.item_sheets import Cells, fits, is_mark, share_out
from mlx_stable.data.predictions.written import item_column, plain, sheet_titles, task_column
from mlx_stable.data.values import as_text
from mlx_stable.predict import workbook_cells
from mlx_stable.predict.answer_file import Row
from mlx_stable.tasks.json_values import flatten, parse

ItemFields = Mapping[str, Collection[str]]
"""The dotted keys of the items, by the field that lists them."""
Placed = dict[int, Row]
"""Rows of a sheet, by their numbers."""


@dataclass
class ItemSheet:
    name: str
    title: str
    keys: list[str]
    is_found: bool = False
    unclaimed: dict[str, Placed] = field(default_factory=dict)
    """The items that belong to no row of the answers, by the name in their `file` column."""

    @property
    def columns(self) -> list[str]:
        return list(map(item_column, self.keys))

    def cells_of(self, item: Any) -> Row:
        values = flatten(item) if isinstance(item, dict) else {}
        return {item_column(key): values.get(key) for key in self.keys}

    def items_in(self, rows: Placed) -> list[Row]:
        return [{key: row.get(item_column(key)) for key in self.keys} for row in rows.values()]

    def rows_for(self, items: Any) -> list[Row]:
        rows = map(self.cells_of, items if isinstance(items, list) else ())
        return [row for row in rows if any(map(workbook_cells.comparable, row.values()))]

    def gist(self, row: Cells) -> tuple[str, ...]:
        return tuple(workbook_cells.comparable(row.get(item_column(key))) for key in self.keys)

    def is_noted(self, rows: Placed) -> bool:
        """Whether the user has put anything beside these items."""
        ours = {"file", *self.columns}
        return any(plain(value) for row in rows.values() for name, value in row.items() if name not in ours)

    def marks_in(self, item: Row, row: Row) -> list[str]:
        """The item's columns that say which of its file's rows it belongs to, such as `page`."""
        return [name for name in item if name in row and is_mark(name) and name not in self.columns]

    def left_for(self, row: Row) -> Placed:
        """The unclaimed items that are this row's."""
        items = self.unclaimed.get(plain(row["file"]), {})
        return {number: item for number, item in items.items() if fits(item, row, self.marks_in(item, row))}

    def claim(self, rows: list[Row]) -> list[Placed]:
        """Take each row's items from the unclaimed ones. The rows name one file, as two pages of it do."""
        items = self.unclaimed.get(plain(rows[0]["file"]), {})
        marks = self.marks_in(next(iter(items.values()), {}), rows[0])
        answers = (flatten(parse(as_text(row["answer"], "a cell"))) for row in rows)
        written = [list(map(self.gist, self.rows_for(answer.get(self.name)))) for answer in answers]
        owners = share_out(
            [*items.values()], rows, marks, written, lambda item, gist: self.gist(item) == gist
        )
        owned = list(zip(items, owners, strict=True))
        return [self.take([n for n, owner in owned if owner == at], row) for at, row in enumerate(rows)]

    def take(self, numbers: Iterable[int], row: Row) -> Placed:
        """Make these unclaimed items the row's. The marks that agree with it are dropped, being no notes."""
        taken = {number: self.unclaimed[plain(row["file"])].pop(number) for number in numbers}
        for item in taken.values():
            for name in self.marks_in(item, row):
                if fits(item, row, [name]):
                    del item[name]
        return taken


def by_owner(rows: Iterable[tuple[int, Row]], files: Collection[str]) -> dict[str, Placed]:
    """Group items by file. One that the user has typed may have a bare name, or go with the file above it."""
    by_bare_name = defaultdict(list)
    for file in files:
        for bare in {PurePosixPath(file).name.casefold(), PurePosixPath(file).stem.casefold()}:
            by_bare_name[bare].append(file)
    groups: dict[str, Placed] = defaultdict(dict)
    owner = ""
    for number, row in rows:
        if (name := plain(row["file"])) in files:
            owner = name
        elif name:
            fitting = by_bare_name[name.casefold()]
            owner = fitting[0] if len(fitting) == 1 else name
        groups[owner][number] = row
    return groups


def item_sheets(item_fields: ItemFields, lists_before: ItemFields) -> dict[str, ItemSheet]:
    """A sheet for each list, by its column in a row."""
    sheets = {}
    for name, title in sheet_titles({**lists_before, **item_fields}).items():
        keys = dict.fromkeys([*lists_before.get(name, ()), *item_fields.get(name, ())])
        sheets[task_column(name)] = ItemSheet(name, title, list(keys))
    return sheets
