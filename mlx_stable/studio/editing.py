"""What a person can do to the answers and to the goal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import excerpt, plural
from mlx_stable.data.label_sets import NO_LABEL
from mlx_stable.studio.answer_file import AnswerFile
from mlx_stable.studio.entries import CONFIRMED, DATA, EDITED, EMPTY, PERSON, SKIPPED, Entry
from mlx_stable.studio.errors import BadValue, Conflict, NotFound
from mlx_stable.studio.fields import Field
from mlx_stable.studio.goal import Goal, checked_fields, checked_names, require_learnable, tidy
from mlx_stable.studio.history import History, Step
from mlx_stable.studio.kinds import KINDS, Kind, SeveralLabels, kind_of

Action = Literal["confirm", "edit", "accept", "skip", "reopen"]
_DONE = {
    "confirm": "Confirmed",
    "edit": "Edited",
    "accept": "Accepted",
    "skip": "Skipped",
    "reopen": "Reopened",
}


@dataclass(frozen=True)
class Change:
    id: str
    revision: int
    answer: Any = None


@dataclass(frozen=True)
class GoalChange:
    kind: str
    classes: list[str] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    prompt: str = ""
    renamed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    photos: Sequence[str]
    message: str


class Editor:
    def __init__(self, answers: AnswerFile) -> None:
        self._answers = answers
        self.history = History(answers.path.parent)
        self._turn = max((entry.turn for entry in answers.everything().values()), default=0)

    @property
    def can_change_kind(self) -> bool:
        found = self._answers.everything().values()
        return not any(entry.source == PERSON and entry.answer is not None for entry in found)

    def apply(self, action: Action, changes: Sequence[Change]) -> Outcome:
        """Make all the changes as one step, or none of them."""
        answers = self._answers
        with answers.lock:
            answers.take_outside_changes()
            kind = answers.require_kind()
            self._require_current(changes)
            self._turn += 1
            after = {}
            for change in changes:
                try:
                    entry = _changed(action, answers[change.id], change.answer, kind)
                except BadValue as error:
                    where = f"In {answers.photos[change.id].name}, " if changes[1:] else ""
                    raise BadValue(f"{where}{error}", error.field) from error
                if entry and entry != answers[change.id]:
                    after[change.id] = replace(entry, turn=self._turn)
            what = answers.photos[next(iter(after))].name if len(after) == 1 else plural(len(after), "photo")
            title = f"{_DONE[action]} {what}"
            if after:
                before = {key: answers[key] for key in after}
                answers.put(after)
                self.history.add(Step(title, before, after))
            message = f"{title}." if after else "Nothing has changed."
            waiting = sum(answers[one.id].status not in (CONFIRMED, SKIPPED) for one in changes)
            if action == "accept" and waiting:
                message += f" {plural(waiting, 'photo')} had no answer yet. Give one, or skip the photo."
        return Outcome([change.id for change in changes], message)

    def undo(self) -> Outcome:
        with self._answers.lock:
            if (step := self.history.to_undo) is None:
                raise Conflict("There is nothing to undo.")
            return self._restore(step.before, -1, f"Undid: {step.title}.")

    def redo(self) -> Outcome:
        with self._answers.lock:
            if (step := self.history.to_redo) is None:
                raise Conflict("There is nothing to redo.")
            return self._restore(step.after, 1, f"Redid: {step.title}.")

    def _restore(self, entries: Mapping[str, Entry], steps: int, message: str) -> Outcome:
        present = {key: entry for key, entry in entries.items() if key in self._answers.photos}
        self._answers.take_outside_changes()
        self._answers.put(present)
        self.history.move(steps)
        return Outcome(list(present), message)

    def _require_current(self, changes: Sequence[Change]) -> None:
        if any(change.id not in self._answers.photos for change in changes):
            raise NotFound("This photo is not in the data any more. Reload the page.")
        if stale := [one.id for one in changes if one.revision != self._answers.revisions[one.id]]:
            raise Conflict(
                f"{self._answers.photos[stale[0]].name} was changed elsewhere, perhaps in another tab, so "
                "nothing was saved. Look at its present answer, and try again.",
                stale,
            )

    def set_goal(self, change: GoalChange) -> None:
        answers = self._answers
        with answers.lock:
            answers.take_outside_changes()
            old = answers.kind.goal if answers.kind else Goal(change.kind)
            goal = _checked(change, old)
            if answers.kind and goal == old:
                return
            if goal.kind != old.kind and not self.can_change_kind:
                raise Conflict(
                    "You have given answers of another kind, which would be lost. To teach something else, "
                    "start the studio again with a new --output-path."
                )
            renamed = {before: tidy(after) for before, after in change.renamed.items() if tidy(after)}
            kept = self._carried_over(old, kind_of(goal), renamed) if goal.kind == old.kind else {}
            answers.replace_all(goal, kept)
            # Undo would bring back answers in the old names. More classes, or another prompt, do no harm.
            if (
                (goal.kind, goal.fields) != (old.kind, old.fields)
                or set(old.classes) - set(goal.classes)
                or renamed
            ):
                self.history.clear()

    def _carried_over(self, old: Goal, kind: Kind, renamed: Mapping[str, str]) -> dict[str, Entry]:
        """The entries under the new goal. Suggestions are dropped, to be made again."""
        kept, lost = {}, Counter[str]()
        names = {field.name for field in kind.goal.fields}
        removed = [field.name for field in old.fields if renamed.get(field.name, field.name) not in names]
        for key, entry in self._answers.everything().items():
            if entry.is_open:
                continue
            if entry.answer is not None:
                try:
                    answer = kind.carried_over(entry.answer, renamed)
                except BadValue as error:
                    photo = self._answers.photos.get(key)
                    raise BadValue(
                        f"In {photo.name if photo else 'a saved answer'}, {error}", "fields"
                    ) from error
                lost.update(name for name in kind.classes_in(answer) if name not in kind.goal.classes)
                lost.update(name for name in removed if entry.source == PERSON and entry.answer.get(name))
                # The data's own answer would return at the next start, unless this one is the person's.
                entry = entry if answer == entry.answer else replace(entry, answer=answer, source=PERSON)
            kept[key] = entry
        for name, count in lost.most_common(1):
            raise BadValue(
                f"{excerpt(name)} is in the answers of {plural(count, 'photo')}, so it cannot be removed. "
                "Rename it, or change those answers first.",
                kind.needs,
            )
        return kept


def _changed(action: Action, entry: Entry, typed: Any, kind: Kind) -> Entry | None:
    """The entry after the action, or None if the action passes it over."""
    if action == "skip":
        return Entry(SKIPPED) if entry.is_open else replace(entry, status=SKIPPED)
    if action == "reopen":
        return None if entry.is_open else replace(entry, status=EMPTY if entry.answer is None else EDITED)
    if action == "accept" and entry.status in (CONFIRMED, SKIPPED):
        return None
    if (answer := None if typed is None else kind.parse(typed)) is None:
        if action == "confirm":
            raise BadValue("The answer is empty. Fill it in, or skip the photo.", "answer")
        return Entry(EDITED, source=PERSON) if action == "edit" else None
    if action == "edit":
        is_untouched = entry.source == DATA and answer == entry.answer
        status = CONFIRMED if entry.status == CONFIRMED else EDITED
        doubtful = tuple(name for name in entry.doubtful if answer.get(name) == entry.answer.get(name))
        return None if is_untouched else Entry(status, answer, PERSON, doubtful=doubtful)
    is_same = entry.status == CONFIRMED and answer == entry.answer
    return Entry(CONFIRMED, answer, PERSON, is_rechecked=is_same)


def _checked(change: GoalChange, old: Goal) -> Goal:
    if (kind := KINDS.get(change.kind)) is None:
        raise InputError(f"{excerpt(change.kind)} is no kind of answer. Choose from: {', '.join(KINDS)}.")
    if (prompt := change.prompt.strip()) != old.prompt:
        require_learnable(prompt, "prompt")
    classes = checked_names(change.classes, "classes", old.classes) if kind.needs == "classes" else ()
    if len(classes) < kind.least_classes:
        wanted = "two classes, such as cat and dog" if kind.least_classes > 1 else "one class"
        raise BadValue(f"Name at least {wanted}.", "classes")
    if kind is SeveralLabels and NO_LABEL in map(str.casefold, classes):
        raise BadValue(f"{NO_LABEL!r} is the answer for a photo with no class. Leave it out.", "classes")
    fields = checked_fields(change.fields) if kind.needs == "fields" else ()
    if kind.needs == "fields" and not fields:
        raise BadValue("Name at least one field, such as total.", "fields")
    is_list = old.is_list and [one.name for one in fields] == [one.name for one in old.fields]
    return Goal(kind.name, classes, fields, prompt, is_list)
