"""Reads the data once for each adapter, with that adapter's own prompt and image settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from mlx_stable.adapters.record import TrainingRecord
from mlx_stable.compare.candidates import Candidate, listed
from mlx_stable.core import events
from mlx_stable.core.config import Options
from mlx_stable.core.errors import InputError
from mlx_stable.core.options import split_columns
from mlx_stable.core.wording import plural
from mlx_stable.data.history import DataHistory
from mlx_stable.processing.split import Split
from mlx_stable.processing.validate import ValidatedData, validate
from mlx_stable.session.session import Session
from mlx_stable.training.objectives import supervision_of


@dataclass(frozen=True)
class Entry:
    """A candidate, and the data as it reads it."""

    candidate: Candidate
    options: Options
    split: Split
    history: DataHistory

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def record(self) -> TrainingRecord:
        return self.candidate.saved.record


Base = tuple[Session, list[Entry]]
"""A session that has read no weight yet, with the entries that share its model and quantization."""


def prepare(candidates: Sequence[Candidate], given: dict[str, Any]) -> list[Base]:
    """Check every row for every candidate, so that bad data is refused before any model loads."""
    classes, bases = given.get("classes") or _shared_classes(candidates), dict[str, Base]()
    for candidate, own in zip(candidates, _own_options(candidates, given), strict=True):
        opened = Session.as_trained(own, truncates=True)
        # The `classes` of an older adapter would leave out the rows of a new class.
        options = replace(opened.options, classes=classes, all_rows=True)
        session, entries = bases.setdefault(repr(opened.base_identity), (opened, []))
        data = validate(options, session.folder, session.today, "score", supervision_of(options))
        entries.append(Entry(candidate, options, data.splits["train"], data.history))
    splits = {entry.name: entry.split for _, entries in bases.values() for entry in entries}
    if 0 < len(troubled := [name for name, split in splits.items() if split.stats.problems]) < len(splits):
        events.note(f"Some rows have problems only under the settings of {listed(troubled)}.")
    ValidatedData(splits, DataHistory()).require_usable(given.get("skip_bad_rows", False))
    if len(bases) > 1:
        events.note(
            f"These adapters need {plural(len(bases), 'base model')}, counting each quantization. "
            "Each is scored on its own, and they are loaded one at a time."
        )
    return list(bases.values())


def _shared_classes(candidates: Sequence[Candidate]) -> str | None:
    """The classes that any candidate kept. None if one of them kept all."""
    kept = [split_columns(one.saved.record.inherited.get("classes")) for one in candidates]
    return ",".join(dict.fromkeys(name.strip() for own in kept for name in own)) if all(kept) else None


def _own_options(candidates: Sequence[Candidate], given: dict[str, Any]) -> list[dict[str, Any]]:
    """The flags for each candidate. Where some record no prompt, --prompt is for those alone."""
    chosen = [given | {"adapter_path": one.path} for one in candidates]
    records = [one.saved.record for one in candidates]
    has_prompt = [bool(record.columns.get("prompt") or record.usual_prompt.question) for record in records]
    if "prompt" in given and any(has_prompt) and not all(has_prompt):
        without = [one.name for one, has in zip(candidates, has_prompt, strict=True) if not has]
        events.note(f"--prompt is used for {listed(without)}. The others have a prompt of their own.")
        for own in compress(chosen, has_prompt):
            del own["prompt"]
    named = {record.base_model for record in records if record.base_model}
    for candidate, own in zip(candidates, chosen, strict=True):
        if "model_path" in own or candidate.saved.record.base_model:
            continue
        if len(named) != 1:
            raise InputError(f"{candidate.path} does not name its base model. Give it with --model-path.")
        (own["model_path"],) = named
        events.note(f"{candidate.name} does not name its base model, so it gets {own['model_path']} too.")
    return chosen
