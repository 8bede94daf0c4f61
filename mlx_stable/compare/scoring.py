"""Has every adapter answer the same rows, with each base model loaded once."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_stable.compare import rows as shared_rows
from mlx_stable.compare.candidates import Candidate
from mlx_stable.compare.entries import Entry, prepare
from mlx_stable.compare.rows import SharedRows
from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import plural
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.evaluation.verdict import tallies
from mlx_stable.processing.answer_key import fit_task, sample_answers
from mlx_stable.processing.split import Split
from mlx_stable.session.session import Session
from mlx_stable.tasks import TASKS
from mlx_stable.tasks.base import Answer, Scores, Task


@dataclass(frozen=True, eq=False)
class Side:
    """One adapter's answers to the shared rows."""

    candidate: Candidate
    task: Task
    """The adapter's task, with the data's other classes added so that their rows can be scored."""
    answers: list[Answer]
    untaught: frozenset[str] = frozenset()
    """The data's classes that the adapter was not trained on."""
    has_history: bool = True

    @property
    def name(self) -> str:
        return self.candidate.name

    @cached_property
    def tallies(self) -> np.ndarray:
        return tallies(self.task, self.answers)

    @cached_property
    def score(self) -> float:
        return self.task.overall(self.answers)

    @cached_property
    def scores(self) -> Scores:
        return self.task.scores(self.answers)


@dataclass(frozen=True)
class Contest:
    sides: list[Side]
    """In the order in which the user named them."""
    task: Task
    """The task as fitted to the data."""
    rows: SharedRows
    split: Split
    """The shared rows, as the first side reads them."""


def score(candidates: Sequence[Candidate], given: dict[str, Any]) -> Contest:
    bases = prepare(candidates, given)
    by_name = {entry.name: entry for _, own in bases for entry in own}
    entries = [by_name[one.name] for one in candidates]
    rows, task = shared_rows.choose(entries), _task_of_the_data(entries)
    count = plural(len(rows.indices), "row")
    events.note(f"Scoring {len(entries)} adapters on {count}. The task is {task.name}.")
    sides = dict[str, Side]()
    while bases:
        session, own = bases.pop(0)
        sides |= {entry.name: _answer(session, entry, task, rows.indices) for entry in own}
        del session  # Two base models may not fit in memory together.
        gc.collect()
        mx.clear_cache()
    return _on_answered_rows([sides[one.name] for one in candidates], task, rows, entries[0].split)


def _task_of_the_data(entries: Sequence[Entry]) -> Task:
    """The data's own classes, under the adapters' kind of task if that suits the data.

    Most rows may be of a new class, so a kind that all the adapters share needs to suit only one row.
    """
    split, asked = entries[0].split, entries[0].options.task
    recorded, sample = [entry.record.task for entry in entries if entry.record.task], sample_answers(split)
    least = 1 if len({task.name for task in recorded}) == 1 else len(sample) / 2
    suited = {task.name for task in recorded if sum(map(task.can_score, sample)) >= least}
    kind = next((name for name in TASKS if name in suited), asked) if asked == "auto" else asked
    return fit_task(split, kind, is_training=False)


def _answer(session: Session, entry: Entry, of_data: Task, indices: list[int]) -> Side:
    """An adapter chooses among its own labels, as it would in `predict`."""
    task, record = entry.record.task, entry.record
    if task is None or task.name != of_data.name:
        task = fit_task(entry.split, of_data.name, is_training=False)
    split, found = shared_rows.only(entry.split, indices), Assessment(task)
    limit = (
        entry.options.max_new_tokens or record.answer_limit or record.limit_for(split.stats.longest_answer)
    )
    session.attach(replace(entry.options, max_new_tokens=limit), session.today)
    loader, by_length = session.loader(split), split.stats.by_length()
    with session.planned_for(split):
        session.check_precision(lambda: [loader.load(by_length[:1])])
        session.memory.encode_first([(loader, by_length)])
        found.ask(entry.name, session, split, indices, limit)
    known = set(map(of_data.key, task.classes))
    untaught = [name for name in of_data.classes if of_data.key(name) not in known]
    widened = replace(task, classes=(*task.classes, *untaught))
    answers = found.answers[entry.name]
    return Side(entry.candidate, widened, answers, frozenset(untaught), entry.history.is_complete)


def _on_answered_rows(sides: list[Side], task: Task, rows: SharedRows, split: Split) -> Contest:
    """Leaves out, for all sides, a row that one of them could not be scored on."""
    scored = [{row.index for row in side.answers if row.expected is not None} for side in sides]
    if not (kept := set.intersection(*scored)):
        raise InputError("No row could be answered by every adapter. Look at them with mlx-stable check.")
    if lost := len(rows.indices) - len(kept):
        events.warn(f"{plural(lost, 'row')} could not be answered by every adapter, and will not count.")
        rows = replace(rows, indices=sorted(kept), unusable=rows.unusable + lost)
    sides = [replace(side, answers=[row for row in side.answers if row.index in kept]) for side in sides]
    return Contest(sides, task, rows, shared_rows.only(split, rows.indices))
