"""Runs an export as its user would, from an image file and its own processor, against the adapter."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.export import trial_rows
from mlx_stable.models import fast_paths
from mlx_stable.models.base import EncodedSequence, Model
from mlx_stable.models.images import PHONE_PHOTO, Size
from mlx_stable.processing.tokens import RowTokenizer
from mlx_stable.session import sample_chat
from mlx_stable.session.session import Session

ROUNDING_ALLOWED = 0.1
"""Of the adapter's own effect on the logits. An export that errs by more has not preserved it."""
_SMALLEST_EFFECT = 1e-4
"""Below this, float32's own noise would count as too much rounding."""
_POSITIONS_A_ROW = 64


@dataclass(frozen=True)
class Comparison:
    judged_on: str
    max_difference: float
    rounding_over_effect: float
    """The mean difference, over the mean change that the adapter makes."""


class ReadBack:
    def __init__(self, session: Session) -> None:
        model, adapter, folder = session.model, session.require_adapter(), session.folder
        chosen = trial_rows.choose(session) if folder.has_tokenizer else None
        self.has_real_rows = chosen is not None
        sample = [sample_chat.example(session.tokenizer)] if folder.has_tokenizer and not chosen else []
        self._examples, self.judged_on = chosen or (sample, "a sample chat")
        self._recipe = session.tokenizer.recipe if self._examples else None
        self.rows = [session.tokenizer.tokenize(*one) for one in self._examples] or [
            sample_chat.chat(folder)[0]
        ]
        with adapter.using(adapter.base):
            self._encoded = [sample_chat.encode(model, row, self._recipe) for row in self.rows]
            base = self._logits(model, self._encoded)
        self._seeing = [place for place, row in enumerate(self.rows) if row.images]
        changed = self._seeing if adapter.reaches_images else []
        # One image is enough to prove a tower that the adapter leaves alone.
        self._fresh = changed or self._seeing[:1]
        self._expected = self._logits(model, self._encode(model, None, changed))
        self._effect = max(float(np.abs(self._expected - base).mean()), _SMALLEST_EFFECT)

    @property
    def image_size(self) -> Size:
        sizes = (image.size for _, images in self._examples for image in images if self.has_real_rows)
        return next(sizes, PHONE_PHOTO)

    def require_same_tokens(self, tokenizer: RowTokenizer) -> None:
        for one, row in zip(self._examples, self.rows, strict=True):
            if not np.array_equal(found := tokenizer.tokenize(*one).token_ids, row.token_ids):
                raise InputError(
                    f"The export's processor gives a row other tokens than training did: {len(found):,} for "
                    f"{len(row.token_ids):,}. Nothing was written. Use the adapter with mlx-stable predict."
                )

    def compare(
        self, model: Model, tokenizer: RowTokenizer | None = None, has_rounded_tower: bool = False
    ) -> Comparison:
        """Without the export's `tokenizer`, images are prepared as in training."""
        encoded = self._encode(model, tokenizer, self._seeing if has_rounded_tower else self._fresh)
        errors = np.abs(self._logits(model, encoded) - self._expected)
        return Comparison(self.judged_on, float(errors.max()), float(errors.mean()) / self._effect)

    def warn_of_rounding(self, comparison: Comparison, cause: str, fix: str = "") -> None:
        fairer = "" if self.has_real_rows else "For a fairer figure, name its data with --dataset."
        finding = (
            f"On {self.judged_on}, {cause} errs by {comparison.rounding_over_effect:.0%} of the "
            "adapter's effect."
        )
        events.warn(" ".join(filter(None, [finding, fix, fairer])))

    def _encode(
        self, model: Model, tokenizer: RowTokenizer | None, places: Sequence[int]
    ) -> list[EncodedSequence]:
        encoded = list(self._encoded)
        for place in places:
            row = tokenizer.tokenize(*self._examples[place]) if tokenizer else self.rows[place]
            encoded[place] = sample_chat.encode(model, row, tokenizer.recipe if tokenizer else self._recipe)
        return encoded

    def _logits(self, model: Model, encoded: list[EncodedSequence]) -> np.ndarray:
        """Where the rows' answers are predicted."""
        positions = [mx.array(np.flatnonzero(row.supervised)[:_POSITIONS_A_ROW] - 1) for row in self.rows]

        def compute() -> np.ndarray:
            pairs = events.track(list(zip(encoded, positions, strict=True)), "Comparing logits")
            return np.concatenate([np.array(model.row_logits([row], at)) for row, at in pairs])

        return fast_paths.with_fallback(compute)
