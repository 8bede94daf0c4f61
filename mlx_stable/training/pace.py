"""How fast recent updates went, and whether they waited for data."""

from collections import deque
from typing import Any

from mlx_stable.core import events

DATA_BOUND_SHARE = 0.2
"""A run that spends more of its time than this on turning files into pixels is data-bound."""
_RECENT_STEPS = 20


class Pace:
    def __init__(self) -> None:
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_STEPS)
        self._has_warned = False

    def rows_a_second(self, metrics: dict[str, Any]) -> float:
        """Takes an update's metrics, and warns once if the run is data-bound."""
        self._recent.append(metrics)
        seconds, on_data, waited, examples = (
            sum(line[key] for line in self._recent)
            for key in ("step_seconds", "data_seconds", "data_wait_seconds", "examples")
        )
        slow = sum(line["data_seconds"] > DATA_BOUND_SHARE * line["step_seconds"] for line in self._recent)
        if slow >= _RECENT_STEPS // 4 and on_data > DATA_BOUND_SHARE * seconds and not self._has_warned:
            self._has_warned = True
            fix = "Raise --workers" if 2 * waited > on_data else "Scale the photos down once"
            events.warn(
                f"Training spends {on_data / seconds:.0%} of its time on reading and preparing data. {fix}, "
                "or run mlx-stable probe with these flags to see why.",
                "data_bound",
            )
        return examples / seconds
