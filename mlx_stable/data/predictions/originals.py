"""Finds how each row of an edited answer file was when `predict` wrote it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.data.predictions import written
from mlx_stable.data.predictions.resaving import as_decimal
from mlx_stable.data.predictions.written import plain

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Original:
    cells: Row
    place: str | None
    """A hash of the real paths of the row's photos."""
    is_cut: bool
    is_users: bool
    """Whether `predict` already knew the answer to be the user's."""
    is_known: bool
    """False for a row that `predict` only found in the file, whose cells may already have been edited."""

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "Original":
        subject, author = entry.get("subject"), entry.get("author")
        return cls(
            entry["cells"],
            subject.get("place") if isinstance(subject, dict) else None,
            str(entry.get("cut_at", 0)) != "0",
            author == "user",
            author == "predict" or entry.get("settings") is not None,
        )


def confidence_in(row: Row) -> float | None:
    number = as_decimal(plain(row.get("confidence")))
    return None if number is None else float(number)


def find(path: Path, rows: Sequence[Row]) -> list[Original | None]:
    """Each row's original. A file that was saved under a new name is looked up in its folder's ledgers."""
    if (own := written.ledger_path(path)).is_file():
        return _matched(rows, own)
    best: list[Original | None] = [None] * len(rows)
    most, source = (len(rows) / 2, 0), None
    for ledger in sorted(path.parent.glob(".*.*.json")):
        with suppress(InputError, OSError):
            found = _matched(rows, ledger)
            pairs = [(row, one.cells) for row, one in zip(rows, found, strict=True) if one]
            alike = [(row, cells) for row, cells in pairs if _is_as_sure(row, cells)]
            score = (
                len(alike),
                sum(plain(row.get("answer")) == plain(then.get("answer")) for row, then in alike),
            )
            if score[0] > len(rows) / 2 and score > most:
                best, most, source = found, score, ledger.name[1:].removesuffix(".json")
    if source:
        events.note(
            f"{path} is taken for an edited copy of {source}, and compared with what predict wrote there."
        )
    return best


def _matched(rows: Sequence[Row], ledger: Path) -> list[Original | None]:
    newest_first = [Original.of(entry) for entry in reversed(written.read_ledger(ledger)[1])]
    inputs = [*takewhile(lambda name: name != "answer", newest_first[0].cells)] if newest_first else []

    def question(cells: Row) -> Hashable:
        return tuple(plain(cells.get(name)) for name in inputs)

    by_question, by_file = defaultdict(list), defaultdict(list)
    for original in newest_first:
        by_question[question(original.cells)].append(original)
        by_file[plain(original.cells.get("file"))].append(original)

    def likeliest(row: Row) -> Original | None:
        """Users seldom edit the confidence, so it tells the entries of several runs apart."""

        def likeness(one: Original) -> tuple[bool, int]:
            same = (plain(cell) == plain(one.cells.get(name)) for name, cell in row.items())
            return _is_as_sure(row, one.cells), sum(same)

        name = plain(row.get("file"))
        candidates = by_question[question(row)] or by_file[name]
        if not (name or by_question[question(row)]):  # Only its confidence is left to know such a row by.
            candidates = [one for one in candidates if row.get("confidence") and _is_as_sure(row, one.cells)]
        return max(candidates, key=likeness, default=None)

    return list(map(likeliest, rows))


def _is_as_sure(row: Row, cells: Row) -> bool:
    now, then = confidence_in(row), confidence_in(cells)
    if now is None or then is None:
        return now == then
    return math.isclose(now, then, rel_tol=0.01) or now == round(then, 2)
