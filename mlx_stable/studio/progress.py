"""A run's state, curve, time left and verdict, from its log and from what its command printed."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from mlx_stable.core.wording import duration, printable
from mlx_stable.reporting import scores
from mlx_stable.studio.grid import Json
from mlx_stable.studio.runs import PRINTED_FILE, Run, spelled
from mlx_stable.training.checkpointing.run_folder import RunFolder

Record = Mapping[str, Any]

_MOST_POINTS = 300
_TAIL_BYTES = 8000


def table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> Json:
    return {"header": list(map(str, header)), "rows": [list(map(str, row)) for row in rows]}


def scores_table(by_side: Mapping[str, Mapping[str, Any]]) -> Json | None:
    """The first table that `eval` prints."""
    found = scores.tables(by_side, "adapter") if "adapter" in by_side else []
    return table(found[0].header, found[0].rows) if found else None


def describe(run: Run) -> Json:
    is_live = run.is_live  # First, so that a run that ends meanwhile is not taken for a killed one.
    log, result, printed = RunFolder(run.path).read_log(), run.result, _tail(run)
    step = next((line["step"] for line in reversed(log) if "step" in line and "event" not in line), 0)
    estimate, verdict = _last(log, "estimate"), _last(log, "verdict")
    steps = result.get("steps") or estimate.get("end_step")
    if is_live:
        status, message = _while_live(run, log, step, steps)
    else:
        status, message = _afterwards(run, result, step, printed)
    left = _seconds_left(estimate) if status in ("training", "scoring") else None
    return {
        "name": run.name,
        "path": str(run.path),
        "command": spelled(run.arguments),
        "started": run.launch.started,
        "photos": run.launch.photos,
        "status": status,
        "is_live": is_live,
        "message": message,
        "step": step,
        "steps": steps,
        "seconds_left": left,
        "time_left": None if left is None else _in_words(left, bool(estimate.get("is_upper_bound"))),
        "curve": {
            "train": _series(log, "step", "loss"),
            "validation": _series(log, "after_step", "validation_loss"),
        },
        "verdict": {"learned": verdict.get("learned"), "message": verdict["message"]} if verdict else None,
        "scores": scores_table(result.get("scores") or {}),
        "log": printed,
        "can_stop": is_live and not run.launch.is_stopped,
        "can_resume": status in ("stopped", "failed"),
        "has_adapter": run.has_adapter,
    }


def _while_live(run: Run, log: Sequence[Record], step: int, steps: int | None) -> tuple[str, str]:
    if run.launch.is_stopped:
        return "stopping", "Saving, so that the run can be resumed."
    if _last(log, "finished"):
        return "scoring", "Scoring the adapter on the photos that were held out."
    if not step or log[-1].get("event") == "interrupted":
        return "starting", "Checking the photos and loading the model."
    return "training", f"Update {step:,} of {steps:,}." if steps else f"Update {step:,}."


def _afterwards(run: Run, result: Record, step: int, printed: str) -> tuple[str, str]:
    if "steps" in result:
        return "finished", f"Finished at update {result['steps']:,}."
    where = f"at update {step:,}" if step else "before its first update"
    error = str(result.get("error", ""))
    if run.launch.is_stopped or error.startswith("Stopped by SIG"):
        return "stopped", f"Stopped {where}. Resume goes on with the answers that the run began with."
    if error:
        return "failed", error
    if "Traceback (most recent call last)" in printed:
        return "failed", f"The run crashed {where}: {printed.splitlines()[-1]} Its log has the details."
    return "stopped", (
        f"The run was ended {where}, perhaps by a restart or for lack of memory. "
        "Resume goes on from its last checkpoint."
    )


def _last(log: Sequence[Record], event: str) -> Record:
    return next((line for line in reversed(log) if line.get("event") == event), {})


def _seconds_left(estimate: Record) -> float | None:
    if not estimate:
        return None
    return max((datetime.fromisoformat(estimate["ends_at"]) - datetime.now(UTC)).total_seconds(), 0.0)


def _in_words(seconds: float, is_upper_bound: bool) -> str:
    if seconds < 120:
        return "under a minute" if seconds < 60 else "under 2 min"
    return f"{'up to' if is_upper_bound else 'about'} {duration(seconds)}"


def _series(log: Sequence[Record], place: str, name: str) -> list[list[float]]:
    """A long curve is shown by the means of its stretches, each at its last step."""
    points = [(line[place], line[name]) for line in log if place in line and line.get(name) is not None]
    width = math.ceil(len(points) / _MOST_POINTS) or 1
    stretches = (points[start : start + width] for start in range(0, len(points), width))
    return [[own[-1][0], sum(value for _, value in own) / len(own)] for own in stretches]


def _tail(run: Run) -> str:
    with suppress(OSError), (run.path / PRINTED_FILE).open("rb") as file:
        start = file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        lines = file.read().decode(errors="replace").splitlines()
        return "\n".join(map(printable, lines[1:] if start else lines))
    return ""
