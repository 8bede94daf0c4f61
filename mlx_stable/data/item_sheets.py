"""Joins a workbook's sheet of line items to the rows of its main sheet, by file name."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data import columns
from mlx_stable.data.predictions.written import plain
from mlx_stable.data.values import composed

FILE_COLUMNS = ("file", *columns.IMAGE, *columns.IMAGE_IF_IT_LOOKS_LIKE_ONE, "id")
_LISTED_ROWS = 10

Rows = list[tuple[int, Any]]
Cells = Mapping[Any, Any]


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
        """Give each of the `main` rows a column of its file's items, named as this sheet."""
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
            if len({row[link[0]] for row in found}) != 1:
                strays.append((number, name))
                continue
            for row in found:
                row[self.title].append({key: cell for key, cell in item.items() if key != link[1]})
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

    def tell_apart(self, main: Rows, link: tuple[str, str], remarks: list[str], is_strict: bool) -> None:
        """Of its file's items, leave each joined row those with its page and its question.

        With `is_strict`, rows that an item does not decide between become problems.
        """
        groups = defaultdict[str, list[dict[str, Any]]](list)
        for _, row in main:
            if isinstance(row, dict) and row[self.title]:
                groups[row[link[0]]].append(row)
        telling = telling_columns(groups.values())
        pairs = {}
        for names in (columns.PAGE, columns.QUESTION):
            theirs, ours = (next(iter(_present(rows, names).values()), "") for rows in (main, self.rows))
            # An item may have a field `question` of its own.
            if theirs and ours and (names is columns.PAGE or theirs in telling):
                pairs[ours] = theirs
        unclear: dict[int, str] = {}
        for name, group in groups.items():
            items = group[0][self.title]
            for row in group:
                row[self.title] = ItemRows()
            for item in items:
                marks = {theirs: item.get(ours) for ours, theirs in pairs.items()}
                fitting = [row for row in group if fits(marks, row, marks)]
                if not fitting and stray_remark(self.title, name) not in remarks:
                    remarks.append(stray_remark(self.title, name))
                if is_strict and (missing := telling_columns([fitting])):
                    unclear |= dict.fromkeys(map(id, fitting), missing[0])
                for row in fitting:
                    row[self.title].append({key: cell for key, cell in item.items() if key not in pairs})
        for place, (number, row) in enumerate(main):
            if column := unclear.get(id(row)):
                cause = (
                    f"{excerpt(row[link[0]])} has several rows, and an item does not say which is its own."
                )
                fix = f"Give each of its items a {column!r}, in a column of the sheet {self.title!r}."
                main[place] = number, BadRow(f"{cause} {fix}")


def is_mark(name: Any) -> bool:
    """Whether this column can say which of a file's rows an item belongs to."""
    return columns.canonical(name) in (*columns.PAGE, *columns.QUESTION)


def telling_columns(groups: Iterable[Sequence[Cells]]) -> list[str]:
    """The marks that differ within any group of rows about one file."""
    found = []
    for group in groups:
        marks = filter(is_mark, dict.fromkeys(name for row in group for name in row) if group[1:] else ())
        found += [name for name in marks if len({plain(row.get(name)) for row in group}) > 1]
    return list(dict.fromkeys(found))


def fits(item: Cells, row: Cells, marks: Iterable[Any]) -> bool:
    return all(plain(item.get(name)) in ("", plain(row.get(name))) for name in marks)


def share_out(
    items: Sequence[Cells],
    rows: Sequence[Cells],
    marks: Collection[Any],
    written: Sequence[Sequence[Any]],
    is_item: Callable[[Cells, Any], bool],
) -> list[int | None]:
    """The place in `rows` of each item's owner, or None. All are about one file, and `predict` wrote them.

    An item's `marks` decide. Failing that, it goes to the row that had it among its `written` items, then to
    a row that misses some, and then with the item above it.
    """
    fitting = [[at for at, row in enumerate(rows) if fits(item, row, marks)] for item in items]
    if len(rows) == 1 and all(fitting):
        return [0] * len(items)
    owners: list[int | None] = [None] * len(items)
    missing = list(map(list, written))
    surest_first = sorted(range(len(items)), key=lambda place: len(fitting[place]) != 1)
    for place in surest_first:
        free = ((at, one) for at in fitting[place] or range(len(rows)) for one in missing[at])
        if found := next((pair for pair in free if is_item(items[place], pair[1])), None):
            owners[place] = found[0]
            missing[found[0]].remove(found[1])
    for place in surest_first:
        if owners[place] is None and (choices := fitting[place]):
            above = owners[place - 1] if place else None
            owners[place] = owner = max(choices, key=lambda at: (bool(missing[at]), at == above))
            del missing[owner][:1]
    return owners


def stray_remark(title: str, file: str) -> str:
    return (
        f"in the sheet {title!r}, an item of {excerpt(file)} has a page or a question that no row of that "
        "file has, so it is not learned. Correct it, or remove the row."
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
