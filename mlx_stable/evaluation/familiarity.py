"""Whether a photo is like the training photos, by the distance to the nearest one's pooled features.

The distance is Euclidean, with each feature in units of its spread. A cosine would ignore how far out a
photo lies, which is what tells a receipt from a photo of rubbish.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MOST_PHOTOS = 1000
LEAST_PHOTOS = 10
_FAMILIAR_SHARE = 0.95
"""The share of new photos like the training photos that should pass as familiar."""
_DUPLICATE = 0.1
"""The squared distance under which two photos count as one. Two photos at random are about 2 apart."""
_VARIANCE_FLOOR = 0.1
"""Added to each variance, as a share of the median one, so that no nearly constant feature decides alone."""


@dataclass(frozen=True)
class Familiarity:
    codes: np.ndarray
    """The training photos' vectors as int8, in `step`s from `centre`."""
    centre: np.ndarray
    step: np.ndarray
    spread: np.ndarray
    limit: float
    """The largest distance of a familiar photo."""

    @property
    def vectors(self) -> np.ndarray:
        return self.centre + self.codes * self.step

    def distance(self, vector: np.ndarray) -> float:
        """The mean squared difference from the nearest training photo."""
        own = (vector - self.centre) / self.spread
        known, lengths = self._standardised
        return float((lengths - 2 * (known @ own)).min() + own @ own) / len(own)

    def is_unfamiliar(self, vector: np.ndarray) -> bool:
        return self.distance(vector) > self.limit

    @cached_property
    def _standardised(self) -> tuple[np.ndarray, np.ndarray]:
        known = self.codes * (self.step / self.spread)
        return known, np.square(known).sum(1)


def fit(vectors: np.ndarray) -> Familiarity | None:
    """None if the photos are too few. Each photo is left out in turn, to see how far a new one would be."""
    vectors = np.unique(vectors.astype(np.float32), axis=0)
    if len(vectors) < LEAST_PHOTOS:
        return None
    vectors = np.random.default_rng(0).permutation(vectors)[:MOST_PHOTOS]
    centre, count = vectors.mean(0), len(vectors)
    centred = vectors - centre
    variance = centred.var(0)
    floor = _VARIANCE_FLOOR * np.median(variance[variance > 0])
    # A photo's own part in the spread would make it seem nearer than a new photo, most of all in a small set.
    without_each = (variance - np.square(centred) / (count - 1)) * count / (count - 1)
    distances = _distances(centred, 1 / (np.maximum(without_each, 0) + floor))
    # Photos in a few tight groups, as from a fixed camera, are no bursts: a new one falls in a group too.
    if len(distinct := _without_duplicates(distances)) < LEAST_PHOTOS:
        distinct = list(range(count))
    np.fill_diagonal(distances, np.inf)
    nearest = np.sort(distances[np.ix_(distinct, distinct)].min(1))
    rank = min(math.ceil(_FAMILIAR_SHARE * (len(nearest) + 1)), len(nearest))
    limit = max(float(nearest[rank - 1]), _DUPLICATE)
    step = np.maximum(np.abs(centred[distinct]).max(0), np.finfo(np.float16).tiny) / 127
    codes = np.rint(centred[distinct] / step).astype(np.int8)
    return Familiarity(codes, centre, step, np.sqrt(variance + floor), limit)


def _distances(vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean squared difference of each row from every row, under the first row's own `weights`."""
    squares = np.square(vectors)
    own = (weights * squares).sum(1, keepdims=True)
    return (own - 2 * (weights * vectors) @ vectors.T + weights @ squares.T) / vectors.shape[1]


def _without_duplicates(distances: np.ndarray) -> list[int]:
    """One photo of each burst. Its twins would make all neighbours seem close, and so all else unfamiliar."""
    kept: list[int] = []
    for place, line in enumerate(distances):
        if line[kept].min(initial=np.inf) >= _DUPLICATE:
            kept.append(place)
    return kept
