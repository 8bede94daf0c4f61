"""The probability of each of a fixed set of answers, after one prefill of the prompt."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

Continue = Callable[[Sequence[np.ndarray]], mx.array]
"""Returns the logits after each token of several continuations of the prompt, concatenated."""

_AT_ONCE = 4
_NEGLIGIBLE = 14.0
"""A choice this many nats below the best has a millionth of its probability, and is skipped."""


def probabilities(first_logits: mx.array, choices: Sequence[np.ndarray], run: Continue) -> list[float]:
    """The probabilities sum to 1. Each choice ends in a stop token, so "cat" excludes "caterpillar".

    A choice is no likelier than its first token, so among many, most are never run.
    """
    firsts = _log_probs(first_logits, mx.array([[int(choice[0]) for choice in choices]]))[0]
    order = np.argsort(-firsts, kind="stable")
    scores = np.full(len(choices), -np.inf)
    for start in range(0, len(order), _AT_ONCE):
        if firsts[order[start]] < scores.max() - _NEGLIGIBLE:
            break
        part = order[start : start + _AT_ONCE]
        scores[part] = firsts[part]
        if longer := [place for place in part if len(choices[place]) > 1]:
            targets = mx.array(np.concatenate([choices[place][1:] for place in longer]))[:, None]
            later = _log_probs(run([choices[place][:-1] for place in longer]), targets)[:, 0]
            np.add.at(scores, np.repeat(longer, [len(choices[place]) - 1 for place in longer]), later)
    if not np.isfinite(scores.max()):
        return []
    weights = np.exp(scores - scores.max())
    return (weights / weights.sum()).tolist()


def _log_probs(logits: mx.array, targets: mx.array) -> np.ndarray:
    return np.array(mx.take_along_axis(logits, targets, -1) - mx.logsumexp(logits, -1, keepdims=True))
