"""The callbacks that follow a run: its report, and any tracker that was asked for."""

import importlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from mlx_stable import console
from mlx_stable.config import Options
from mlx_stable.errors import InputError
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.options import Names, split_names
from mlx_stable.reporting import report
from mlx_stable.reporting.pictures import Thumbnails
from mlx_stable.training.callbacks import Callback
from mlx_stable.training.checkpointing.run_folder import REPORT_FILE, RunFolder

_TRACKERS = {"tensorboard": "tensorboardX", "wandb": "wandb"}
_REFRESH_SECONDS = 30
_REFRESH_EVENTS = ("validation", "finished", "verdict", "interrupted", "paused", "diverged")


def import_trackers(report_to: Names | None) -> dict[str, Any]:
    """The library of each tracker."""
    libraries = {}
    for name in split_names(report_to):
        if name not in _TRACKERS:
            raise InputError(f"--report-to is {console.excerpt(name)}. It must be {' or '.join(_TRACKERS)}.")
        try:
            libraries[name] = importlib.import_module(_TRACKERS[name])
        except ImportError as error:
            raise InputError(f"--report-to {name} needs a package: pip install {_TRACKERS[name]}") from error
    return libraries


@contextmanager
def reporting(writer: "ReportWriter | None", options: Options) -> Iterator[list[Callback]]:
    """The log first, so that the others find each line in it. Only rank 0 has a writer."""
    if writer is None:
        yield []
        return
    folder = writer.folder
    callbacks: list[Callback] = [folder.log, writer]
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
        yield callbacks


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
        page = report.page(self.title, lead, rest, self.assessment, self.thumbnails, records)
        try:
            report.write(self.folder.path / REPORT_FILE, page)
        except InputError as error:  # The report is not worth a night's training.
            console.warn(str(error))
        # A long log takes a while to draw, which must stay a sliver of the run.
        self._due = started + max(_REFRESH_SECONDS, 200 * (time.monotonic() - started))
