"""Chooses what to learn from a data set's entries: the boxes, one field, or all the fields as JSON."""

from collections.abc import Iterable
from typing import Any

from mlx_stable.core.wording import excerpt
from mlx_stable.data import columns
from mlx_stable.data.formats.base import Entry
from mlx_stable.data.formats.source import Hints


class Answers:
    """The choice is made once for all the splits, so that their answers have one form."""

    def __init__(self, entries: list[Entry], hints: Hints) -> None:
        self.has_boxes = any(entry.boxes or entry.has_boxes for entry in entries)
        self.label_fields = dict.fromkeys(name for entry in entries for name in entry.labels)
        self._fields = list(self.label_fields | {name: None for entry in entries for name in entry.texts})
        self._sets = {name for entry in entries for name, labels in entry.labels.items() if len(labels) > 1}
        self._asked = [name for name in self._fields if columns.canonical(name) in hints.prompt_columns]
        self._learned = [name for name in self._fields if name not in self._asked]
        self._is_named = any(columns.canonical(name) in hints.answer_columns for name in self._fields)
        suits_boxes = hints.task in ("auto", "detection") or not self._learned
        self.are_boxes = self.has_boxes and suits_boxes and not self._is_named

    def remarks(self) -> list[str]:
        listed = ", ".join(map(excerpt, self._learned))
        if self._is_named or not listed:
            return []
        if self.are_boxes:
            return [f"the boxes are learned, and not {listed}. --answer-column learns one of those."]
        found = ["the boxes are not learned. --task detection learns them."] if self.has_boxes else []
        if len(self._learned) > 1:
            found.append(f"{listed} are learned together, as JSON. --answer-column learns one of them.")
        return found

    def columns_of(self, entry: Entry) -> dict[str, Any] | None:
        """The columns for the entry's labels and text. None if the entry has nothing to learn."""
        if self._is_named:
            return self._values(entry, self._fields)
        asked, learned = self._values(entry, self._asked), self._values(entry, self._learned)
        if self.are_boxes or entry.is_row or (entry.columns and not self._learned):
            return asked
        if all(value is None for value in learned.values()):
            return None
        if len(learned) > 1:
            return asked | {"answer": learned}
        ((name, value),) = learned.items()
        if name in self.label_fields:  # In a column named `label`, "false" would mark the row as bad.
            return asked | {"labels" if name in self._sets else "class": value}
        return asked | ({"captions": entry.texts[name]} if entry.texts[name][1:] else {"caption": value})

    def _values(self, entry: Entry, names: Iterable[str]) -> dict[str, Any]:
        """A field is a list in every row if any photo has several labels in it."""
        found = {name: entry.labels.get(name) or entry.texts.get(name) or [] for name in names}
        return {name: own if name in self._sets else next(iter(own), None) for name, own in found.items()}
