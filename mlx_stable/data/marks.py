"""Fields that say whether an answer is to be learned."""

import re
from typing import Any

import numpy as np

WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "sample_weight", "loss_mask")
_LEARN = (
    *("train", "training", "trainable", "train_on_turn", "learn", "compute_loss", "kto_tag", "kto_label"),
    *("desirable", "is_desirable", "correct", "is_correct", "is_good", "preferred"),
)
_SKIP = ("mask", "masked", "ignore", "skip", "exclude", "no_loss")
NAMES = frozenset([*WEIGHTS, *_LEARN, *_SKIP, "label"])
PARTIAL = ("train_detail", "train_details")
"""Keys that mark only a part of a turn."""

_NO = re.compile(r"false|no|0+(\.0*)?|-\d.*")
_YES = re.compile(r"true|yes|1(\.0*)?")
_GOOD = ("good", "desirable", "chosen", "correct", "right", "positive")
_POOR = ("bad", "undesirable", "rejected", "incorrect", "wrong", "negative")


def is_buried(key: str, value: Any) -> bool:
    """Whether a nested value says not to learn. A nested `label` may be a box's, so it is no mark."""
    key = key if key in NAMES else key.removesuffix("s")
    return key in (*WEIGHTS, *_LEARN) and says_learn(key, value, False) is False


def says_learn(key: str, value: Any, label_judges: bool) -> bool | None:
    """What a mark says, or None for no mark. Without `label_judges`, only a true or false label counts."""
    if key not in NAMES or not isinstance(value, str | int | float | np.generic):
        return None
    word = str(value).strip().lower()
    if key == "label" and not label_judges:
        return {"true": True, "false": False}.get(word)
    if _NO.fullmatch(word) or (key == "label" and word in _POOR):
        return key in _SKIP
    return key not in _SKIP if _YES.fullmatch(word) or (key == "label" and word in _GOOD) else None
