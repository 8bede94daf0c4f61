"""How often a label is right at each confidence, and from which confidence a precision can be promised."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mlx_stable.tasks.base import Answer
from mlx_stable.tasks.label import Label

RISK = 0.05
"""The chance that the validation rows were so lucky that a promised precision does not hold."""
_MOST_LOG_ODDS = 14.0
"""Answering skips a label that is this far below the best, so larger odds mean nothing."""
_LOG_SLOPES = np.linspace(-4, 1.5, 56)
_BIASES = np.linspace(-5, 5, 101)
_START_RATIO = 3


def log_odds(task: Label, row: Answer) -> float:
    """The model's odds on the label that it wrote. Minus infinity if what it wrote is no label."""
    written = task.class_of(row.answer)
    if not (own := row.probabilities.get(written, 0)) > 0:
        return -math.inf
    others = sum(value for label, value in row.probabilities.items() if label != written)
    odds = math.log(own) - math.log(others) if others else math.inf
    return min(max(odds, -_MOST_LOG_ODDS), _MOST_LOG_ODDS)


@dataclass(frozen=True)
class Calibration:
    """Platt scaling of the log-odds. It keeps their order, so a threshold does not depend on the fit."""

    odds: np.ndarray
    """The `log_odds` of each validation row, highest first."""
    is_right: np.ndarray
    slope: float
    bias: float

    def confidence(self, odds: float) -> float:
        if odds == -math.inf:
            return 0.0
        return float(_probability(np.array(self.slope * odds + self.bias), len(self.odds)))

    def threshold(self, precision: float) -> float:
        """The lowest odds from which answers have this precision, but for `RISK`. Infinity if none do.

        This is fixed-sequence testing, as in Learn then Test (Angelopoulos et al., 2021). Ever more of the
        surest rows get an exact binomial test, up to the first that fails. Where to test depends on the
        number of rows alone, so choosing the last success costs no confidence. Many rows allow several
        starts, which share the risk, so that one early mistake does not end the search.
        """
        odds = self.odds[np.isfinite(self.odds)]
        mistakes, lowest = np.cumsum(~self.is_right), math.inf
        starts = _starts(len(odds), precision)
        risk = RISK / max(len(starts), 1)
        sizes = _sizes_to_test(len(odds), precision, risk)
        for start in starts:
            for size in (size for size in sizes if size >= start):
                taken = int((odds >= odds[size - 1]).sum())  # A threshold cannot part equal odds.
                if _chance_of_at_most(int(mistakes[taken - 1]), taken, 1 - precision) > risk:
                    break
                lowest = min(lowest, float(odds[size - 1]))
        return lowest


def fit(odds: np.ndarray, is_right: np.ndarray) -> Calibration:
    """The likeliest slope and bias, under a prior that leaves the odds alone where rows are few."""
    order = np.argsort(-odds, kind="stable")
    odds, is_right = odds[order], is_right[order]
    is_label = np.isfinite(odds)
    signs = np.where(is_right[is_label], 1, -1)

    def log_posteriors(log_slope: float) -> np.ndarray:
        scaled = math.exp(log_slope) * odds[is_label] + _BIASES[:, None]
        return np.log(_probability(signs * scaled, len(odds))).sum(1) - (log_slope**2 + _BIASES**2) / 2

    grid = np.stack(list(map(log_posteriors, _LOG_SLOPES)))
    line, column = np.unravel_index(grid.argmax(), grid.shape)
    return Calibration(odds, is_right, math.exp(_LOG_SLOPES[line]), float(_BIASES[column]))


def rows_needed(precision: float, risk: float = RISK) -> int:
    """The fewest rows that can show this precision, if all of them are right."""
    return math.ceil(math.log(risk) / math.log(precision))


def _probability(odds: np.ndarray, rows: int) -> np.ndarray:
    """A sigmoid that stays 1 / (rows + 2) away from 0 and 1, since so many rows can show no more."""
    return (1 + rows / (1 + np.exp(-odds))) / (rows + 2)


def _starts(rows: int, precision: float) -> list[int]:
    """The numbers of rows at which a search starts: as many as fit, each a few times the one before."""
    starts: list[int] = []
    while True:
        first = rows_needed(precision, RISK / (len(starts) + 1))
        more = [first * _START_RATIO**place for place in range(len(starts) + 1)]
        if more[-1] > rows:
            return starts
        starts = more


@lru_cache(maxsize=8)
def _sizes_to_test(rows: int, precision: float, risk: float) -> tuple[int, ...]:
    """Each number of rows that allows one more mistake than the number before it, and then all the rows."""
    sizes: list[int] = []
    for size in range(1, rows):
        if _chance_of_at_most(len(sizes), size, 1 - precision) <= risk:
            sizes.append(size)
    return *sizes, rows


def _chance_of_at_most(mistakes: int, rows: int, rate: float) -> float:
    """The binomial distribution function. Terms are built as logarithms, since the first can underflow."""
    counts = np.arange(mistakes)
    ratios = np.log((rows - counts) / (counts + 1)) + math.log(rate / (1 - rate))
    return float(np.exp(rows * math.log1p(-rate) + np.append(0, np.cumsum(ratios))).sum())
