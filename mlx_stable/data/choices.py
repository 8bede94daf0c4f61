"""Multiple choice: the choices for the prompt, and the one that an answer points to."""

import re
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data import columns, media
from mlx_stable.data.fields import Fields, Ledger
from mlx_stable.data.values import LISTS, as_list, as_text, is_blank, is_empty, is_number, unpacked


@dataclass(frozen=True)
class Choices:
    by_label: dict[str, str]
    are_numbers: bool = False

    def __str__(self) -> str:
        return "\n".join(f"{label}. {text}" if label else text for label, text in self.by_label.items())

    def are_in(self, question: str, answer: Any) -> bool:
        """Whether the question already lists the choices, with labels if the answer is a label."""
        label = self._label(answer)
        has_label = label is None or re.search(rf"\b{re.escape(label)}[.):]", question)
        return bool(has_label) and all(text in question for text in self.by_label.values())

    def spell_out(self, answer: Any, is_index: bool) -> tuple[str, ...]:
        """The answer to learn and then its other right forms, or nothing if it points to no choice."""
        texts, written = list(self.by_label.values()), as_text(answer, "the answer").strip()
        # Among text choices, an unquoted number is an index, even if a choice has the same digits.
        is_index |= is_number(answer) and not self.are_numbers
        if (written in texts and not is_index) or "" in self.by_label:
            return ()
        if label := self._label(answer):
            return f"{label}. {self.by_label[label]}", label, self.by_label[label]
        if not re.fullmatch(r"-?[0-9]{1,6}(\.0)?", written):
            return ()
        if 0 <= (index := int(float(written))) < len(texts):
            return (texts[index],)
        if written in texts:
            return ()
        raise BadRow(f"the answer {written} is none of the {len(texts)} choices. Count them from 0.")

    def _label(self, answer: Any) -> str | None:
        written = as_text(answer, "the answer").strip().strip("().").upper()
        return next((label for label in self.by_label if label and label.upper() == written), None)


def take_choices(row: Fields, ledger: Ledger) -> Choices | None:
    if (key := row.filled(columns.CHOICES)) and not is_empty(row.values[key]):
        value = unpacked(row.values[key])
        # A column called options may hold settings, such as {"temperature": 0}.
        has_long_keys = isinstance(value, dict) and all(len(str(name)) > 5 for name in value)
        return None if key == "options" and has_long_keys else read_choices(row.take(key), ledger)
    found = [match for key in row.left() if (match := columns.ONE_CHOICE.fullmatch(key))]
    labels = {(match[1] or match[2]).upper(): match[0] for match in found}
    # Two columns called a and b are as likely to be operands.
    if len(found) < (2 if any(match[1] for match in found) else 3) or not labels.keys() & {"A", "0", "1"}:
        return None
    return read_choices({label: row.take(labels[label]) for label in sorted(labels)}, ledger)


def read_choices(value: Any, ledger: Ledger) -> Choices:
    value = unpacked(value)
    if isinstance(value, str):
        return Choices({"": value})
    if isinstance(value, dict) and not any(isinstance(item, LISTS) for item in value.values()):
        pairs = [(str(label), item) for label, item in value.items() if not is_blank(item)]
    else:
        items = as_list(value, "the choices")
        labels = ascii_uppercase if len(items) <= len(ascii_uppercase) else map(str, range(len(items)))
        pairs = [_labelled(label, item, ledger) for label, item in zip(labels, items, strict=False)]
    if picture := next((item for _, item in pairs if media.holds_images(item)), None):
        raise BadRow(f"the choice {excerpt(picture)} is an image. Put it among the row's images.")
    if len(by_label := {label: as_text(item, "a choice") for label, item in pairs}) < len(pairs):
        raise BadRow("two choices have one label. Give each its own.")
    if all(re.match(rf"\(?{re.escape(label)}[.):] ", text) for label, text in by_label.items()):
        by_label = {label: text.partition(" ")[2] for label, text in by_label.items()}
    return Choices(by_label, all(is_number(item) for _, item in pairs))


def _labelled(label: str, item: Any, ledger: Ledger) -> tuple[str, Any]:
    if not (isinstance(item, dict) and {"text", "value"} & item.keys()):
        return label, item
    fields = ledger.open(item, "on a choice")
    return as_text(fields.take("label", "key"), "a choice's label") or label, fields.take("text", "value")
