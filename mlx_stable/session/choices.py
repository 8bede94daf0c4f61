"""The probabilities of given answers, such as a task's labels, from one reading of the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import mlx.core as mx
import numpy as np

from mlx_stable.session.decoding import Decoding, Prompt, Tokens

_NEGLIGIBLE = 14.0
"""A choice this many nats below the best has a millionth of its probability, and is skipped."""


@dataclass
class Weighing:
    """The log-probabilities of one prompt's choices and expected answer."""

    choices: Sequence[Tokens]
    expected: Tokens
    firsts: dict[Tokens, float] = field(default_factory=dict)
    """The log-probability of each answer's first token."""
    scores: dict[Tokens, float] = field(default_factory=dict)

    @property
    def probabilities(self) -> list[float]:
        """The probabilities sum to 1. Each choice ends in a stop token, so "cat" excludes "caterpillar"."""
        scores = self._choice_scores
        if not np.isfinite(best := scores.max(initial=-np.inf)):
            return []
        return (np.exp(scores - best) / np.exp(scores - best).sum()).tolist()

    @property
    def waiting(self) -> list[Tokens]:
        """The answers to run, best first. None is likelier than its first token, so many are ruled out."""
        least = self._choice_scores.max(initial=-np.inf) - _NEGLIGIBLE
        unscored = (answer for answer in self.firsts if answer not in self.scores)
        wanted = (answer for answer in unscored if answer == self.expected or self.firsts[answer] >= least)
        return sorted(wanted, key=lambda answer: (answer != self.expected, -self.firsts[answer]))

    @property
    def _choice_scores(self) -> np.ndarray:
        return np.array([self.scores.get(choice, -np.inf) for choice in self.choices])


def weigh(decoding: Decoding, prompts: Sequence[Prompt], first_logits: mx.array) -> list[Weighing]:
    """`prompts` and `first_logits` are those of the latest `decoding.read`."""
    weighings = [Weighing(prompt.choices, prompt.expected) for prompt in prompts]
    answers = [list(filter(None, (*prompt.choices, prompt.expected))) for prompt in prompts]
    if not any(answers):
        return weighings
    places = mx.array(np.repeat(np.arange(len(prompts)), [len(own) for own in answers]))
    tokens = mx.array([answer[0] for own in answers for answer in own])
    firsts = iter(np.array(first_logits[places, tokens] - mx.logsumexp(first_logits, -1)[places]).tolist())
    for weighing, own in zip(weighings, answers, strict=True):
        weighing.firsts = dict(zip(own, islice(firsts, len(own)), strict=True))
        weighing.scores = {answer: first for answer, first in weighing.firsts.items() if len(answer) == 1}
    while waiting := {place: own for place, one in enumerate(weighings) if (own := one.waiting)}:
        longest = max(len(answer) - 1 for own in waiting.values() for answer in own)
        taken = [own[: decoding.most_branches(longest)] for own in waiting.values()]
        found = decoding.log_probs_after(list(waiting), taken)
        for place, own, rests in zip(waiting, taken, found, strict=True):
            for answer, rest in zip(own, rests, strict=True):
                weighings[place].scores[answer] = weighings[place].firsts[answer] + rest
    return weighings
