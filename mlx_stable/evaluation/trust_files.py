"""Fits the calibration and the familiar photos at the end of a run, and reads them back for answering."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlx_stable.adapters.base import SavedWeights
from mlx_stable.adapters.full_weights import SavedModel
from mlx_stable.adapters.inherit import open_saved
from mlx_stable.core import storage
from mlx_stable.core.ownership import CALIBRATION_FILE, FAMILIAR_FILE
from mlx_stable.evaluation import calibration, classifier_file, familiarity
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.evaluation.calibration import Calibration
from mlx_stable.evaluation.classifier_file import Unusable
from mlx_stable.evaluation.familiarity import Familiarity
from mlx_stable.evaluation.review import ValidationRows
from mlx_stable.processing.split import Split
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.session.session import Session
from mlx_stable.tasks.label import Label

_OTHER_WEIGHTS = Unusable("is for the weights as they were before further training")
_QUANTIZED = Unusable("is for the model as it was trained", "Leave out --quantize.")


def save_fitted(folder: Path, session: Session, data: ValidatedData, found: Assessment) -> None:
    """Write all that a run fits beside its adapter. The adapter that was assessed must be in `folder`."""
    features = classifier_file.features_id(session)
    if found.audit.classifier:
        classifier_file.save(folder, found.audit.classifier, features)
    if validated := _validation_rows(data, found):
        fitted = validated.calibration
        classifier_file.write(
            folder / CALIBRATION_FILE,
            features,
            {"odds": fitted.odds, "is_right": fitted.is_right, "groups": validated.groups},
            weights=storage.digest_files([open_saved(folder).path]),
            slope=fitted.slope,
            bias=fitted.bias,
            question=validated.question,
            unscored=validated.unscored,
        )
    if known := _familiar_photos(session, data.splits["train"], found):
        arrays = {"codes": known.codes, "centre": known.centre, "step": known.step, "spread": known.spread}
        classifier_file.write(folder / FAMILIAR_FILE, features, arrays, limit=known.limit)


@dataclass(frozen=True)
class TrustFiles:
    """The files beside the weights that a session answers with."""

    session: Session
    saved: SavedWeights
    features: str

    @classmethod
    def of(cls, session: Session) -> "TrustFiles | None":
        if session.saved:
            return cls(session, session.saved, classifier_file.features_id(session))
        if tuned := SavedModel.find(session.folder.path):  # Its run knew the features by the base model.
            return cls(session, tuned, classifier_file.features_id(session, tuned.record.base_fingerprint))
        return None

    def validation_rows(self) -> ValidationRows | Unusable:
        def build(saved: Mapping[str, Any]) -> ValidationRows | Unusable:
            if saved["weights"] != storage.digest_files([self.saved.path]):
                return _OTHER_WEIGHTS
            if self.session.options.quantize and not self.saved.record.base_quantization:
                return _QUANTIZED
            fitted = Calibration(saved["odds"], saved["is_right"], saved["slope"], saved["bias"])
            return ValidationRows(fitted, saved["groups"], saved["question"], saved["unscored"])

        return classifier_file.read(self.saved.path.with_name(CALIBRATION_FILE), self.features, build)

    def familiarity(self) -> Familiarity | Unusable:
        def build(saved: Mapping[str, Any]) -> Familiarity:
            return Familiarity(*(saved[name] for name in ("codes", "centre", "step", "spread", "limit")))

        return classifier_file.read(self.saved.path.with_name(FAMILIAR_FILE), self.features, build)


def _validation_rows(data: ValidatedData, found: Assessment) -> ValidationRows | None:
    """Calibrate on independent evidence: one row of each photo, and none that was trained on."""
    task, held_out = data.task, data.splits.get("validation")
    if not (isinstance(task, Label) and held_out):
        return None
    stats = held_out.stats
    unseen = stats.rows[~data.history.was_seen(stats.keys)]
    group_of = dict(zip(unseen["index"].tolist(), unseen["group"].tolist(), strict=True))
    answered = [row for row in found.answers.get("adapter", ()) if row.index in group_of]
    by_group = {group_of[row.index]: row for row in answered if row.expected and row.probabilities}
    if not (rows := list(by_group.values())):
        return None
    odds = np.array([calibration.log_odds(task, row) for row in rows])
    is_right = np.array([task.is_right(replace(row, probabilities={})) for row in rows])
    questions = {row.question.strip() for row in answered}
    return ValidationRows(
        calibration.fit(odds, is_right),
        np.array(list(by_group), np.uint64),
        questions.pop() if len(questions) == 1 else None,
        len(set(group_of.values()) - {group_of[row.index] for row in answered}),
    )


def _familiar_photos(session: Session, train: Split, found: Assessment) -> Familiarity | None:
    """The photos of any starting adapter stay familiar, since a later run may train on new ones alone."""
    by_index = found.audit.vectors.get("train", {})
    rows = train.stats.rows[np.isin(train.stats.rows["index"], list(by_index))]
    vectors = [by_index[index] for index in varied_rows(rows, familiarity.MOST_PHOTOS)]
    files = TrustFiles.of(session) if session.saved else None
    if vectors and files and isinstance(earlier := files.familiarity(), Familiarity):
        vectors += list(earlier.vectors)
    return familiarity.fit(np.stack(vectors)) if vectors else None


def varied_rows(rows: np.ndarray, count: int) -> list[int]:
    """At most `count` rows with different photos. Answers take turns, so that a rare class has its part."""
    rows = np.random.default_rng(0).permutation(rows[np.unique(rows["group"], return_index=True)[1]])
    by_answer = np.argsort(rows["answer"], kind="stable")
    answers = rows["answer"][by_answer]
    turns = np.empty(len(rows), int)
    turns[by_answer] = np.arange(len(rows)) - np.searchsorted(answers, answers)
    return sorted(rows["index"][np.argsort(turns, kind="stable")[:count]].tolist())
