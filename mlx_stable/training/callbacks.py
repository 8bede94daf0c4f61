"""Tells the user, the log and the callbacks how the run is going."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from mlx_stable import console

Callback = Callable[[dict[str, Any]], object]
"""Gets each line of metrics.jsonl as it is written."""

DATA_BOUND_SHARE = 0.2
"""A run that spends more of its time than this on turning files into pixels is data-bound."""
_LEAST_STEPS, _RECENT_STEPS = 3, 20


@dataclass
class Log:
    """With no callbacks, as in a command that keeps no log, it only prints."""

    callbacks: Sequence[Callback] = ()
    step: int = 0
    _recent: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=_RECENT_STEPS))
    _warned_of_data: bool = False
    _warned_of_groups: bool = False

    @property
    def latest(self) -> dict[str, Any]:
        """The last update's line."""
        return self._recent[-1]

    def record(self, event: str, **details: object) -> None:
        """An event for the log alone. `after_step` keeps it apart from the lines that have a `step`."""
        self._write({"event": event, "after_step": self.step, **details})

    def note(self, event: str, message: str, **details: object) -> None:
        self.record(event, message=message, **details)
        console.note(message)

    def warn(self, event: str, message: str, **details: object) -> None:
        self.record(event, message=message, **details)
        console.warn(message)

    def update(self, metrics: dict[str, Any]) -> str:
        """Log an update. Returns the figures for the progress bar."""
        self.step = metrics["step"]
        self._write(metrics)
        self._recent.append(metrics)
        seconds, on_data, waited, examples = (
            sum(line[key] for line in self._recent)
            for key in ("step_seconds", "data_seconds", "data_wait_seconds", "examples")
        )
        slow = sum(line["data_seconds"] > DATA_BOUND_SHARE * line["step_seconds"] for line in self._recent)
        if slow >= _RECENT_STEPS // 4 and on_data > DATA_BOUND_SHARE * seconds and not self._warned_of_data:
            self._warned_of_data = True
            fix = "Raise --workers" if 2 * waited > on_data else "Scale the photos down once"
            self.warn(
                "data_bound",
                f"Training spends {on_data / seconds:.0%} of its time on reading and preparing data. {fix}, "
                "or run mlx-stable probe with these flags to see why.",
            )
        main = "reward" if "reward" in metrics else "loss"
        if "even_groups" in metrics:
            self._watch_groups()
        return (
            f"{main} {metrics[main]:.4f}  lr {metrics['learning_rate']:.1e}  {examples / seconds:.2f} rows/s"
        )

    def _watch_groups(self) -> None:
        share, reward = (fmean(line[key] for line in self._recent) for key in ("even_groups", "reward"))
        if len(self._recent) >= _LEAST_STEPS and share > 0.5 and not self._warned_of_groups:
            self._warned_of_groups = True
            self.warn(
                "even_groups",
                f"In {share:.0%} of recent groups all the answers got the same reward, so they teach "
                f"nothing. The mean reward is {reward:.2f}. If that is low, raise --group-size, reward "
                "partial success, or train on right answers first. If it is high, these rows are learned.",
            )

    def _write(self, record: dict[str, Any]) -> None:
        for callback in self.callbacks:
            callback(dict(record))
