"""Joins a workbook's sheet of line items to the rows of its main sheet, by file name."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from mlx_stable.core.wording import excerpt
from mlx_stable.data import columns
from mlx_stable.data.values import composed

FILE_COLUMNS = ("file", *columns.IMAGE, *columns.IMAGE_IF_IT_LOOKS_LIKE_ONE, "id")
_LISTED_ROWS = 10

Rows = list[tuple[int, Any]]


class ItemRows(list[dict[str, str]]):
    """The rows of a sheet that belong to one file. Their keys may be dotted, and their cells empty."""


class UnreadSheet(str):
    """An empty cell that stands for a sheet of items, so that a message can offer it to --answer-column."""

    __slots__ = ()


@dataclass(frozen=True)
class ItemSheet:
    title: str
    rows: Rows

    def link(self, main: Rows, image_column: str | None) -> tuple[str, str] | None:
        """The column that names the file in the main sheet, and the one that does so here."""
        names = [image_column, *FILE_COLUMNS] if image_column else FILE_COLUMNS
        theirs, ours = (_present(rows, names) for rows in (main, self.rows))
        if shared := next((name for name in theirs if name in ours), None):
            return theirs[shared], ours[shared]
        return (next(iter(theirs.values())), next(iter(ours.values()))) if theirs and ours else None

    def join(self, main: Rows, link: tuple[str, str], remarks: list[str]) -> None:
        """Give each of the `main` rows a column of its items, named as this sheet."""
        pages = [next(iter(_present(rows, columns.PAGE).values()), "") for rows in (main, self.rows)]
        main_page, page = pages if all(pages) else ("", "")
        owners = defaultdict[tuple[int, str], list[dict[str, Any]]](list)
        for _, row in main:
            if isinstance(row, dict):
                row[self.title] = ItemRows()
                for spelling in _spellings(row.get(link[0], "")):
                    owners[spelling].append(row)
        name, unnamed, strays = "", [], []
        for number, item in self.rows:
            if not item.get(link[1]):  # Merged cells read like this too.
                unnamed.append(number)
            name = item.get(link[1]) or name
            found = next((owners[spelling] for spelling in _sought(name) if spelling in owners), [])
            found = [row for row in found if not item.get(page) or row.get(main_page) == item[page]]
            if len({row[link[0]] for row in found}) != 1:
                strays.append((number, name))
                continue
            for row in found:
                row[self.title].append(
                    {key: cell for key, cell in item.items() if key not in (link[1], page)}
                )
        if unnamed:
            remarks.append(
                f"in the sheet {self.title!r}, a row with an empty {link[1]!r} goes with the file above it "
                f"({_listed(unnamed)}). Fill it in if that is wrong."
            )
        if strays:
            remarks.append(
                f"in the sheet {self.title!r}, {excerpt(strays[0][1])} fits no one file of the main sheet. "
                f"Items like it are not learned ({_listed([row for row, _ in strays])}). Correct the name, "
                "or remove the row."
            )


def _present(rows: Rows, names: Collection[str]) -> dict[str, str]:
    """Those of the canonical `names` that are columns of the rows, each with its heading."""
    first: Mapping[str, Any] = next((row for _, row in rows if isinstance(row, dict)), {})
    headings = {columns.canonical(name): name for name in first}
    return {name: headings[name] for name in names if name in headings}


def _spellings(name: str) -> Iterator[tuple[int, str]]:
    """Ways to compare a file's name, the strictest first. A bare name may stand for a path."""
    if not name:
        return
    path = PurePosixPath(composed(name).replace("\\", "/"))
    yield 0, str(path)
    yield 1, str(path).casefold()
    yield 2, path.name.casefold()
    yield 2, path.stem.casefold()


def _sought(name: str) -> list[tuple[int, str]]:
    """An item's path must match whole, since another folder's file of that name is another file."""
    return list(_spellings(name))[: 2 if "/" in name.replace("\\", "/").removeprefix("./") else 3]


def _listed(rows: list[int]) -> str:
    more = ", ..." if len(rows) > _LISTED_ROWS else ""
    return f"row{'s' if rows[1:] else ''} {', '.join(map(str, rows[:_LISTED_ROWS]))}{more}"
