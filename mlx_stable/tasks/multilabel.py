"""Any number of labels, scored as a set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

from mlx_stable.core.wording import plural
from mlx_stable.data import label_sets
from mlx_stable.data.example import Example
from mlx_stable.data.label_case import merge_warnings
from mlx_stable.tasks.base import Answer, Scores, Tally, Task, TrainingAnswers, retrieval_scores, share
from mlx_stable.tasks.grammars import any_of
from mlx_stable.tasks.label import class_counts
from mlx_stable.tasks.text_scores import trimmed


class Multilabel(Task):
    name, headline = "multilabel", "f1"
    advice = "See in the report which labels are missed, and add photos that have them."
    format_version = 2

    @classmethod
    def recognises(cls, answers: TrainingAnswers) -> bool:
        return answers.are_label_sets

    @classmethod
    def fit(cls, answers: TrainingAnswers) -> Self:
        """The constant answer is as many of the commonest labels as give the highest F1."""
        counts = class_counts(replace(answers, counts=_label_counts(answers)))
        ranked = counts.most_common()
        rows, uses = sum(answers.counts.values()), counts.total()
        hits = [0, *accumulate(count for _, count in ranked)]
        size = max(range(len(hits)), key=lambda size: share(hits[size], size * rows + uses))
        return cls(tuple(sorted(counts)), label_sets.write(label for label, _ in ranked[:size]))

    def describe(self) -> str:
        return f"any number of {plural(len(self.classes), 'label')}, learned in alphabetical order"

    def warnings(self, answers: TrainingAnswers) -> list[str]:
        found = merge_warnings(map(trimmed, _label_counts(answers)), self._label_key)
        if len(self.classes) > 1 and all(len(label_sets.read(text)) == 1 for text in answers.counts):
            found.append(
                "every row has exactly one label. Separate labels with commas, semicolons or |, since "
                "spaces do not separate them. If one is right, pass --task label."
            )
        return found

    @property
    def columns(self) -> tuple[str, ...]:
        return ("predicted_labels",)

    @property
    def pattern(self) -> str | None:
        label = any_of(label_sets.write([label]) for label in self.classes)
        return f"{label}(?:, {label})*|{label_sets.NO_LABEL}" if self.classes else None

    def _label_key(self, label: str) -> str:
        return super().key(label)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {self._label_key(label): label for label in self.classes}

    def labels_in(self, text: str) -> set[str]:
        """The labels that `text` names, each spelled as in `classes`. Unknown labels are kept."""
        keys = map(self._label_key, label_sets.read(trimmed(text)))
        return {self._spellings.get(key, key) for key in keys}

    def key(self, text: str) -> str:
        """A blank answer stays blank, so that it does not pass for one that says there is no label."""
        return trimmed(text) and label_sets.write(self.labels_in(text))

    def classes_in(self, example: Example) -> set[str]:
        return self.labels_in(example.answer)

    def show(self, row: Answer) -> str:
        return self.key(row.answer)

    def cells(self, row: Answer) -> dict[str, Any]:
        return {"predicted_labels": sorted(self.labels_in(row.answer), key=str.casefold)}

    def can_score(self, row: Answer) -> bool:
        expected = self.labels_in(row.expected or "")
        return not row.has_boxes and not (expected and expected.isdisjoint(self.classes))

    def is_well_formed(self, row: Answer) -> bool:
        return super().is_well_formed(row) and self.labels_in(row.answer) <= set(self.classes)

    def _compared(self, row: Answer) -> tuple[set[str], set[str]]:
        """The given labels, and those of the closest right answer."""
        given = self.labels_in(row.answer)
        return given, min(map(self.labels_in, row.right_answers), key=lambda right: len(given ^ right))

    def tally(self, row: Answer) -> Tally:
        given, expected = self._compared(row)
        return 2 * len(given & expected), len(given) + len(expected)

    def own_scores(self, rows: Sequence[Answer]) -> Scores:
        right, given, expected = Counter[str](), Counter[str](), Counter[str]()
        for found, wanted in map(self._compared, rows):
            right.update(found & wanted)
            given.update(found)
            expected.update(wanted)
        per_class = {
            label: retrieval_scores(right[label], given[label], expected[label])
            | {"expected": expected[label]}
            for label in sorted({*expected, *given.keys() & set(self.classes)})
        }
        totals = retrieval_scores(right.total(), given.total(), expected.total())
        return {
            "f1": totals["f1"],
            **totals,
            "macro_f1": share(sum(one["f1"] for one in per_class.values()), len(per_class)),
            "per_class": per_class,
            "character_error_rate": None,  # Edits would count the order of the labels.
            "confusion": None,
        }


def _label_counts(answers: TrainingAnswers) -> Counter[str]:
    """Rows by label, as each is spelled."""
    counts: Counter[str] = Counter()
    for text, count in answers.counts.items():
        counts.update(dict.fromkeys(label_sets.read(text), count))
    return counts
