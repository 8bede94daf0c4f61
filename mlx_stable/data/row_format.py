"""One record, in any supported layout -> an `Example`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_stable.console import excerpt, plural
from mlx_stable.data import chats, columns, limits
from mlx_stable.data.chats import Draft, Slot, as_text, is_blank
from mlx_stable.data.example import Example, ImageSource, Turn
from mlx_stable.data.locator import ImageLocator, looks_like_image
from mlx_stable.data.tables import Record
from mlx_stable.data.text_files import require_shallow
from mlx_stable.errors import BadRow

CAPTION_PROMPT = "Describe this image."
_NEEDS_PROMPT = (
    "the row has an answer but no question. Give one with --prompt, such as --prompt 'What is this?'."
)
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


@dataclass(frozen=True)
class RowFormat:
    """What the user said about the columns. Everything else is recognised row by row."""

    locator: ImageLocator
    prompt: str | None = None
    answer_column: str | None = None
    image_column: str | None = None
    saved: Mapping[str, str] = field(default_factory=dict)
    """The three settings above, from an adapter's training. Each applies to the rows that it suits."""
    wants_pairs: bool = False
    only_checking: bool = False
    """Takes labelled images before their prompt is chosen, and pairs before the objective is."""
    answers_are_optional: bool = False

    def example(self, record: Record) -> Example:
        if isinstance(record.values, BadRow):
            raise record.values
        if not isinstance(record.values, Mapping):
            raise BadRow(f"the row is {excerpt(record.values)}. Make it an object with named columns.")
        reader = _RowReader(self, record)
        rejected = next((name for name in columns.REJECTED if name in reader.values), None)
        if rejected is None and self.wants_pairs:
            raise BadRow(f"the row has no 'rejected' answer, which --objective needs. {reader.column_list()}")
        if rejected is None or (reader.answer_column and not self.wants_pairs):
            return reader.example()
        if not (self.wants_pairs or self.only_checking):
            raise BadRow(
                "the row is a preference pair. Pass --objective dpo or orpo, or --answer-column chosen."
            )
        chosen = reader.answer_column or reader.filled(columns.CHOSEN + columns.ANSWER)
        return _pair(reader.example(chosen), _RowReader(self, record).example(rejected))


def _pair(chosen: Example, rejected: Example) -> Example:
    if chosen.turns == rejected.turns:
        raise BadRow("the chosen and rejected answers are identical. Change one, or remove the row.")
    both = list(zip(chosen.turns, rejected.turns, strict=False))
    first = next((index for index, (one, other) in enumerate(both) if one != other), None)
    if (
        first is None
        or {turn.role for turn in both[first]} != {"assistant"}
        or chosen.images != rejected.images
    ):
        raise BadRow("the chosen and rejected chats differ in more than their answers. Give them one prompt.")
    others = {name: value for name, value in chosen.columns.items() if name in rejected.columns}
    return replace(chosen, rejected=rejected.turns, prompt_turns=first, columns=others)


class _RowReader:
    def __init__(self, row_format: RowFormat, record: Record) -> None:
        require_shallow(record.values)
        self.format, self.folder, self.original = row_format, record.folder, record.values
        self.values: dict[str, Any] = {}
        for name, value in record.values.items():
            column = columns.canonical(name)
            if not is_blank(self.values.get(column)) and not is_blank(value):
                raise BadRow(f"two columns are named {excerpt(column)}. Rename one.")
            if is_blank(self.values.get(column)):
                self.values[column] = value
        self.used: set[str] = set()
        self.remarks: list[str] = []
        self.answer_column = row_format.answer_column or self._saved_column("answer_column")
        self.image_column = row_format.image_column or self._saved_column("image_column")

    def _saved_column(self, setting: str) -> str | None:
        names = self.format.saved.get(setting)
        return names if names and all(columns.canonical(n) in self.values for n in names.split(",")) else None

    def example(self, side: str | None = None) -> Example:
        """`side` is the column with one answer of a preference pair."""
        pictures = self._image_column()
        drafts = self._side(side) if side else self._chat() or self._table_row(bool(pictures))
        has_answer = not self.format.answers_are_optional or _has_final_answer(drafts)
        if not has_answer:
            drafts = [*drafts[: -1 if drafts[-1].role == "assistant" else None], Draft("assistant", ["?"])]
        if system := self.filled(columns.SYSTEM):
            turn = chats.draft("system", self._take(system))
            if drafts[0].role == "text" or (drafts[0].role == "system" and drafts[0] != turn):
                raise BadRow(f"the column {system!r} conflicts with the row's own text. Keep one of them.")
            drafts = drafts if drafts[0].role == "system" else [turn, *drafts]
        _require_answers(drafts)
        _fill_slots(drafts, pictures)
        self._report_unused_images(any(_slots(drafts)))
        turns = tuple(Turn(turn.role, tuple(map(self._part, turn.parts))) for turn in drafts)
        others = {
            name: value for name, value in self.original.items() if columns.canonical(name) not in self.used
        }
        return Example(turns, tuple(self.remarks), has_answer=has_answer, columns=others)

    def _side(self, column: str) -> list[Draft]:
        answer = self._turns("assistant", self._named(column, "--answer-column"))
        if answer[0].role != "assistant":  # A whole chat, which repeats any prompt column.
            return answer
        if chat := self.filled(columns.CHAT):
            context = chats.read_messages(self._take(chat), chat)
            return context[: -1 if context and context[-1].role == "assistant" else None] + answer
        if (question := self._question()) is None:
            raise BadRow(_NEEDS_PROMPT)
        return [*self._history(), *question, *answer]

    def _history(self) -> list[Draft]:
        return chats.read_history(self._take("history")) if "history" in self.values else []

    def _part(self, part: str | Slot) -> str | ImageSource:
        return part if isinstance(part, str) else self.format.locator.locate(part.value, self.folder)

    def filled(self, names: Iterable[str]) -> str | None:
        return next(
            (name for name in names if name not in self.used and not is_blank(self.values.get(name))), None
        )

    def _take(self, column: str) -> Any:
        self.used.add(column)
        return self.values[column]

    def _named(self, name: str, flag: str) -> str:
        if columns.canonical(name) not in self.values:
            raise BadRow(f"{flag} names the column {name!r}, which the row lacks. {self.column_list()}")
        return columns.canonical(name)

    def column_list(self) -> str:
        return f"Its columns are {excerpt(list(self.values), 300)}."

    def _image_column(self) -> list[Any]:
        if self.image_column:
            names = [self._named(name, "--image-column") for name in self.image_column.split(",")]
        else:
            likely = (
                name for name in columns.IMAGE_IF_IT_LOOKS_LIKE_ONE if looks_like_image(self.values.get(name))
            )
            numbered = filter(None, map(columns.NUMBERED_IMAGE.fullmatch, self.values))
            single = self.filled(columns.IMAGE) or next(likely, None)
            names = [single] if single else []
            names += [match[0] for match in sorted(numbered, key=lambda match: int(match[1]))]
        pictures = []
        for name in names:
            value = self._take(name)
            is_list = isinstance(value, list | tuple) or (
                isinstance(value, str) and re.match(r'\[\s*["\]]', value)
            )
            pictures += chats.as_list(value, f"the column {name!r}") if is_list else [value]
        return [picture for picture in pictures if not is_blank(picture)]

    def _chat(self) -> list[Draft]:
        column = self.filled(columns.CHAT)
        if column is None or self.answer_column:
            return []
        if self.format.prompt is not None:
            raise BadRow("the row is a chat, which has its own prompts. Leave out --prompt.")
        if not (drafts := chats.read_messages(self._take(column), column)):
            raise BadRow(f"the column {column!r} has no turns. Add them, or remove the row.")
        return drafts

    def _table_row(self, has_images: bool) -> list[Draft]:
        named = self.answer_column and self._named(self.answer_column, "--answer-column")
        self.used |= {named} if named else set()
        question = self._question()
        answer = named or self._answer_column(question is not None or has_images)
        if answer is None and question is None and not has_images and self.filled(["text"]):
            return [Draft("text", [as_text(self._take("text"), "the text")])]
        if answer is None and not self.format.answers_are_optional:
            raise BadRow(f"no column holds an answer. {self.column_list()} Name one with --answer-column.")
        if question is None:
            is_caption = has_images and answer in columns.CAPTION
            if not is_caption and not self.format.only_checking:
                raise BadRow(_NEEDS_PROMPT)
            self.remarks.append(
                f"captions get the prompt {CAPTION_PROMPT!r}. --prompt sets another."
                if is_caption
                else _NEEDS_PROMPT
            )
            question = [chats.draft("user", CAPTION_PROMPT)]
        answers = self._turns("assistant", answer) if answer else []
        return [*self._history(), *question, *answers]

    def _answer_column(self, has_prompt: bool) -> str | None:
        captions = columns.CAPTION if has_prompt else ()
        # A blank answer is an error, never a reason to train on some other column.
        for kind in (columns.ANSWER, columns.LABEL + captions):
            present = [name for name in kind if name in self.values and name not in self.used]
            if chosen := self.filled(present) or next(iter(present), None):
                if others := [name for name in present if name != chosen and not is_blank(self.values[name])]:
                    self.remarks.append(
                        f"the answer is {chosen!r}, and {others[0]!r} is unused. --answer-column chooses."
                    )
                return chosen
        return None

    def _turns(self, role: str, column: str) -> list[Draft]:
        """A column as one turn, or as several when it holds messages, as TRL's prompt and completion do."""
        value = self._take(column)
        value = [value] if isinstance(value, dict) and {"role", "from"} & set(value) else value
        if (
            isinstance(value, list)
            and value
            and isinstance(value[0], dict)
            and {"role", "from"} & set(value[0])
        ):
            return chats.read_messages(value, column)
        is_typed = isinstance(value, list) and any(isinstance(item, dict) for item in value)
        return [chats.draft(role, value if is_typed else as_text(value, f"the column {column!r}"))]

    def _question(self) -> list[Draft] | None:
        column = self.filled(columns.QUESTION)
        if prompt := self.format.prompt or self.format.saved.get("prompt"):
            if column is None or any(match[1] for match in columns.PROMPT_FIELD.finditer(prompt)):
                return [chats.draft("user", columns.PROMPT_FIELD.sub(self._prompt_field, prompt))]
            if self.format.prompt:
                raise BadRow(
                    f"--prompt would replace the column {column!r}. Put {{{column}}} in it, or leave it out."
                )
        if column is None:
            blank = [name for name in columns.QUESTION if name in self.values and name not in self.used]
            if blank and not self.filled(columns.CAPTION):
                raise BadRow(f"the column {blank[0]!r} is empty. Fill it in, or remove the row.")
            return None
        if column == "instruction" and self.filled(["input"]):
            text = "\n".join(as_text(self._take(name), f"the column {name!r}") for name in (column, "input"))
            return [chats.draft("user", text)]
        return self._turns("user", column)

    def _prompt_field(self, match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        column = self._named(match[1], "--prompt")
        return as_text(self._take(column), f"the column {column!r}")

    def _report_unused_images(self, has_images: bool) -> None:
        for column, value in self.values.items():
            if column not in self.used and looks_like_image(value):
                message = (
                    f"the column {excerpt(column)} holds images that nothing uses. "
                    "Name it with --image-column, or remove it."
                )
                if not has_images:
                    raise BadRow(message)
                self.remarks.append(message)


def _slots(drafts: list[Draft]) -> list[Slot]:
    return [part for turn in drafts for part in turn.parts if isinstance(part, Slot)]


def _has_final_answer(drafts: list[Draft]) -> bool:
    return drafts[-1].role in ("assistant", "text") and any(str(part).strip() for part in drafts[-1].parts)


def _require_answers(drafts: list[Draft]) -> None:
    texts = [[part for part in turn.parts if isinstance(part, str)] for turn in drafts]
    if sum(len(part) for parts in texts for part in parts) > limits.ROW_TEXT_CHARACTERS:
        raise BadRow(
            f"the row's text is over the limit of {limits.ROW_TEXT_CHARACTERS:,} characters. Split it up."
        )
    for turn, text in zip(drafts, map("".join, texts), strict=True):
        if _NOT_TEXT.search(text):
            raise BadRow(
                f"{excerpt(text)} is not valid UTF-8 text. Save the file as UTF-8 (in Excel: CSV UTF-8)."
            )
        if turn.role == "assistant" and not text.strip():
            raise BadRow("the answer is empty. Fill it in, or remove the row.")
    roles = [turn.role for turn in drafts]
    if roles != ["text"] and "assistant" not in roles:
        raise BadRow("the chat has no answer to learn. Add an assistant's turn.")
    if roles != ["text"] and "user" not in roles[: roles.index("assistant")]:
        raise BadRow("the chat has an answer before any question. Start it with a user's turn.")


def _fill_slots(drafts: list[Draft], pictures: list[Any]) -> None:
    slots = _slots(drafts)
    if max(len(slots), len(pictures)) > limits.ROW_IMAGES:
        raise BadRow(f"the row is over the limit of {limits.ROW_IMAGES} images. Split it up.")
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
