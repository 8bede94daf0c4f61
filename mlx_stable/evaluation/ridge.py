"""A ridge classifier on image features, whose leave-one-out scores cost nothing more than its fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_PENALTIES = np.logspace(-3, 2, 11)
"""Penalties to try, in units of a row's mean squared length: the feature count, once standardised."""


@dataclass(frozen=True)
class Ridge:
    classes: tuple[str, ...]
    weights: np.ndarray
    bias: np.ndarray

    def label(self, features: np.ndarray) -> str:
        return self.classes[int((features @ self.weights + self.bias).argmax())]


def fit(features: np.ndarray, labels: Sequence[str]) -> tuple[Ridge, np.ndarray]:
    """The classifier, and each row's leave-one-out scores. Leave-one-out error chooses the penalty."""
    classes, codes = np.unique(labels, return_inverse=True)
    return fit_targets(features, np.eye(len(classes))[codes], classes.tolist())


def fit_targets(
    features: np.ndarray, targets: np.ndarray, classes: Sequence[str]
) -> tuple[Ridge, np.ndarray]:
    """`targets` has a column of 0 and 1 for each class, so a row may have several classes."""
    prior = targets.mean(0)
    centre, spread = features.mean(0), features.std(0) + 1e-12
    standard = (features - centre).astype(float) / spread
    basis, variances = _principal_components(standard)
    projected, squares = basis.T @ (targets - prior), basis**2

    def residuals(penalty: float) -> np.ndarray:
        kept = variances / (variances + penalty)
        leverage = squares @ kept + 1 / len(targets)
        errors = targets - prior - basis @ (kept[:, None] * projected)
        return errors / np.maximum(1 - leverage[:, None], 1e-12)

    penalty = min(_PENALTIES * features.shape[1], key=lambda value: np.square(residuals(value)).sum())
    weights = standard.T @ (basis @ (projected / (variances + penalty)[:, None])) / spread[:, None]
    return Ridge(tuple(classes), weights, prior - centre @ weights), targets - residuals(penalty)


def _principal_components(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The left singular vectors and the squared singular values, from the smaller Gram matrix."""
    is_wide = len(rows) <= rows.shape[1]
    variances, vectors = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    kept = variances > 1e-9 * max(variances[-1], 1)
    variances, vectors = variances[kept], vectors[:, kept]
    return (vectors if is_wide else rows @ vectors / np.sqrt(variances)), variances
