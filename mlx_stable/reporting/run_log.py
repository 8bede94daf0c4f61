"""Runs training with its listeners: the log, the report, and any trackers and callbacks."""

import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.core.events import Event, LogLine
from mlx_stable.core.options import Names, split_names
from mlx_stable.core.results import TrainResult
from mlx_stable.core.wording import excerpt, install_hint
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.evaluation.evaluate import assess_run
from mlx_stable.evaluation.in_time import ScoringInTime
from mlx_stable.evaluation.trust_files import save_fitted
from mlx_stable.evaluation.verdict import NO_ANSWERS, NO_VALIDATION
from mlx_stable.reporting import final_scores, report, suspects
from mlx_stable.reporting.pictures import Thumbnails
from mlx_stable.session.session import Session
from mlx_stable.tasks.base import Task
from mlx_stable.training.checkpointing.run import open_run
from mlx_stable.training.checkpointing.run_folder import REPORT_FILE, RunFolder
from mlx_stable.training.timing.fitting import fit_to_limit
from mlx_stable.training.trainer import Trainer

Callback = Callable[[dict[str, Any]], object]
"""A callback gets each line of metrics.jsonl as it is written."""

_TRACKERS = {"tensorboard": "tensorboardX", "wandb": "wandb"}
_REFRESH_SECONDS = 30
_REFRESH_EVENTS = ("validation", "finished", "verdict", "interrupted", "paused", "diverged")


def import_trackers(report_to: Names | None) -> dict[str, Any]:
    """Import the library of each tracker in --report-to."""
    libraries = {}
    for name in split_names(report_to):
        if name not in _TRACKERS:
            raise InputError(f"--report-to is {excerpt(name)}. It must be {' or '.join(_TRACKERS)}.")
        try:
            libraries[name] = importlib.import_module(_TRACKERS[name])
        except ImportError as error:
            raise InputError(f"--report-to {name} needs an extra. {install_hint(name)}") from error
    return libraries


def train_and_assess(
    given: dict[str, Any],
    callbacks: Sequence[Callback] = (),
    session: Session | None = None,
    started: float | None = None,
) -> TrainResult:
    """Train, then score the adapter and write the report. `session` may hold an already loaded model.

    `started` is when the command began, from which the estimate of the end and --time-limit count.
    """
    import_trackers(given.get("report_to"))  # A missing package should show before the model loads.
    with open_run(given) as run:
        trainer = Trainer(run, session, started)
        fit_to_limit(trainer)
        trainer.load()
        with logging_run(trainer, callbacks) as writer:
            result, session = trainer.train(), trainer.session
            result["command"] = run.command
            if not (writer and session.options.score_rows):
                return result
            trainer.step.release()
            weights = trainer.divergence.start_weights, trainer.state.adapter_weights()[0]
            limit = trainer.validator.answer_limit if trainer.validator else 0
            deadline, forecast = trainer.timekeeper.deadline, trainer.timekeeper.forecast
            in_time = ScoringInTime(session, trainer.validator, forecast, deadline) if deadline else None
            writer.assessment = found = assess_run(session, trainer.data, *weights, limit, in_time)
            with writer.folder.writing():
                save_fitted(run.path, session, trainer.data, found)
            unjudged = NO_ANSWERS if found.answers else NO_VALIDATION
            message = found.verdict["message"] if found.verdict else unjudged
            message = " ".join([message, *(in_time.omissions if in_time else ())])
            scored = final_scores.for_log(found, trainer.data)
            events.log("verdict", **{**(found.verdict or {}), "message": message}, **scored)
    events.note(f"Report: {run.path / REPORT_FILE}. {suspects.mention(found.audit)}".strip())
    events.note(message)
    return result | {"verdict": found.verdict, "scores": found.scores}


@contextmanager
def logging_run(trainer: Trainer, own_callbacks: Sequence[Callback] = ()) -> Iterator["ReportWriter | None"]:
    """Hands each log line to metrics.jsonl, then to the report, the trackers and the user's callbacks."""
    if (folder := trainer.run.folder) is None:  # Only rank 0 keeps a log.
        yield None
        return
    options, step = trainer.options, trainer.state.progress.step
    thumbnails = Thumbnails(trainer.data.splits)
    writer = ReportWriter(folder, str(options.model_path), trainer.total_steps, thumbnails, trainer.data.task)
    callbacks: list[Callback] = [folder.log, writer]

    def listen(event: Event) -> None:
        nonlocal step
        if isinstance(event, LogLine):
            step = event.details.get("step", step)
            # An event has `after_step`, so that only the lines of updates have a `step`.
            heading = {"event": event.event, "after_step": step} if event.event else {}
            for callback in (*callbacks, *own_callbacks):
                callback(heading | event.details)

    libraries = import_trackers(options.report_to)
    with ExitStack() as stack:
        if library := libraries.get("tensorboard"):
            board = stack.enter_context(closing(library.SummaryWriter(str(folder.path / "tensorboard"))))

            def to_tensorboard(record: dict[str, Any]) -> None:
                step, scalars = _scalars(record)
                for name, value in scalars.items():
                    board.add_scalar(name, value, step)

            callbacks.append(to_tensorboard)
        if library := libraries.get("wandb"):
            try:
                run = library.init(dir=folder.path, name=folder.path.name, config=options.to_json())
            except library.Error as error:
                raise InputError(f"Weights & Biases did not start ({error}). Run `wandb login`.") from error
            stack.callback(run.finish)
            callbacks.append(lambda record: run.log(_scalars(record)[1], step=_scalars(record)[0]))
        with events.listening(listen):
            yield writer


def _scalars(record: dict[str, Any]) -> tuple[int, dict[str, float]]:
    numbers = {name: value for name, value in record.items() if type(value) in (int, float)}
    if "event" not in record:
        return numbers.pop("step"), numbers
    return record["after_step"], {name: v for name, v in numbers.items() if name.startswith("validation_")}


@dataclass
class ReportWriter:
    folder: RunFolder
    title: str
    total_steps: int
    thumbnails: Thumbnails
    task: Task
    assessment: Assessment | None = None
    _due: float = 0.0

    def __call__(self, record: dict[str, Any]) -> None:
        started = time.monotonic()
        if started < self._due and record.get("event") not in _REFRESH_EVENTS:
            return
        records = self.folder.read_log()
        summary = report.run_summary(records, self.total_steps)
        lead = record["message"] if record.get("event") == "verdict" else summary
        rest = "" if lead is summary else summary
        page = report.page(self.title, lead, rest, self.assessment, self.thumbnails, records, self.task)
        try:
            report.write(self.folder.path / REPORT_FILE, page)
        except InputError as error:  # A failed report must not end the run.
            events.warn(str(error))
        # A long log is slow to render, so spend at most 0.5% of the time on refreshes.
        self._due = started + max(_REFRESH_SECONDS, 200 * (time.monotonic() - started))
