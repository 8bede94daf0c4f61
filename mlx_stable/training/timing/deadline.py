"""--time-limit as a moment on the clock, and the room that is kept before it."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from mlx_stable.core import clock

_CLOSING_SECONDS = 5.0
"""For what the clock misses: Python's start and exit, and the report."""
_MARGIN_SHARE, _MOST_MARGIN_SECONDS = 0.03, 120.0


@dataclass(frozen=True)
class Deadline:
    text: str
    """The limit as the user wrote it."""
    seconds: float
    started: float

    @classmethod
    def after(cls, text: str, started: float) -> "Deadline":
        return cls(text, clock.limit_seconds(text), started)

    def __str__(self) -> str:
        return f"--time-limit {self.text}"

    @property
    def seconds_left(self) -> float:
        """The time in which work can still be done."""
        return self.started + self.seconds - _CLOSING_SECONDS - clock.now()

    @property
    def seconds_to_plan(self) -> float:
        """The time left, less a margin for rates that turn out wrong."""
        return self.seconds_left - min(_MARGIN_SHARE * self.seconds, _MOST_MARGIN_SECONDS)


def most_that_fit(most: int, cost: Callable[[int], float], seconds: float) -> int:
    """The largest count up to `most` whose cost is within `seconds`, or else 0. The cost must not fall."""
    return bisect_left(range(1, most + 1), True, key=lambda count: cost(count) > seconds)
