"""What a person has chosen to teach: the kind of answer, its classes or fields, and the prompt."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data.answer_columns import nested
from mlx_stable.data.values import composed
from mlx_stable.studio.errors import BadValue
from mlx_stable.studio.fields import TYPES, Field

_LONGEST_NAME = 80
_UNLEARNABLE = re.compile("[\x00\ud800-\udfff]|<(image|video|audio)>")


@dataclass(frozen=True)
class Goal:
    kind: str
    classes: tuple[str, ...] = ()
    fields: tuple[Field, ...] = ()
    prompt: str = ""
    """Empty if the prompt is to be written from the classes or the fields."""
    is_list: bool = False
    """Whether the data's answers are bare JSON lists, which are edited as one field."""

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Goal":
        fields = tuple(map(Field.from_json, saved["fields"]))
        return cls(saved["kind"], tuple(saved["classes"]), fields, saved["prompt"], saved["is_list"])


def require_learnable(text: str, field: str) -> None:
    if found := _UNLEARNABLE.search(text):
        raise BadValue(f"{excerpt(found[0])} cannot be learned as text. Take it out.", field)


def tidy(name: str) -> str:
    return " ".join(composed(name).split())


def checked_names(typed: Iterable[str], field: str, known: Sequence[str] = ()) -> tuple[str, ...]:
    """The names without blanks. Those that are `known` came with the data, and stay as they are."""
    names = tuple(filter(None, (name if name in known else tidy(name) for name in typed)))
    for name in (name for name in names if name not in known):
        require_learnable(name, field)
        if len(name) > _LONGEST_NAME:
            raise BadValue(f"{excerpt(name)} is over {_LONGEST_NAME} characters. Shorten it.", field)
        if sum(other.casefold() == name.casefold() for other in names) > 1:
            raise BadValue(f"{excerpt(name)} is there twice. Remove one.", field)
    return tuple(dict.fromkeys(names))


def checked_fields(typed: Sequence[Field], in_items: bool = False) -> tuple[Field, ...]:
    fields = []
    for one in (one for one in typed if one.name.strip()):
        (name,) = checked_names([one.name], "fields")
        if one.type not in TYPES or (in_items and one.type == "items"):
            raise BadValue(
                f"{excerpt(name)} cannot have the type {excerpt(one.type)}. Pick another.", "fields"
            )
        columns = checked_fields(one.columns, in_items=True) if one.type == "items" else ()
        if one.type == "items" and not columns:
            raise BadValue(f"The table {excerpt(name)} has no columns. Name at least one.", "fields")
        fields.append(Field(name, one.type, columns))
    checked_names((field.name for field in fields), "fields")
    try:
        nested((field.name, None) for field in fields)
    except BadRow:
        raise BadValue("One field's name is the dotted start of another's. Rename one.", "fields") from None
    return tuple(fields)
