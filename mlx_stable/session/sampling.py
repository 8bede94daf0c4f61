"""Chooses each row's next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_stable.core import storage
from mlx_stable.core.errors import InputError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """A temperature of 0 takes the likeliest token."""
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    seed: int = 0
    banned: tuple[int, ...] = ()
    """Tokens that are never drawn."""

    def __post_init__(self) -> None:
        for name, kind, most in (
            ("temperature", Real, math.inf),
            ("top_p", Real, 1),
            ("min_p", Real, 1),
            ("top_k", Integral, math.inf),
            ("seed", Integral, math.inf),
        ):
            value: Any = getattr(self, name)
            if not (isinstance(value, kind) and 0 <= float(value) <= most) or (name, value) == ("top_p", 0):
                bounds = "up to 1" if most == 1 else "of at least 0"
                real = "a positive number" if most == 1 else "a number"
                wanted = "a whole number" if kind is Integral else real
                raise InputError(f"{name} is {value!r}. It must be {wanted} {bounds}.")

    def choose(self, logits: mx.array, places: Sequence[tuple[int, int]]) -> mx.array:
        """`places` has each row's number, and the token's index in that row's answer.

        Only these and the seed fix a draw, so an answer does not depend on the rest of its batch.
        """
        if self.temperature == 0:
            return logits.argmax(axis=-1).astype(mx.int32)
        from mlx_lm import sample_utils

        # As in transformers, the filters see the tempered distribution.
        scores = logits / self.temperature
        if banned := [token for token in self.banned if token < scores.shape[-1]]:
            scores[:, mx.array(banned)] = -math.inf
        if 0 < self.top_k < scores.shape[-1]:
            scores = sample_utils.apply_top_k(scores, self.top_k)
        scores = scores - mx.logsumexp(scores, axis=-1, keepdims=True)
        if self.top_p < 1:
            scores = sample_utils.apply_top_p(scores, self.top_p)
        if self.min_p > 0:
            scores = sample_utils.apply_min_p(scores, self.min_p)
        digests = (bytes.fromhex(storage.digest_values(self.seed, *place)) for place in places)
        keys = mx.array(np.stack([np.frombuffer(digest, "<u4", 2) for digest in digests]))
        return mx.vmap(lambda row, key: mx.random.categorical(row, key=key))(scores, keys).astype(mx.int32)
