"""A field that is a list of objects <-> its rows on a sheet of its own, which name their answer's file."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import PurePosixPath
from typing import Any

from mlx_stable.data.values import as_text
from mlx_stable.predict import inputs, workbook_cells
from mlx_stable.predict.answer_file import Row, plain
from mlx_stable.tasks.json_values import flatten, parse

ItemFields = Mapping[str, Collection[str]]
"""The dotted keys of the items, by the field that lists them."""
Placed = dict[int, Row]
"""Rows of a sheet, by their numbers."""

ANSWERS = "answers"
_LONGEST_TITLE = 31
_NOT_IN_A_TITLE = re.compile(r"[\\/*?:\[\]\x00-\x1f]|^'|'$")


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
        return list(map(_item_column, self.keys))

    def cells_of(self, item: Any) -> Row:
        values = flatten(item) if isinstance(item, dict) else {}
        return {_item_column(key): values.get(key) for key in self.keys}

    def items_in(self, rows: Placed) -> list[Row]:
        return [{key: row.get(_item_column(key)) for key in self.keys} for row in rows.values()]

    def rows_for(self, items: Any) -> list[Row]:
        rows = map(self.cells_of, items if isinstance(items, list) else ())
        return [row for row in rows if any(map(workbook_cells.comparable, row.values()))]

    def gist(self, row: Row) -> tuple[str, ...]:
        return tuple(workbook_cells.comparable(row.get(_item_column(key))) for key in self.keys)

    def is_noted(self, rows: Placed) -> bool:
        """Whether the user has put anything beside these items."""
        ours = {"file", *self.columns}
        return any(plain(value) for row in rows.values() for name, value in row.items() if name not in ours)

    def share_out(self, items: Placed, rows: list[Row]) -> list[Placed]:
        """Divide items among the rows that name their file, such as two questions about one photo.

        Each row gets the items that its `answer` lists. The rest go to the first row that misses some.
        """
        if len(rows) == 1:
            return [items]
        waiting = defaultdict(list)
        for number, item in items.items():
            waiting[self.gist(item)].append(number)
        shares, short = [], []
        for row in rows:
            listed = self.rows_for(flatten(parse(as_text(row["answer"], "a cell"))).get(self.name))
            shares.append(share := [waiting[gist].pop(0) for gist in map(self.gist, listed) if waiting[gist]])
            short += [share] if len(share) < len(listed) else []
        (short or shares)[0].extend(number for numbers in waiting.values() for number in numbers)
        return [{number: items[number] for number in sorted(share)} for share in shares]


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


def _item_column(key: str) -> str:
    return inputs.task_column(key) if key.removeprefix("answer_") == "file" else key


def item_sheets(item_fields: ItemFields, lists_before: ItemFields) -> dict[str, ItemSheet]:
    """A sheet for each list, by its column in a row. Its title is the field, as far as Excel allows that."""
    sheets = {}
    taken = {ANSWERS, "history"}  # Excel reserves "History".
    for name in {**lists_before, **item_fields}:
        stem = _NOT_IN_A_TITLE.sub("_", name[:_LONGEST_TITLE]) or "_"
        endings = (f" {number}" if number > 1 else "" for number in count(1))
        titles = (stem[: _LONGEST_TITLE - len(ending)] + ending for ending in endings)
        title = next(title for title in titles if title.lower() not in taken)
        taken.add(title.lower())
        keys = dict.fromkeys([*lists_before.get(name, ()), *item_fields.get(name, ())])
        sheets[inputs.task_column(name)] = ItemSheet(name, title, list(keys))
    return sheets
