"""Finds each row of an edited answer file in the ledger, and each input among those rows."""

import math
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mlx_stable.data.predictions.written import plain
from mlx_stable.predict.answer_file import AnswerFile, Row
from mlx_stable.predict.ledger import Entry, Subject


@dataclass(frozen=True)
class Question:
    """One row of the input."""

    cells: dict[str, Any]
    """`file`, and the row's own columns."""
    subject: Subject
    is_embedded: bool = False


def is_same_probability(found: str, written: str) -> bool:
    """A spreadsheet may save a number rounded, or as a percentage."""
    with suppress(ValueError):
        number = float(found.replace(",", ".").removesuffix("%")) / (100 if found.endswith("%") else 1)
        return math.isclose(number, float(written), abs_tol=0.0051)
    return found == written


def entries_of(file: AnswerFile, entries: Sequence[Entry], columns: Collection[str]) -> list[Entry | None]:
    """The entry of each of the file's rows, judged by these `columns`. Of equally good ones, the latest."""
    rows = file.rows
    named, newest_first = [name for name in columns if name != "file"], entries[::-1]

    def content(cells: Row) -> tuple[str, ...]:
        return tuple(file.comparable(name, cells.get(name)) for name in named)

    def whole(cells: Row) -> Hashable:
        return plain(cells.get("file")), content(cells)

    found: dict[int, int] = {}
    written = [entry.cells for entry in newest_first]
    _pair_up(rows, written, whole, found)
    by_file, taken = defaultdict(list), set(found.values())
    for place, cells in enumerate(written):
        by_file[plain(cells.get("file"))].append(place)
    for number, row in enumerate(rows):
        if number not in found and any(map(plain, row.values())):
            likeness = {
                place: sum(map(operator.eq, content(row), content(written[place])))
                for place in by_file[plain(row.get("file"))]
                if place not in taken
            }
            if likeness:
                found[number] = max(likeness, key=likeness.__getitem__)
                taken.add(found[number])

    def answered(cells: Row) -> Hashable:  # A key that survives a spreadsheet changing the file name.
        return content(cells) if plain(cells.get("confidence")) else None

    if len(found) < len(rows):
        _pair_up(rows, written, answered, found)
    return [newest_first[found[number]] if number in found else None for number in range(len(rows))]


def rows_of(
    questions: Sequence[Question], entries: Sequence[Entry], columns: Collection[str]
) -> dict[int, int]:
    """Maps each question that has a row to its index in `entries`. `columns` are the input's own.

    Rows with the same photo are matched first, by path and then by name. Changed photos are matched last.
    """

    def parts(one: Question | Entry) -> dict[str, Hashable]:
        own = tuple(plain(one.cells.get(name)) for name in columns if name != "file")
        return vars(one.subject) | {"name": plain(one.cells.get("file")), "cells": own}

    def key(*names: str) -> Callable[[dict[str, Hashable]], Hashable]:
        return lambda known: None if None in (values := tuple(map(known.get, names))) else values

    found: dict[int, int] = {}
    asked, answered = list(map(parts, questions)), list(map(parts, entries))
    for rest in (("photos", "cells"), ("photos", "question"), ("cells",), ("question",)):
        for locator in ("place", "name"):
            _pair_up(asked, answered, key(locator, *rest), found)
    # Release 0.2.0 gave an embedded image no name.
    nameless = [asked[at] | {"name": "" if one.is_embedded else None} for at, one in enumerate(questions)]
    _pair_up(nameless, answered, key("name", "cells"), found)
    return found


def _pair_up(
    left: Sequence[Any], right: Sequence[Any], key: Callable[[Any], Hashable], pairs: dict[int, int]
) -> None:
    """Add to `pairs` the places of unpaired items with equal keys, in order. A key of None has no pair."""
    taken, waiting = set(pairs.values()), defaultdict[Hashable, deque[int]](deque)
    for place, item in enumerate(right):
        if place not in taken:
            waiting[key(item)].append(place)
    for place, item in enumerate(left):
        if place not in pairs and (own := key(item)) is not None and waiting[own]:
            pairs[place] = waiting[own].popleft()
