"""The question, context, choices and answer columns of a row -> turns."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data import chats, columns, media
from mlx_stable.data.answer_columns import ColumnKinds, nested
from mlx_stable.data.choices import Choices, read_choices, take_choices
from mlx_stable.data.content import read_content, split_text
from mlx_stable.data.drafts import Draft
from mlx_stable.data.fields import Fields, Ledger
from mlx_stable.data.values import LISTS, as_json, as_list, as_text, is_blank, is_empty, unpacked

_SEVERAL = (*columns.ACCEPTED, "caption", "captions")
"""In these columns, a list holds several right answers. In others, a list is one JSON answer."""


def column_list(row: Fields) -> str:
    return f"Its columns are {excerpt(list(row.values), 300)}."


def named_column(row: Fields, name: str, flag: str) -> str:
    if columns.canonical(name) not in row.values:
        raise BadRow(f"{flag} names the column {name!r}, which the row lacks. {column_list(row)}")
    return columns.canonical(name)


@dataclass
class TableRow:
    row: Fields
    ledger: Ledger
    prompt: str | None
    saved_prompt: str | None
    holds_lists: Callable[[str], bool]
    """Whether other rows have a list of several items, or of none, in this column."""
    accepted: list[str] = field(default_factory=list)
    has_own_text: bool = False
    """Whether any of the prompt comes from this row."""
    answered_from: str | None = None
    """The column that the answer came from."""
    _choices: Choices | None = None
    _prompt_has_fields: bool = False

    def question(self) -> list[Draft] | None:
        column = self.row.filled(columns.QUESTION)
        if text := self.prompt or self.saved_prompt:
            self._prompt_has_fields = any(match[1] for match in columns.PROMPT_FIELD.finditer(text))
            if column is None or self._prompt_has_fields:
                self.has_own_text = self._prompt_has_fields
                return [Draft("user", split_text("user", columns.PROMPT_FIELD.sub(self._prompt_field, text)))]
            if self.prompt:
                raise BadRow(
                    f"--prompt would replace the column {column!r}. Put {{{column}}} in it, or leave it out."
                )
        if column is None:
            if (blank := self.row.present(columns.QUESTION)) and not self.row.filled(columns.CAPTION):
                raise BadRow(f"the column {blank[0]!r} is empty. Fill it in, or remove the row.")
            return None
        self.has_own_text = True
        if column == "instruction" and self.row.filled(["input"]) and not self._is_media("input"):
            return [Draft("user", split_text("user", f"{self._text(column)}\n{self._text('input')}"))]
        if not chats.is_messages(value := self.row.take(column)):
            return read_content("user", value, self.ledger, in_chat=False)
        turns = chats.read_messages(value, column, self.ledger)
        for turn in turns:  # As in TRL, answers inside a prompt are not learned.
            turn.is_context = turn.role == "assistant"
        return turns

    def answer_column(self, has_prompt: bool) -> str | None:
        # A blank answer is an error, never a reason to train on some other column.
        for kind in (
            columns.ANSWER,
            columns.OTHER_ANSWER + columns.ANSWER_INDEX + columns.ACCEPTED,
            columns.LABEL + (columns.CAPTION if has_prompt else ()),
        ):
            if present := self.row.present(kind):
                return self.row.filled(present) or present[0]
        return None

    def exchange(self, question: list[Draft], column: str | None) -> list[Draft]:
        """Any history, the question with its context and choices, and the answer in `column`."""
        value = self.row.take(column) if column else None
        asked = next((turn for turn in reversed(question) if turn.role == "user"), None)
        if asked and not self._prompt_has_fields:
            self._add_context(asked)
            self._add_choices(asked, value)
        history = chats.read_history(self.row.take("history"), self.ledger)
        return [*history, *question, *(self.answer(column, value) if column else [])]

    def answer(self, column: str, value: Any) -> list[Draft]:
        self.answered_from = column
        if chats.is_messages(value):
            return chats.read_messages(value, column, self.ledger)
        if column in _SEVERAL:
            value, *self.accepted = self._alternatives(value, column) or [""]
        elif key := self.row.filled(columns.ACCEPTED):
            self.accepted = self._alternatives(self.row.take(key), key)
        if self._choices and (forms := self._choices.spell_out(value, column in columns.ANSWER_INDEX)):
            value, self.accepted = forms[0], [*forms[1:], *self.accepted]
        if isinstance(value, LISTS) and len(value) == 1 and not isinstance(value[0], dict):
            # A list of one item stays a list only if other rows have lists of other lengths.
            value = as_json(value, "the answer") if self.holds_lists(column) else value[0]
        return read_content("assistant", value, self.ledger, in_chat=False)

    def joined_answer(self, names: list[str], kinds: ColumnKinds, ignored: Collection[str]) -> Draft:
        """The named columns as one JSON object."""
        keys = [named_column(self.row, name, "--answer-column") for name in names]
        values = [
            kinds.value(name, self.row.take(key), ignored) for name, key in zip(names, keys, strict=True)
        ]
        if all(map(is_empty, values)):
            self.ledger.remarks.append(
                "every column of the answer is empty, so the answer is all null. Remove the row if it is "
                "only not filled in yet."
            )
        return Draft("assistant", [as_json(nested(zip(names, values, strict=True)), "the answer")])

    def _alternatives(self, value: Any, column: str) -> list[str]:
        value = unpacked(value) if column != "caption" else value
        is_list = isinstance(value, LISTS) or (isinstance(value, dict) and "text" in value)
        texts = []
        for item in as_list(value, f"the column {column!r}") if is_list else [value]:
            if isinstance(item, dict) and (key := next((k for k in ("answer", "text") if k in item), None)):
                fields = self.ledger.open(item, f"in the column {column!r}")
                fields.used.add("answer_start")
                item = fields.take(key)
            texts.append(as_text(item, "an answer"))
        return [text for text in dict.fromkeys(texts) if text.strip()]

    def _add_context(self, asked: Draft) -> None:
        before, after = (
            [text for key in self.row.present(kind) if (text := self._new_text(key, asked))]
            for kind in (columns.CONTEXT, columns.HINT)
        )
        if before:
            first = next((n for n, part in enumerate(asked.parts) if isinstance(part, str)), len(asked.parts))
            asked.parts[first:first] = split_text("user", "\n\n".join(before) + "\n\n")
        for hint in after:
            asked.parts += split_text("user", f"\nHint: {hint}")
        if before or after:
            self._join_text(asked)

    def _new_text(self, key: str, asked: Draft) -> str:
        if is_empty(self.row.values[key]) or self._is_media(key):
            return ""
        return "" if (text := self._text(key).strip()) in asked.text else text

    def _add_choices(self, asked: Draft, answer: Any) -> None:
        if (choices := take_choices(self.row, self.ledger)) is None:
            return
        if not choices.are_in(asked.text, answer):
            asked.parts.append(f"\n{choices}")
            self._join_text(asked)
        elif isinstance(answer, str) and answer.strip("().").isalpha():
            return  # The question lists the choices, and the answer needs no spelling out.
        self._choices = choices

    def _join_text(self, asked: Draft) -> None:
        """Join adjacent text parts, since templates trim each part or put a space after it."""
        self.has_own_text = True
        parts, asked.parts = asked.parts, []
        for part in parts:
            if isinstance(part, str) and asked.parts and isinstance(asked.parts[-1], str):
                asked.parts[-1] += part
            else:
                asked.parts.append(part)

    def _is_media(self, key: str) -> bool:
        return media.holds(self.row.values[key], lambda v: media.is_media(v) and " " not in str(v)[:200])

    def _text(self, column: str) -> str:
        value = self.row.take(column)
        if isinstance(value, LISTS) and all(isinstance(item, str) for item in value):
            return "\n\n".join(item for item in value if not is_blank(item))
        return as_text(value, f"the column {column!r}")

    def _prompt_field(self, match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        column = named_column(self.row, match[1], "--prompt")
        value = unpacked(self.row.values[column])
        if column in columns.CHOICES and isinstance(value, (dict, *LISTS)):
            self._choices = read_choices(self.row.take(column), self.ledger)
            return str(self._choices)
        return self._text(column)
