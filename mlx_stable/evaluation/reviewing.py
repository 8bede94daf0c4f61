"""Makes a session's `Reviewer` from the files beside its adapter, and says what cannot be reviewed."""

import math
from dataclasses import replace

from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.core.ownership import CALIBRATION_FILE, FAMILIAR_FILE
from mlx_stable.evaluation.classifier_file import MISSING, Unusable
from mlx_stable.evaluation.familiarity import LEAST_PHOTOS, Familiarity
from mlx_stable.evaluation.review import Reviewer, ValidationRows, percent, rounded
from mlx_stable.evaluation.trust_files import TrustFiles
from mlx_stable.session.session import Session
from mlx_stable.tasks.base import Task
from mlx_stable.tasks.label import Label

OTHER_QUESTION = (
    "Some rows ask another question than the validation rows did. They get no calibrated_confidence, and "
    "no precision is promised for them."
)
_RESUME = "mlx-stable lora --resume writes it for a finished run"


def reviewer_for(session: Session, task: Task, min_precision: float | None = None) -> Reviewer:
    """`task` is the one that the answers are read by. Refuses a `min_precision` that has no meaning."""
    files = TrustFiles.of(session)
    if min_precision is not None and not (files and isinstance(task, Label)):
        has = f"this adapter's task is {task.name}" if files else "none was given"
        raise InputError(
            f"--min-precision needs an adapter for labels, in its run's folder, and {has}. Leave it out."
        )
    if files is None:
        return Reviewer(task)
    validated = _validation_rows(files, task, is_required=min_precision is not None)
    reviewer = Reviewer(task, validated, session.record.form, _familiarity(files))
    if validated is None or min_precision is None:
        return reviewer
    least_odds = validated.calibration.threshold(min_precision)
    if math.isinf(least_odds):
        events.warn(f"{validated.shortfall(min_precision)} Every answer is marked unsure.")
    else:
        least = rounded(validated.calibration.confidence(least_odds))
        events.note(
            f"For {percent(min_precision)} precision, an answer with a calibrated_confidence under {least} "
            "is marked unsure."
        )
    return replace(reviewer, least_odds=least_odds)


def _validation_rows(files: TrustFiles, task: Task, is_required: bool) -> ValidationRows | None:
    if not isinstance(task, Label):
        return None
    recorded = files.saved.record.task
    found = files.validation_rows()
    if isinstance(found, ValidationRows) and not (recorded and recorded.choices == task.choices):
        found = Unusable("is for other labels than these rows have")
    if isinstance(found, ValidationRows):
        return found
    cause = f"the adapter's {CALIBRATION_FILE} {found.cause}."
    fix = found.fix or f"{_RESUME} that has validation rows."
    if is_required:
        raise InputError(f"--min-precision cannot be kept: {cause} {fix}")
    (events.note if found is MISSING else events.warn)(f"Confidences are not calibrated: {cause} {fix}")
    return None


def _familiarity(files: TrustFiles) -> Familiarity | None:
    if isinstance(found := files.familiarity(), Familiarity):
        return found
    message = f"Unfamiliar photos are not marked: the adapter's {FAMILIAR_FILE} {found.cause}."
    if found is not MISSING:
        events.warn(f"{message} {found.fix or f'{_RESUME}.'}")
    elif files.session.folder.image_recipe(files.session.options):
        events.note(f"{message} A run writes it if {LEAST_PHOTOS} or more of its photos are in the cache.")
    return None
