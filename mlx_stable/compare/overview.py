"""`compare` without data: the settings that differ, and the scores that each run recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlx_stable.compare import settings
from mlx_stable.compare.candidates import Candidate, listed
from mlx_stable.core import events, storage
from mlx_stable.evaluation.verdict import score_name
from mlx_stable.reporting import final_scores
from mlx_stable.reporting.scores import Table
from mlx_stable.training.checkpointing.run_folder import RunFolder


@dataclass(frozen=True)
class Recorded:
    """What a run measured of the weights that it saved. Other tools' adapters have none of this."""

    scores: Mapping[str, float] = field(default_factory=dict)
    rows: int | None = None
    rows_digest: str | None = None
    traces: frozenset[str] = frozenset()
    """Hashes of the validation rows from other files. Runs that share one were validated on the same rows."""
    loss_basis: str = ""
    """Losses can be compared only where this is equal: it covers the tokens and the objective."""
    step: int | None = None
    is_finished: bool = True

    def has_rows_of(self, other: "Recorded") -> bool:
        if self.rows_digest and other.rows_digest:
            return self.rows_digest == other.rows_digest
        return self.rows == other.rows and bool(self.traces & other.traces)


def recorded(candidate: Candidate) -> Recorded:
    if not (run := candidate.run):
        return Recorded()
    log, step = RunFolder(candidate.run_path).read_log(), candidate.checkpoint_step
    validations = [line for line in log if line.get("event") == "validation"]
    own = [line for line in validations if (line["after_step"] == step if step else line.get("is_best"))]
    # A trial that a sweep paused before its first validation was measured only by the sweep.
    last = own[-1] if own else candidate.trial
    scores = {name: v for name, v in last.items() if name.startswith("validation_") and v is not None}
    ending: Mapping[str, Any] = next(
        (line for line in reversed(log) if line.get("event") in (None, "finished")), {}
    )
    final = final_scores.from_log(log) if step in (None, ending.get("adapter_step")) else None
    fingerprints, history = run.get("fingerprints", {}), candidate.saved.record.data_history
    traces = [fingerprints.get("validation"), history.to_json()["held_out"] if history else None]
    objective = [run.get("options", {}).get(name) for name in ("objective", "beta")]
    return Recorded(
        {**(final.scores if final else {}), **scores},
        final.rows if final else run.get("rows", {}).get("validation"),
        final.rows_digest if final else None,
        frozenset(filter(None, traces)),
        storage.digest_values(fingerprints.get("validation"), objective),
        step or ending.get("adapter_step") or last.get("after_step", last.get("steps")),
        bool(step or ending.get("event") or not log),
    )


def publish(candidates: Sequence[Candidate]) -> dict[str, object]:
    """Print the tables, and return what --json prints."""
    differing, records = settings.differing(candidates), list(map(recorded, candidates))
    row_sets = _row_sets(records)
    show(settings.table(candidates, differing), or_else="No recorded setting differs.")
    show(_scores_table(candidates, records, row_sets))
    message = " ".join(_remarks(candidates, records, row_sets))
    events.say(f"\n{message}")
    runs = [
        {"name": one.name, "path": one.path, "settings": own, "scores": record.scores}
        | {"scored_rows": record.rows if record.scores else None, "row_set": number}
        for one, own, record, number in zip(candidates, differing, records, row_sets, strict=True)
    ]
    same_rows = False if len(set(row_sets) - {None}) > 1 else None if None in row_sets else True
    return {"runs": runs, "same_rows": same_rows, "message": message}


def show(table: Table, or_else: str = "") -> None:
    if table.rows:
        events.say(f"\n{table.title}")
        events.table(table.header, table.rows)
    elif or_else:
        events.say(f"\n{or_else}")


def figure(name: str, value: object) -> str:
    if not isinstance(value, int | float):
        return "-"
    return f"{value:.4f}" if name.endswith(("loss", "margin", "error", "reward", "kl")) else f"{value:.1%}"


def _row_sets(records: Sequence[Recorded]) -> list[int | None]:
    """A number for each record, from 1, which is equal where the scores were on the same rows."""
    sets = list[list[Recorded]]()

    def number(record: Recorded) -> int:
        for place, members in enumerate(sets, 1):
            if all(map(record.has_rows_of, members)):
                members.append(record)
                return place
        sets.append([record])
        return len(sets)

    return [number(record) if record.scores else None for record in records]


def _scores_table(
    candidates: Sequence[Candidate], records: Sequence[Recorded], row_sets: Sequence[int | None]
) -> Table:
    names = dict.fromkeys(name for record in records for name in record.scores)
    lines = {score_name(name): [figure(name, one.scores.get(name)) for one in records] for name in names}
    if lines:
        lines["from step"] = [f"{one.step:,}" if one.step else "-" for one in records]
        has_several = len(set(row_sets) - {None}) > 1
        lines["rows"] = [
            f"{one.rows or 0:,}" + (f" (set {number})" if has_several else "") if number else "-"
            for one, number in zip(records, row_sets, strict=True)
        ]
    return settings.side_by_side("Scores that each run recorded", candidates, lines)


def _remarks(
    candidates: Sequence[Candidate], records: Sequence[Recorded], row_sets: Sequence[int | None]
) -> list[str]:
    pairs, remarks = list(zip(candidates, records, strict=True)), []
    scored = [record for record in records if record.scores]
    if len(set(row_sets) - {None}) > 1:
        is_sure = all(one.rows_digest for one in scored) or len({one.rows for one in scored}) > 1
        doubt = "" if is_sure else ", or on rows that were asked in another way"
        remarks.append(f"These scores were on different rows{doubt}, so they do not say which is better.")
    elif len(scored) > 1:
        remarks.append("These scores were on the same rows.")
        if len({one.loss_basis for one in scored if "validation_loss" in one.scores}) > 1:
            remarks.append("The losses cannot be compared, since the tokens or the objectives differ.")
    if unscored := [one.name for one, record in pairs if not record.scores]:
        remarks.append(f"No scores are recorded for {listed(unscored)}.")
    if unfinished := [one.name for one, record in pairs if not record.is_finished]:
        remarks.append(f"Training has not finished for {listed(unfinished)}.")
    return [*remarks, "To learn which to ship, add --dataset, which scores them all on the same unseen rows."]
