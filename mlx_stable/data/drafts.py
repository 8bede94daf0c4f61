"""Turns whose images are not yet located, and the checks that a chat of them must pass."""

import re
from dataclasses import dataclass, field
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt, plural
from mlx_stable.data import limits
from mlx_stable.data.example import ToolCall

_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


@dataclass
class Slot:
    """An image's place in a turn. `value` is None until the row's images fill it."""

    value: Any = None


@dataclass
class Draft:
    role: str
    parts: list[str | Slot] = field(default_factory=list)
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    is_context: bool = False

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.calls)


def slots_in(drafts: list[Draft]) -> list[Slot]:
    return [part for turn in drafts for part in turn.parts if isinstance(part, Slot)]


def fill_slots(drafts: list[Draft], pictures: list[Any]) -> None:
    """Without placeholders, the images come before the first question."""
    slots = slots_in(drafts)
    require_few_images(max(len(slots), len(pictures)))
    if not slots:
        if pictures:
            next(turn for turn in drafts if turn.role == "user").parts[:0] = map(Slot, pictures)
        return
    empty = [slot for slot in slots if slot.value is None]
    if not empty and pictures == [slot.value for slot in slots]:
        return  # The column repeats the inline images.
    if len(empty) != len(pictures):
        raise BadRow(
            f"the row has {plural(len(empty), 'image placeholder')} for {plural(len(pictures), 'image')}. "
            "Give each image one <image>, or use none."
        )
    for slot, picture in zip(empty, pictures, strict=True):
        slot.value = picture


def require_few_images(count: int) -> None:
    if count > limits.ROW_IMAGES:
        raise BadRow(f"the row is over the limit of {limits.ROW_IMAGES} images. Split it up.")


def require_text(text: str) -> None:
    if len(text) > limits.ROW_TEXT_CHARACTERS:
        raise BadRow(
            f"the row's text is over the limit of {limits.ROW_TEXT_CHARACTERS:,} characters. Split it up."
        )
    if found := _NOT_TEXT.search(text):
        raise BadRow(
            f"{excerpt(text[max(found.start() - 30, 0) :], 70)} is not valid UTF-8 text. Save the file as "
            "UTF-8 (in Excel: CSV UTF-8), or name its encoding, as in --encoding cp1252."
        )


def require_answers(drafts: list[Draft]) -> None:
    if any(turn.role == "assistant" and turn.is_empty for turn in drafts):
        raise BadRow("the answer is empty. Fill it in, or remove the row.")
    if (speaker := next((t.role for t in drafts if t.role != "user" and slots_in([t])), None)) is not None:
        raise BadRow(f"a turn of the {speaker} holds an image. Move the image to a user's turn.")
    roles = [turn.role for turn in drafts]
    if roles != ["text"] and "assistant" not in roles:
        raise BadRow("the chat has no answer to learn. Add an assistant's turn.")
    if roles != ["text"] and "user" not in roles[: roles.index("assistant")]:
        raise BadRow("the chat has an answer before any question. Start it with a user's turn.")
