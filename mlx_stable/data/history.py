"""Which rows an adapter was trained on and which were held out.

A row is known by a hash of its text and images together, and by a hash of each image alone. So the record
holds through renaming and reordering, and a photo is still recognised under another prompt or label.
"""

import base64
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlx_stable.core import storage
from mlx_stable.data.example import Example

_KEY = np.dtype("<u8")


def short_hash(digest: str) -> int:
    return int(digest[:16], 16)


def row_key(example: Example, image_digests: list[str]) -> int:
    texts = [(turn.role, turn.text) for turn in example.turns]
    return short_hash(storage.digest_values(texts, image_digests))


@dataclass(frozen=True)
class RowKeys:
    rows: np.ndarray
    images: np.ndarray
    owners: np.ndarray
    """For each image, its row's index in `rows`."""

    @property
    def all(self) -> np.ndarray:
        return np.union1d(self.rows, self.images)

    def share_content_with(self, keys: np.ndarray) -> np.ndarray:
        found = np.isin(self.rows, keys)
        found[self.owners[np.isin(self.images, keys)]] = True
        return found


@dataclass(frozen=True)
class DataHistory:
    trained: np.ndarray = field(default_factory=lambda: np.empty(0, _KEY))
    held_out: np.ndarray = field(default_factory=lambda: np.empty(0, _KEY))
    is_complete: bool = True
    """False if some of the adapter's training left no record."""

    def was_seen(self, keys: RowKeys) -> np.ndarray:
        """Whether each row, or one of its images, is in the training data."""
        return keys.share_content_with(self.trained)

    def was_held_out(self, keys: RowKeys) -> np.ndarray:
        is_related = keys.share_content_with(self.held_out) & ~self.was_seen(keys)
        return np.isin(keys.rows, self.held_out) | is_related

    def must_stay_out(self, keys: RowKeys) -> np.ndarray:
        return self.was_held_out(keys) & ~np.isin(keys.rows, self.trained)

    def after(self, trained: RowKeys, held_out: RowKeys | None) -> "DataHistory":
        """The record once another run has used these rows."""
        return self.joined(DataHistory(trained.all, held_out.all) if held_out else DataHistory(trained.all))

    def joined(self, later: "DataHistory") -> "DataHistory":
        """This record followed by `later`, as for an adapter on a fine-tuned model."""
        still_out = np.setdiff1d(self.held_out, later.trained)
        return DataHistory(
            np.union1d(self.trained, later.trained),
            np.union1d(still_out, later.held_out),
            self.is_complete and later.is_complete,
        )

    def to_json(self) -> dict[str, Any]:
        def text(keys: np.ndarray) -> str:
            return base64.b64encode(keys.astype(_KEY).tobytes()).decode()

        return {"trained": text(self.trained), "held_out": text(self.held_out), "complete": self.is_complete}

    @classmethod
    def from_json(cls, saved: Any) -> "DataHistory | None":
        try:
            trained = np.frombuffer(base64.b64decode(saved["trained"]), _KEY)
            held_out = np.frombuffer(base64.b64decode(saved["held_out"]), _KEY)
            return cls(trained, held_out, bool(saved["complete"]))
        except (TypeError, KeyError, ValueError):
            return None
