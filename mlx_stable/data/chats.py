"""Chat messages in every common spelling -> turns whose images are not yet located."""

import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from mlx_stable.console import excerpt
from mlx_stable.data.columns import canonical
from mlx_stable.data.text_files import parse_json
from mlx_stable.errors import BadRow

_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
}
# The line break that sets a placeholder apart is layout, not text.
_PLACEHOLDER = re.compile(r"\n?<image>\n?")


@dataclass
class Slot:
    """An image's place in a turn. `value` is None when the row's image column fills it."""

    value: Any = None


@dataclass
class Draft:
    role: str
    parts: list[str | Slot]


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def as_text(value: Any, what: str) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal) or hasattr(value, "isoformat"):
        return str(value)
    raise BadRow(f"{what} is {excerpt(value)}, which is not one piece of text. Make it a string.")


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which a CSV cell holds as JSON."""
    if isinstance(value, str):
        try:
            value = parse_json(value)
        except json.JSONDecodeError as error:
            raise BadRow(
                f"{what} is text but not valid JSON ({error.msg}). Write it as a JSON list."
            ) from error
    is_columns = isinstance(value, dict) and all(isinstance(item, list) for item in value.values())
    if is_columns and len(set(map(len, value.values()))) == 1:  # Arrow's form of a list of objects.
        return [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=True)]
    if not isinstance(value, list | tuple | np.ndarray):
        raise BadRow(f"{what} is {excerpt(value)}. Make it a list.")
    return list(value)


def draft(role: str, content: Any) -> Draft:
    if isinstance(content, dict):
        content = [content]
    parts = [
        part
        for item in (content if isinstance(content, list | tuple) else [content])
        for part in _parts(role, item)
    ]
    if role != "user" and any(isinstance(part, Slot) for part in parts):
        raise BadRow(f"a turn of the {role} holds an image. Move the image to a user's turn.")
    return Draft(role, parts)


def _parts(role: str, item: Any) -> list[str | Slot]:
    if isinstance(item, dict):
        item = {canonical(key): value for key, value in item.items() if value is not None}
        kind = str(
            item.get("type", "text" if "text" in item else "image" if "image" in item else None)
        ).lower()
        if kind in ("image", "image_url", "input_image"):
            value = next(
                (item[key] for key in ("image", "image_url", "url", "path") if not is_blank(item.get(key))),
                None,
            )
            return [Slot(value)]
        if kind not in ("text", "input_text", "output_text"):
            raise BadRow(
                f"a turn has content of type {excerpt(kind)}. Only text and images can be trained on."
            )
        item = item.get("text", item.get("content", item.get("value")))
    text = as_text(item, f"the {role}'s text")
    pieces = _PLACEHOLDER.split(text) if role == "user" else [text]
    if len(pieces) > 1:
        pieces[1] = pieces[1] if pieces[0].strip() else pieces[1].lstrip()
        pieces[-2] = pieces[-2] if pieces[-1].strip() else pieces[-2].rstrip()
    parts: list[str | Slot] = []
    for index, piece in enumerate(pieces):
        parts += [Slot()] if index else []
        parts += [piece] if piece.strip() or (piece and len(pieces) == 1) else []
    return parts


def read_messages(value: Any, column: str) -> list[Draft]:
    drafts = []
    for number, message in enumerate(as_list(value, f"the column {column!r}"), 1):
        if not isinstance(message, dict):
            raise BadRow(f"turn {number} is {excerpt(message)}. Make it an object with a role and content.")
        message = {canonical(key): item for key, item in message.items() if item is not None}
        speaker = message.get("role", message.get("from"))
        if speaker is None and (pair := [key for key in _ROLES if key in message]):
            pair.sort(key=lambda key: ("system", "user", "assistant").index(_ROLES[key]))
            drafts += [draft(_ROLES[key], message[key]) for key in pair]
            continue
        if canonical(speaker) not in _ROLES or message.get("tool_calls"):
            found = "tool calls" if message.get("tool_calls") else f"the role {excerpt(speaker)}"
            raise BadRow(f"turn {number} has {found}. Use only system, user and assistant turns.")
        turn = draft(
            _ROLES[canonical(speaker)], message.get("content", message.get("value", message.get("text")))
        )
        if message.get("images") or message.get("image"):
            raise BadRow(f"turn {number} has images beside its content. Move them into the content.")
        drafts.append(turn)
    return drafts


def read_history(value: Any) -> list[Draft]:
    drafts = []
    for pair in [] if is_blank(value) else as_list(value, "the column 'history'"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow(f"the history holds {excerpt(pair)}. Make each entry a [question, answer] pair.")
        drafts += [draft("user", pair[0]), draft("assistant", pair[1])]
    return drafts
