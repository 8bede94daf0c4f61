"""The callbacks that follow a run: its report, and any tracker that was asked for."""

import importlib
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from mlx_stable import console
from mlx_stable.diagnostics import report
from mlx_stable.errors import InputError
from mlx_stable.training.job import Job
from mlx_stable.training.reporter import Callback
from mlx_stable.training.run_folder import REPORT_FILE, RunFolder

_TRACKERS = {"tensorboard": "tensorboardX", "wandb": "wandb"}
_REFRESH_SECONDS = 30
_REFRESH_EVENTS = ("validation", "finished", "interrupted", "diverged")


def trackers(report_to: str | None) -> dict[str, Any]:
    """The library of each tracker."""
    libraries = {}
    for name in (report_to or "").replace(",", " ").split():
        if name not in _TRACKERS:
            raise InputError(f"--report-to is {console.excerpt(name)}. It must be {' or '.join(_TRACKERS)}.")
        try:
            libraries[name] = importlib.import_module(_TRACKERS[name])
        except ImportError as error:
            raise InputError(f"--report-to {name} needs a package: pip install {_TRACKERS[name]}") from error
    return libraries


@contextmanager
def watching(own: Sequence[Callback], job: Job, folder: RunFolder) -> Iterator[list[Callback]]:
    callbacks: list[Callback] = [_Refresher(job, folder), *own]
    libraries = trackers(job.options.report_to)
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
                run = library.init(dir=folder.path, name=folder.path.name, config=job.options.to_json())
            except library.Error as error:
                raise InputError(f"Weights & Biases did not start ({error}). Run `wandb login`.") from error
            stack.callback(run.finish)
            callbacks.append(lambda record: run.log(_scalars(record)[1], step=_scalars(record)[0]))
        yield callbacks


def _scalars(record: dict[str, Any]) -> tuple[int, dict[str, float]]:
    numbers = {name: value for name, value in record.items() if type(value) in (int, float)}
    if "event" not in record:
        return numbers.pop("step"), numbers
    return record["after_step"], {name: v for name, v in numbers.items() if name.startswith("validation_")}


class _Refresher:
    def __init__(self, job: Job, folder: RunFolder) -> None:
        self._job, self._folder, self._due = job, folder, 0.0
        self._thumbnails = report.Thumbnails(job.bench.data.examples.get("validation"))

    def __call__(self, record: dict[str, Any]) -> None:
        started = time.monotonic()
        if started < self._due and record.get("event") not in _REFRESH_EVENTS:
            return
        records = self._folder.read_log()
        page = report.page(
            str(self._job.options.model_path),
            report.run_summary(records, self._job.total_steps),
            report.sample_cards(records, self._thumbnails),
            report.run_sections(records),
        )
        try:
            report.write(self._folder.path / REPORT_FILE, page)
        except InputError as error:  # The report is not worth a night's training.
            console.warn(str(error))
        # A long log takes a while to draw, which must stay a sliver of the run.
        self._due = started + max(_REFRESH_SECONDS, 200 * (time.monotonic() - started))
