"""Holds answers to a grammar, through llguidance."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from mlx_stable.core.errors import InputError
from mlx_stable.processing.tokens import RowTokenizer
from mlx_stable.tasks.form import AnswerForm

_MOST_FORCED = 16
"""The most forced tokens in one step, which bounds the step's memory."""
_SAMPLE_ANSWER = "0"


class Guide:
    """One answer's place in its grammar."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._tokenizer)

    @property
    def has_failed(self) -> bool:
        """True after a forbidden token, which only logits of NaN give, or if the grammar is too complex."""
        return self._matcher.is_error()

    def allowed(self, vocabulary_size: int) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=vocabulary_size, bitorder="little").view(bool)

    def advance(self, token: int, room: int) -> list[int]:
        """Take a token, and return those that the grammar forces next, split as the tokenizer splits them."""
        self._matcher.consume_token(token)
        forced = self._matcher.compute_ff_tokens()[: min(room, _MOST_FORCED)]
        self._matcher.consume_tokens(forced)
        return forced

    def guess(self) -> int | None:
        """The token of any text that is forced, but that a longer token could also begin with.

        The quote that opens a string is forced, for one, yet a tokenizer joins it to a `$` that follows.
        """
        return next(iter(self._tokenizer.tokenize_bytes(self._matcher.compute_ff_bytes())), None)


class Vocabulary:
    """A tokenizer as llguidance takes it. It is slow to build, so constraints may share one."""

    def __init__(self, tokenizer: RowTokenizer) -> None:
        stops = sorted(tokenizer.stop_ids)
        self._plain = _PlainTokens(tokenizer, stops)
        self.for_matching = LLTokenizer(TokenizerWrapper(self._plain), eos_token=stops)

    def bytes_of(self, token: int) -> bytes:
        """A model's head may be wider than its tokenizer, and the tokens beyond that are empty."""
        return self._plain.tokens[token] if token < len(self._plain.tokens) else b""


class Constraint:
    """A form's grammar, compiled for one model's tokenizer and chat template."""

    def __init__(
        self, form: AnswerForm, tokenizer: RowTokenizer, vocabulary: Vocabulary | None = None
    ) -> None:
        tokens = (vocabulary or Vocabulary(tokenizer)).for_matching
        learned = tokens.decode_str(tokenizer.answer_ids(_SAMPLE_ANSWER)[:-1].tolist())
        lead, _, trail = learned.partition(_SAMPLE_ANSWER)
        self.form, self.grammar = form, form.grammar(lead, trail)
        matcher = LLMatcher(tokens, self.grammar, log_level=0)
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0]
            raise InputError(f"Answers cannot be constrained ({cause}). Pass --unconstrained.")
        self._start = Guide(matcher, tokens)

    def guide_for(self, question: str) -> Guide | None:
        """A guide at the start of an answer, to be copied. None for a question that is not the form's."""
        return self._start if self.form.applies_to(question) else None


class _PlainTokens:
    """The vocabulary with only its control tokens hidden from patterns.

    llguidance would hide every token in angle brackets, but reasoning and boxes are written with those.
    """

    bos_token_id = None

    def __init__(self, tokenizer: RowTokenizer, stops: Sequence[int]) -> None:
        self._own = LLTokenizer(tokenizer.to_json(), eos_token=list(stops), slices=[])
        self.tokens = [self._own.decode_bytes([token]) for token in range(self._own.vocab_size)]
        self.eos_token_id = stops[0]
        self.special_token_ids = sorted(tokenizer.controls.reserved_ids - {None})

    def __call__(self, text: bytes) -> list[int]:
        return self._own.tokenize_bytes(text)
