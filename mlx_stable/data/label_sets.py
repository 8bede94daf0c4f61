"""Answers that are sets of labels: how they are recognised, split, and written in one order."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mlx_stable.data import columns
from mlx_stable.data.values import as_text, composed, is_number, unpacked

NO_LABEL = "none"
_COMMAS = ",\uff0c\u3001"
_MARKS = ";|\n\uff1b"
"""The separators other than commas. Beside these, a comma is part of a label."""
_ANY = _COMMAS + _MARKS
_PIECE = re.compile(rf'[ \t]*"((?:[^"]|"")+)"[ \t]*(?=[{_ANY}]|\Z)|([^{_ANY}]+)')
_QUOTED = re.compile(rf'(?:\A|[{_ANY}])\s*"')
_NEEDS_QUOTES = re.compile(rf'[{_ANY}]|\A["\[]')
_NAME = re.compile(r"(?=.{1,40}\Z)(?=.*[^\W\d_])(\S+ ){0,3}\S*[^\s.!?:\u3002]")
"""Text that could be a label: up to four words, with a letter, that do not end as a sentence does."""
_LABEL_COLUMNS = (*columns.LABEL, "classes", "categories", "tag", "tags")
_MOST_ODD = 0.1
"""The share of rows that may be unlike a set of labels."""
_LEAST_SEVERAL = 0.1
_MOST_SEEN_ONCE = 0.2
_MOST_FOR_ANY_QUESTION = 30


class Written(NamedTuple):
    """A row's question and answer as its file has them, and the column that held the answer."""

    question: str
    answer: str
    column: str | None


def read(text: str) -> list[str]:
    """The labels in a list, or in text with any separator. Quotes keep a label whole, as in CSV."""
    if (items := _items(text)) is not None:
        return _cleaned(as_text(item, "a label") for item in items)
    return _cleaned(quoted.replace('""', '"') or bare for quoted, bare in _PIECE.findall(text))


def write(labels: Iterable[str]) -> str:
    """The labels in alphabetical order, each once, so that a set has one spelling to learn."""
    ordered = sorted(set(labels), key=lambda label: (label.casefold(), label))
    quoted = ('"' + one.replace('"', '""') + '"' if _NEEDS_QUOTES.search(one) else one for one in ordered)
    return ", ".join(quoted) or NO_LABEL


def _items(text: str) -> list[object] | None:
    return value if isinstance(value := unpacked(text), list) else None


def _cleaned(pieces: Iterable[str]) -> list[str]:
    labels = [label for piece in pieces if (label := " ".join(composed(piece).split()))]
    return [] if [label.casefold() for label in labels] == [NO_LABEL] else labels


def _has_other_separator(text: str) -> bool:
    return any(mark in text for mark in _MARKS) or bool(_QUOTED.search(text)) or _items(text) is not None


@dataclass(frozen=True)
class LabelSets:
    """How one data set separates its labels."""

    known: tuple[str, ...] = ()
    """Labels that are never split, even if they have a comma."""
    commas_separate: bool = True
    """False where most rows are separated in another way. A comma then splits only known labels."""

    @classmethod
    def of(cls, answers: Sequence[str], declared: Collection[str]) -> "LabelSets":
        by_others = [text for text in answers if _has_other_separator(text)]
        rest = (text for text in answers if not _has_other_separator(text))
        known = {*declared, *(label for text in by_others for label in cls().split(text))}
        by_commas = sum(len(read(text)) > 1 and text.strip() not in known for text in rest)
        return cls(tuple(sorted(known)), by_commas >= len(by_others))

    @cached_property
    def _folded(self) -> set[str]:
        return {label.casefold() for label in self.known}

    def knows(self, label: str) -> bool:
        return label.casefold() in self._folded

    def split(self, text: str) -> list[str]:
        if _QUOTED.search(text) or _items(text) is not None:
            return read(text)
        if len(pieces := re.split(f"[{_MARKS}]", text.strip())) > 1 or self.knows(text.strip()):
            return _cleaned(pieces)
        labels = read(text)
        return labels if self.commas_separate or all(map(self.knows, labels)) else _cleaned(pieces)

    def are_plain_in(self, rows: Sequence[Written]) -> bool:
        """Whether the answers leave no doubt that they are sets of labels. docs/tasks.md gives the rule."""
        if not rows or any("json" in row.question.casefold() for row in rows):
            return False
        lists = [items for row in rows if (items := _items(row.answer)) is not None]
        if any(not isinstance(item, str) or is_number(item) for items in lists for item in items):
            return False
        sets = [self.split(row.answer) for row in rows]
        if sum(len(set(labels)) < len(labels) for labels in sets) > _MOST_ODD * len(sets):
            return False  # Repeats make a sequence, such as a tag for each word.
        if 2 * len(lists) > len(rows) and all(row.column in _LABEL_COLUMNS for row in rows):
            return True
        is_one_question = len({row.question for row in rows}) == 1
        return _recur(sets, is_one_question) and (2 * len(lists) > len(rows) or _combine_freely(sets))


def _recur(sets: Sequence[list[str]], is_one_question: bool) -> bool:
    """Whether the rows take varying numbers of short names from a small vocabulary."""
    counts = Counter(label.casefold() for labels in sets for label in labels)
    return (
        len(set(map(len, sets))) > 1  # A fixed number of parts is a ranking or a record.
        and sum(len(labels) > 1 for labels in sets) >= _LEAST_SEVERAL * len(sets)
        and sum(not all(map(_NAME.fullmatch, labels)) for labels in sets) <= _MOST_ODD * len(sets)
        and list(counts.values()).count(1) <= _MOST_SEEN_ONCE * counts.total()
        and (is_one_question or len(counts) <= _MOST_FOR_ANY_QUESTION)
    )


def _combine_freely(sets: Sequence[list[str]]) -> bool:
    """Whether most uses of a label are of one that both starts and ends some answer.

    The parts of an address, or of a name such as "Bolts, hex", keep their places.
    """
    folded = [[label.casefold() for label in labels] for labels in sets if labels]
    free = {labels[0] for labels in folded} & {labels[-1] for labels in folded}
    combined = [label for labels in folded if len(labels) > 1 for label in labels]
    return 2 * sum(label in free for label in combined) > len(combined)
