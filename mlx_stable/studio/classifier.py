"""Suggests labels, by the ridge classifier on the pooled features of the photos that are encoded so far."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit, log_softmax, softmax

from mlx_stable.evaluation import ridge
from mlx_stable.evaluation.ridge import Ridge
from mlx_stable.studio.entries import SUGGESTED, Entry
from mlx_stable.studio.kinds import Value

CLASSIFIER = "classifier"
_PATIENCE_SECONDS = 0.5
"""A page waits this long for a refit, and otherwise shows the suggestions of the last fit."""
_SCALES = np.geomspace(2, 16, 13)
"""The factors that may turn scores into logits. They are bounded, since a few photos prove little."""
_SCORED_AT_ONCE = 2048
_GROWTH = 1.25
"""While confirmed photos are being read, a fit waits until there are this many times those of the last."""


@dataclass(frozen=True)
class _Fit:
    classifier: Ridge
    scale: float
    is_single: bool
    """Whether each photo has exactly one class."""

    @classmethod
    def of(cls, features: np.ndarray, answers: Sequence[Value]) -> "_Fit | None":
        """None until the answers differ. The leave-one-out scores choose the scale."""
        if all(answer == answers[0] for answer in answers):
            return None
        is_single = isinstance(answers[0], str)
        sets = [[answer] if is_single else answer for answer in answers]
        classes = sorted({name for own in sets for name in own})
        targets = np.array([[name in own for name in classes] for own in sets], float)
        classifier, scores = ridge.fit_targets(features, targets, classes)

        def likelihood(scale: float) -> float:
            if is_single:
                return (log_softmax(scale * scores, axis=1) * targets).sum()
            return -np.logaddexp(0, -scale * (scores - 0.5) * (2 * targets - 1)).sum()

        return cls(classifier, max(_SCALES, key=likelihood), is_single)

    def suggestions(self, vectors: Mapping[str, np.ndarray]) -> dict[str, Entry]:
        keys, found = list(vectors), {}
        for start in range(0, len(keys), _SCORED_AT_ONCE):
            own = keys[start : start + _SCORED_AT_ONCE]
            scores = np.stack([vectors[key] for key in own]) @ self.classifier.weights + self.classifier.bias
            for key, answer, confidence in zip(own, *self._read(scores), strict=True):
                found[key] = Entry(SUGGESTED, answer, CLASSIFIER, confidence)
        return found

    def _read(self, scores: np.ndarray) -> tuple[list[Value], list[float]]:
        classes = np.array(self.classifier.classes, object)
        if self.is_single:
            return classes[scores.argmax(1)].tolist(), softmax(self.scale * scores, axis=1).max(1).tolist()
        confidences = expit(self.scale * np.abs(scores - 0.5)).prod(1)
        return [classes[row > 0.5].tolist() for row in scores], confidences.tolist()


class Classifier:
    """It fits on a thread of its own, so neither a page nor the model waits for it.

    It learns only from the answers of the last `refit`, so suggestions hold still while a page is corrected.
    """

    def __init__(self) -> None:
        self.vectors: dict[str, np.ndarray] = {}
        self.suggestions: dict[str, Entry] = {}
        self.version = 0
        self._answers: Mapping[str, Value] = {}
        self._fit: _Fit | None = None
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="classifier")
        self._fitting: Future[None] | None = None
        self._fitted_on = 0
        self._era = 0
        """Rises at each `forget`, which voids a fit that is under way."""

    def refit(self, answers: Mapping[str, Value]) -> None:
        with self._lock:
            is_behind = len(answers.keys() & self.vectors.keys()) != self._fitted_on
            if is_behind or answers != self._answers:
                self._answers = answers
                self._start_fit()
            fitting = self._fitting
        wait([fitting] if fitting else [], _PATIENCE_SECONDS)

    def add(self, vectors: Mapping[str, np.ndarray]) -> None:
        with self._lock:
            self.vectors |= vectors
            if self._fit:
                self.suggestions |= self._fit.suggestions(vectors)
                self.version += 1
            if not self._answers.keys().isdisjoint(vectors):
                usable = len(self._answers.keys() & self.vectors.keys())
                if usable >= min(_GROWTH * self._fitted_on, len(self._answers)):
                    self._start_fit()

    def forget(self) -> None:
        """Drop the fit, whose classes may be gone. The features stay."""
        with self._lock:
            self._era += 1
            self._answers = {}
            self._fit = None
            self.suggestions = {}
            self.version += 1

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start_fit(self) -> None:
        self._fitted_on = len(self._answers.keys() & self.vectors.keys())
        if self._fitting:
            self._fitting.cancel()  # A fit that has not begun is out of date already.
        self._fitting = self._pool.submit(partial(self._fit_now, self._answers, self._era))

    def _fit_now(self, answers: Mapping[str, Value], era: int) -> None:
        with self._lock:
            vectors = dict(self.vectors)
        keys = [key for key in answers if key in vectors]
        fit = _Fit.of(np.stack([vectors[k] for k in keys]), [answers[k] for k in keys]) if keys else None
        found = fit.suggestions(vectors) if fit else {}
        with self._lock:
            if era == self._era:
                newer = {key: vector for key, vector in self.vectors.items() if key not in vectors}
                self._fit = fit
                self.suggestions = found | (fit.suggestions(newer) if fit else {})
                self.version += 1
