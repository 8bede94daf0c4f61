"""A whole run: training under its reporters, and then the verdict."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from mlx_stable import console
from mlx_stable.evaluation import after_training
from mlx_stable.exporting import whole_model
from mlx_stable.inference.model import InferenceModel
from mlx_stable.reporting import suspects
from mlx_stable.reporting.callbacks import ReportWriter, import_trackers, reporting
from mlx_stable.reporting.pictures import Thumbnails
from mlx_stable.results import TrainResult
from mlx_stable.training.callbacks import Callback
from mlx_stable.training.checkpointing.run import Run, open_run
from mlx_stable.training.checkpointing.run_folder import REPORT_FILE
from mlx_stable.training.trainer import Trainer


def train_and_assess(
    given: dict[str, Any], callbacks: Sequence[Callback] = (), inference: InferenceModel | None = None
) -> TrainResult:
    """`inference` is the model, if it is loaded already."""
    import_trackers(given.get("report_to"))  # A missing package should show before the model loads.
    with open_run(given) as run:
        trainer = Trainer.of(run, inference)
        run.write_model = partial(whole_model.write, trainer.inference, trainer.options, run.path)
        trainer.load(run)
        with reporting(writer := report_writer(trainer, run), trainer.options) as reporters:
            result = trainer.train(run, [*reporters, *callbacks] if run.group.is_leader else [])
            if not (writer and trainer.options.score_rows):
                return result
            writer.assessment = found = after_training.assess(trainer, run)
            message = after_training.closing_words(found)
            trainer.log.record("verdict", **{**(found.verdict or {}), "message": message})
    console.note(f"Report: {run.path / REPORT_FILE}. {suspects.mention(found.audit)}".strip())
    console.note(message)
    return result | {"verdict": found.verdict, "scores": found.scores}


def report_writer(trainer: Trainer, run: Run) -> ReportWriter | None:
    title, thumbnails = str(trainer.options.model_path), Thumbnails(trainer.data.splits)
    return ReportWriter(run.folder, title, trainer.total_steps, thumbnails) if run.folder else None
