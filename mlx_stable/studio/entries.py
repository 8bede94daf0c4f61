"""A photo's answer and what is known of it, and that as a row of the answers file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from mlx_stable.studio.kinds import Kind, Value

FORMAT_VERSION = 1
OWN_KEY = "__studio__"
"""The column of our own notes. The data readers pass over a name of this form without a warning."""
MARK = "train"
"""The column by which `lora` skips a row. It is true only for an answer that a person has confirmed."""

EMPTY = "empty"
SUGGESTED = "suggested"
EDITED = "edited"
CONFIRMED = "confirmed"
SKIPPED = "skipped"
PERSON = "person"
DATA = "data"


@dataclass(frozen=True)
class Entry:
    status: str = EMPTY
    answer: Value = None
    """None if there is no answer yet."""
    source: str | None = None
    """Who gave the answer: a person, the data, the classifier, the base model or a run."""
    confidence: float | None = None
    doubtful: tuple[str, ...] = ()
    note: str | None = None
    turn: int = 0
    """Counts a person's changes, so that the latest can be shown first."""
    is_rechecked: bool = False
    """Whether a person has confirmed an answer that was confirmed already, which clears it of suspicion."""

    @property
    def is_open(self) -> bool:
        """Whether a suggestion may take this entry's place."""
        return self.status in (EMPTY, SUGGESTED)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != getattr(BLANK, name)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Entry":
        known = {one.name: saved[one.name] for one in fields(cls) if one.name in saved}
        known["doubtful"] = tuple(saved.get("doubtful", ()))
        return cls(**known)


BLANK = Entry()


def encoded(value: Any) -> bytes:
    """A line of JSON. A file's name that is not valid Unicode gets JSON's own escapes."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace") + b"\n"


def to_line(photo_id: str, asked: Mapping[str, Any], entry: Entry, kind: Kind, is_missing: bool) -> bytes:
    """`asked` has the row's image and question. A photo that `is_missing` has left the data."""
    own = {"format_version": FORMAT_VERSION, "id": photo_id, **entry.to_json()}
    if own.pop("answer", None) is None:
        own["has_answer"] = False
    if is_missing:
        own["is_missing"] = True
    cell = kind.stand_in if entry.answer is None else kind.cell(entry.answer)
    is_learned = entry.status == CONFIRMED and not is_missing
    return encoded({**asked, kind.column: cell, MARK: is_learned, OWN_KEY: own})


def from_row(row: Mapping[str, Any], kind: Kind) -> Entry:
    """The row's answer and mark decide, as they do for `lora`, so an edit by hand counts."""
    own, cell = row[OWN_KEY], row[kind.column]
    is_blank = own.get("has_answer") is False and cell in ("?", [])
    answer = None if is_blank else kind.of_cell(cell)
    status = own.get("status", EMPTY)
    if row[MARK] is True and answer is not None:
        status = CONFIRMED
    elif status == CONFIRMED and not own.get("is_missing"):
        status = EDITED
    return Entry.from_json({**own, "status": status, "answer": answer})
