"""Lines of cells, from a CSV file or a worksheet -> numbered records."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from mlx_stable.core import events
from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.core.wording import excerpt, plural
from mlx_stable.data import columns

Records = Iterator[tuple[int, Any]]
"""A row number with its record, or with the `BadRow` that replaces the record."""

HEADER_WITHIN = 20


def header_candidates(lines: list[list[str]]) -> Iterator[tuple[tuple[int, ...], int]]:
    """A score and an index for each line that could be the header. The highest score is best."""
    for index, cells in enumerate(lines):
        names = {columns.canonical(cell) for cell in cells if cell}
        known = bool(names & columns.KNOWN)
        if len(names) > 1 or (known and index == 0):
            # A title can hold a delimiter by chance, but is seldom as wide as the rows below it.
            below = [len(line) for line in lines[index + 1 :] if any(line)]
            fits = 2 * below.count(len(cells)) >= len(below)
            yield (known and len(names) > 1, fits, known, -index, len(names)), index


def records(path: Path, lines: Iterator[list[str]], skipped: int, fix: str) -> Records:
    """`skipped` lines come before the column names. `fix` is the advice for a wrong number of cells."""
    titles = [cells for cells in islice(lines, skipped) if any(cells)]
    header = next(lines, [])
    names = [columns.canonical(name) for name in header if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {excerpt(repeated[0])}. Rename one.")
    if titles:
        events.note(f"{path}: skipped {plural(len(titles), 'line')} above the column names.")
    needed = max((index + 1 for index, name in enumerate(header) if name), default=0)
    # pandas writes its index first with no name, and reads it back as "Unnamed: 0".
    keys = [name or (f"column {index + 1}" if index else "Unnamed: 0") for index, name in enumerate(header)]
    for number, cells in enumerate(lines, 1):
        if cells == header:
            events.note(f"{path}, row {number}: skipped, as it repeats the column names.")
        elif any(cells[needed:]) or (any(cells) and len(cells) < needed):
            count = plural(max(place for place, cell in enumerate(cells, 1) if cell), "cell")
            yield number, BadRow(f"the row has {count} for {needed} columns. {fix}")
        elif any(cells):
            named = zip(keys, header, cells, strict=False)
            yield number, {key: cell for key, name, cell in named if name or cell}
