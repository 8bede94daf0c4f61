"""Rounds a batch's sizes up to a few values, since a compiled step needs a trace for each shape."""

from dataclasses import dataclass

FINEST = 8
_LEAST_STEP, _LEAST_TARGET_STEP = 8, 32


@dataclass(frozen=True)
class Buckets:
    """No size is rounded past the run's largest, which the memory plan has room for."""

    per_doubling: int
    """How many sizes lie between one size and its double. Padding adds at most the inverse of this."""
    longest_row: int
    longest_prefix: int = 0
    longest_after_prefix: int = 0

    def width(self, longest: int, is_frozen: bool) -> int:
        """The grid's width is coarser than its count of tokens, since only attention pays for it."""
        most = self.longest_after_prefix if is_frozen else self.longest_row
        return max(min(_round_up(longest, max(self.per_doubling // 2, 1)), most), longest)

    def prefix(self, longest: int) -> int:
        return max(min(_round_up(longest, max(self.per_doubling // 2, 1)), self.longest_prefix), longest)

    def tokens(self, count: int) -> int:
        return _round_up(count, self.per_doubling)

    def targets(self, count: int) -> int:
        return _round_up(count, max(self.per_doubling // 2, 1), _LEAST_TARGET_STEP)


def _round_up(size: int, per_doubling: int, least_step: int = _LEAST_STEP) -> int:
    step = max((1 << size.bit_length()) // (2 * per_doubling), least_step)
    return -(-size // step) * step
