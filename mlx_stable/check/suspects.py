"""`check --suspects`: audits each split by its images' features, without loading the decoder."""

from pathlib import Path

from mlx_stable.core import events, host, ownership
from mlx_stable.core.config import Options
from mlx_stable.core.errors import InputError
from mlx_stable.evaluation.audit import Audit, audit
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing import pooling
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.reporting import report
from mlx_stable.reporting.pictures import Thumbnails
from mlx_stable.session.session import Session


def page_path(options: Options) -> Path:
    path = Path(options.preview or "").expanduser() / "suspects.html"
    ownership.require_replaceable([path], "folder with --preview")
    return path


def find(options: Options, folder: ModelFolder, data: ValidatedData, path: Path) -> Audit:
    if folder.image_recipe(options) is None:
        raise InputError(
            "--suspects needs a vision-language model of a family in docs/models.md. Choose one."
        )
    session = Session(options, folder)
    session.model.weights.keep(session.model.visual_modules)
    loaders = {role: session.loader(split) for role, split in data.splits.items()}
    if any(len(split.stats.rows) > pooling.MOST_ROWS for split in data.splits.values()):
        events.note(f"Looking at {pooling.MOST_ROWS:,} evenly spaced rows a split. --split chooses others.")
    with host.staying_awake():
        found = audit(data.task, loaders, only_cached=False)
    report.write(path, report.audit_page(found, Thumbnails(data.splits)))
    return found
