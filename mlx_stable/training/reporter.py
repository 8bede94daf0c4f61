"""Tells the user and the log how the run is going."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from mlx_stable import console
from mlx_stable.models.precision import device_name, on_cpu
from mlx_stable.training.host import WATCHDOG_ADVICE
from mlx_stable.training.job import Job
from mlx_stable.training.state import State

Callback = Callable[[dict[str, Any]], None]
"""Gets each line of metrics.jsonl as it is written."""

DATA_BOUND_SHARE = 0.2
"""A run that spends more of its time than this on turning files into pixels is data-bound."""
_RECENT_STEPS = 20
_PLAIN_LINES = 50
"""Progress lines for a whole run, when the output is a file and not a terminal."""


class Reporter:
    def __init__(self, job: Job, state: State, callbacks: list[Callback]) -> None:
        self._job, self._state, self._callbacks = job, state, callbacks
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_STEPS)
        self._warned_of_waiting = False
        columns = (
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(
            *columns, console=console.stderr, disable=not console.stderr.is_terminal, redirect_stdout=False
        )
        self._task = self._bar.add_task("", total=job.total_steps, completed=state.progress.step)

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        job, plan = self._job, self._job.plan
        weights, rows = self._state.parameters.weights.size, console.plural(len(job.order.rows), "row")
        batch = f"batch size {plan.batch_size}" + " with gradient checkpointing" * plan.recompute
        devices = f"{job.ranks.size} x " * (job.ranks.size > 1) + device_name()
        console.note(
            f"Training {weights:,} weights on {rows}: {console.plural(job.total_steps, 'update')}, {batch}, "
            f"{job.model.precision.dtype_name} on {devices}, "
            f"up to about {console.gigabytes(plan.estimated_bytes)}."
        )
        if sys.platform == "darwin" and not on_cpu():
            console.note(WATCHDOG_ADVICE)
        with self._bar:
            yield

    def record(self, event: str, **details: object) -> None:
        """An event for the log alone. `after_step` keeps it apart from the lines that have a `step`."""
        self._log({"event": event, "after_step": self._state.progress.step, **details})

    def _log(self, record: dict[str, Any]) -> None:
        for callback in self._callbacks:
            callback(dict(record))

    def event(self, event: str, message: str, **details: object) -> None:
        self.record(event, message=message, **details)
        (console.note if event == "loss_scale" else console.warn)(message)

    def step(self, metrics: dict[str, Any]) -> None:
        self._log(metrics)
        self._recent.append(metrics)
        step, total = metrics["step"], self._job.total_steps
        seconds, on_data, waited, examples = (
            sum(line[key] for line in self._recent)
            for key in ("step_seconds", "data_seconds", "data_wait_seconds", "examples")
        )
        left = console.duration((total - step) * seconds / len(self._recent))
        status = f"loss {metrics['loss']:.4f}  lr {metrics['learning_rate']:.1e}  "
        status += f"{examples / seconds:.2f} rows/s  {left} left"
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable and (step in (1, total) or step % max(total // _PLAIN_LINES, 1) == 0):
            console.note(f"step {step}/{total}  {status}")
        slow = sum(line["data_seconds"] > DATA_BOUND_SHARE * line["step_seconds"] for line in self._recent)
        is_habit = slow >= min(_RECENT_STEPS // 4, max(total, 2))
        if is_habit and on_data > DATA_BOUND_SHARE * seconds and not self._warned_of_waiting:
            self._warned_of_waiting = True
            fix = "Raise --workers" if 2 * waited > on_data else "Scale the photos down once"
            message = (
                f"Training spends {on_data / seconds:.0%} of its time on reading and preparing data. {fix}, "
                "or run mlx-stable probe with these flags to see why."
            )
            self.event("data_bound", message)
