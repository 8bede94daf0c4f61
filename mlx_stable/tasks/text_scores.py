"""Scores for generated answers."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from mlx_stable.data.reasoning import final_answer

MAX_CLASSES = 12
OTHER = "(other)"
_FINAL_PUNCTUATION = ".!?,;:\u3002\uff01\uff1f\u2026"
_Z = 1.959964

Key = Callable[[str], str]
"""Maps answers that count as the same to equal text."""


def trimmed(answer: str) -> str:
    """The answer without reasoning, outer spaces and final punctuation."""
    answer = unicodedata.normalize("NFC", final_answer(answer)).strip()
    return answer.rstrip(_FINAL_PUNCTUATION + " ") or answer


def normalise(answer: str) -> str:
    return trimmed(answer).casefold()


def matches(answer: str, *accepted: str, key: Key = normalise) -> bool:
    return key(answer) in map(key, accepted)


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% interval, valid even for few rows and for shares near 0 or 1."""
    centre = (right + _Z**2 / 2) / (total + _Z**2)
    margin = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
    return max(centre - margin, 0.0), min(centre + margin, 1.0)


def similarity(answer: str, expected: str) -> float:
    """One answer's ANLS, as in DocVQA: a similarity of a half or less scores 0."""
    value = Levenshtein.normalized_similarity(normalise(answer), normalise(expected))
    return value if value > 0.5 else 0.0


def score(pairs: list[tuple[str, str]], key: Key = normalise) -> dict[str, Any]:
    """Scores (answer, expected) pairs. The character error rate counts case and punctuation, as in OCR."""
    if not pairs:
        return dict.fromkeys(["exact_match", "exact_match_interval", "character_error_rate", "confusion"])
    right = sum(matches(*pair, key=key) for pair in pairs)
    classes = {key(expected) for _, expected in pairs}
    texts = [[unicodedata.normalize("NFC", final_answer(text)).strip() for text in pair] for pair in pairs]
    edits = sum(Levenshtein.distance(*pair) for pair in texts)
    return {
        "exact_match": right / len(pairs),
        "exact_match_interval": wilson_interval(right, len(pairs)),
        "character_error_rate": edits / max(sum(len(expected) for _, expected in texts), 1),
        "confusion": confusion(pairs, (), key) if len(classes) <= min(MAX_CLASSES, len(pairs) - 1) else None,
    }


def confusion(pairs: list[tuple[str, str]], labels: Sequence[str], key: Key) -> dict[str, dict[str, int]]:
    """Counts by expected, then given answer. An answer never expected and not in `labels` is `OTHER`."""
    classes = sorted({key(expected) for _, expected in pairs})
    named = {*classes, *set(map(key, labels)) & {key(answer) for answer, _ in pairs}}
    keyed = ((key(expected), key(answer)) for answer, expected in pairs)
    counts = Counter((expected, given if given in named else OTHER) for expected, given in keyed)
    columns = [*sorted(named), OTHER]
    return {expected: {given: counts[expected, given] for given in columns} for expected in classes}
