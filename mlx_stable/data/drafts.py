"""Turns whose images are not yet located, and the checks on them."""

from dataclasses import dataclass, field
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import plural
from mlx_stable.data import limits
from mlx_stable.data.example import ToolCall
from mlx_stable.data.reasoning import final_answer
from mlx_stable.data.values import is_too_deep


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
    """Put the images in their slots, or before the first question if there are no slots."""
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


def require_answers(drafts: list[Draft]) -> None:
    if any(turn.role == "assistant" and turn.is_empty for turn in drafts):
        raise BadRow("the answer is empty. Fill it in, or remove the row.")
    if any(turn.role == "assistant" and is_too_deep(final_answer(turn.text)) for turn in drafts):
        raise BadRow(f"the answer's JSON nests more than {limits.ANSWER_NESTING} levels deep. Flatten it.")
    if speaker := next((turn.role for turn in drafts if turn.role != "user" and slots_in([turn])), None):
        raise BadRow(f"a turn of the {speaker} holds an image. Move the image to a user's turn.")
    roles = [turn.role for turn in drafts]
    if roles != ["text"] and "assistant" not in roles:
        raise BadRow("the chat has no answer to learn. Add an assistant's turn.")
    if roles != ["text"] and "user" not in roles[: roles.index("assistant")]:
        raise BadRow("the chat has an answer before any question. Start it with a user's turn.")
