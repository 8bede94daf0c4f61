"""`Example` -> token ids and the positions to learn. Runs in workers, on NumPy alone."""

import re
from dataclasses import dataclass
from datetime import date

import numpy as np

from mlx_stable.data.example import Example, Turn
from mlx_stable.data.image_index import CheckedImage
from mlx_stable.errors import BadRow, InputError
from mlx_stable.models.folder import ModelFolder
from mlx_stable.models.images import ImagePlan, ImageRecipe
from mlx_stable.pipeline.chat_format import ChatFormat, Span


@dataclass(frozen=True)
class PlacedImage:
    image: CheckedImage
    plan: ImagePlan
    start: int
    end: int
    """Its tokens, with the markers around them, are `token_ids[start:end]`."""


@dataclass(frozen=True)
class TokenizedRow:
    token_ids: np.ndarray
    supervised: np.ndarray
    """True at each token that the loss asks the model to predict."""
    images: tuple[PlacedImage, ...]
    cut_tokens: int = 0
    cut_images: int = 0


class RowTokenizer:
    def __init__(self, folder: ModelFolder, recipe: ImageRecipe, max_length: int | None, today: date) -> None:
        self.recipe, self.max_length = recipe, max_length or folder.context_length
        self._tokenizer = tokenizer = folder.tokenizer
        self._format = ChatFormat(tokenizer, today)
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = tokenizer.added_tokens_decoder
        self._control_ids = {
            index for index, token in added.items() if token.special or token.content.startswith("<")
        }
        controls = {token.content for token in added.values() if token.special} | {recipe.image_token}
        self._control_text = re.compile("|".join(map(re.escape, sorted(controls))))
        self._image_id = self._backend.token_to_id(recipe.image_token)
        if self._image_id is None:
            raise InputError(
                f"The tokenizer in {folder.name} lacks {recipe.image_token}. Use the base model's."
            )

    def tokenize(self, example: Example, images: list[CheckedImage]) -> TokenizedRow:
        for turn in example.turns:
            if found := self._control_text.search(turn.text):
                raise BadRow(
                    f"the text contains {found[0]}, which this model reads as a control token. Reword it."
                )
        if example.turns[0].role == "text":
            return self._truncate(self._plain_text(example.turns[0]))
        return self._truncate(self._encode(*self._format.render_with_answers(example.turns), images))

    def decode(self, token_ids: np.ndarray) -> str:
        return self._backend.decode(token_ids.tolist(), skip_special_tokens=False)

    def _plain_text(self, turn: Turn) -> TokenizedRow:
        ending = [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        token_ids = np.array(self._backend.encode(turn.text).ids + ending, np.int32)
        return TokenizedRow(token_ids, np.arange(len(token_ids)) > 0, ())

    def _encode(self, text: str, answers: list[Span], images: list[CheckedImage]) -> TokenizedRow:
        plans = [self.recipe.plan(image.size) for image in images]
        text, answers, placeholders = self._insert_placeholders(text, answers, plans)
        bos = self._tokenizer.bos_token
        encoding = self._backend.encode(text, add_special_tokens=not (bos and text.startswith(bos)))
        token_ids = np.array(encoding.ids, np.int32)
        starts, ends = np.array(encoding.offsets).T

        def tokens_in(span: Span) -> np.ndarray:
            # Some tokenizers report a token of white space as empty, at the end of that space.
            inside = np.where(ends > starts, starts < span[1], starts <= span[1]) & (ends > span[0])
            return np.flatnonzero(inside)

        supervised = np.zeros(len(token_ids), bool)
        for span in answers:
            inside = tokens_in(span)
            if not len(inside):
                raise BadRow("the tokenizer drops the whole answer. Reword it.")
            supervised[inside[0] : self._end_of_turn(token_ids, inside[-1]) + 1] = True
        repeats = np.ones(len(token_ids), int)
        covered = [tokens_in(span) for span in placeholders]
        for inside, plan in zip(covered, plans, strict=True):
            repeats[inside[token_ids[inside] == self._image_id]] = self.recipe.run_length(plan)
        edges = np.concatenate([[0], np.cumsum(repeats)])
        placed = tuple(
            PlacedImage(image, plan, int(edges[inside[0]]), int(edges[inside[-1] + 1]))
            for image, plan, inside in zip(images, plans, covered, strict=True)
        )
        return TokenizedRow(token_ids.repeat(repeats), supervised.repeat(repeats), placed)

    def _insert_placeholders(
        self, text: str, answers: list[Span], plans: list[ImagePlan]
    ) -> tuple[str, list[Span], list[Span]]:
        """The text with each image written out, the answers' new spans, and the images' spans."""
        token = self.recipe.image_token
        text, *rest = text.split(token)
        if len(rest) != len(plans):
            raise BadRow(
                f"the model's chat template wrote {len(rest)} image tokens for {len(plans)} images. "
                "Use the chat template that came with the model's processor."
            )
        placeholders = []
        for plan, following in zip(plans, rest, strict=True):
            placeholder = self.recipe.placeholder(plan)
            growth = len(placeholder) - len(token)
            answers = [
                (start + growth, end + growth) if start > len(text) else (start, end)
                for start, end in answers
            ]
            placeholders.append((len(text), len(text) + len(placeholder)))
            text += placeholder + following
        return text, answers, placeholders

    def _end_of_turn(self, token_ids: np.ndarray, last: int) -> int:
        """The control token that closes the answer ending at `last`, or `last` if the template has none."""
        for position in range(last + 1, len(token_ids)):
            if token_ids[position] in self._control_ids:
                return position
            if self.decode(token_ids[position : position + 1]).strip():
                break
        return last

    def _truncate(self, row: TokenizedRow) -> TokenizedRow:
        length = min(self.max_length, len(row.token_ids))
        # An image goes whole or not at all.
        length = min([length, *(image.start for image in row.images if image.end > length)])
        if not row.supervised[1:length].any():
            if len(row.token_ids) <= self.max_length:
                raise BadRow("the row has no token to learn. Lengthen it, or remove it.")
            raise BadRow(
                f"truncation to {self.max_length} tokens cuts off the whole answer, as the row has "
                f"{len(row.token_ids)}. Raise --max-seq-length, or pass --no-image-splitting."
            )
        images = tuple(image for image in row.images if image.end <= length)
        cut = (
            len(row.token_ids) - length
            if row.supervised[length:].any() or len(images) < len(row.images)
            else 0
        )
        return TokenizedRow(
            row.token_ids[:length], row.supervised[:length], images, cut, len(row.images) - len(images)
        )
