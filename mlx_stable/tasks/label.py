"""One of a fixed set of labels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

from mlx_stable.core.wording import excerpt, plural
from mlx_stable.data.example import Example
from mlx_stable.data.label_case import kept_apart, merge_warnings
from mlx_stable.tasks import grammars, text_scores
from mlx_stable.tasks.base import Answer, Scores, Tally, Task, TrainingAnswers, retrieval_scores, share
from mlx_stable.tasks.text_scores import normalise, trimmed

_LONGEST = 80
_MOST_SEEN_ONCE = 0.2
"""The share of rows with a unique answer estimates how often a new row's label would be unknown."""
_IMBALANCE = 5


class Label(Task):
    name, headline = "label", "accuracy"
    advice = "Look at the suspect labels in the report, and add photos of the classes that are confused."

    @classmethod
    def recognises(cls, answers: TrainingAnswers) -> bool:
        counts = class_counts(answers)
        is_one_question = len({row.question for row in answers.sample}) == 1
        return (
            len(counts) > 1
            and all(0 < len(label) <= _LONGEST and "\n" not in label for label in counts)
            and list(counts.values()).count(1) <= _MOST_SEEN_ONCE * counts.total()
            and (is_one_question or len(counts) <= text_scores.MAX_CLASSES)
        )

    @classmethod
    def fit(cls, answers: TrainingAnswers) -> Self:
        counts = class_counts(answers)
        return cls(tuple(sorted(counts)), max(sorted(counts), key=counts.__getitem__, default=""))

    def describe(self) -> str:
        return f"one of {plural(len(self.classes), 'label')}"

    def warnings(self, answers: TrainingAnswers) -> list[str]:
        found = merge_warnings(map(trimmed, answers.counts), self.key)
        ranked = class_counts(answers).most_common()
        if ranked and ranked[0][1] >= _IMBALANCE * ranked[-1][1]:
            most, least = (f"{excerpt(name)} has {count:,}" for name, count in (ranked[0], ranked[-1]))
            found.append(
                f"the classes are imbalanced: {most} rows and {least}. Accuracy will hide mistakes on the "
                "rare ones, so read macro F1 too, or add rows of those."
            )
        return found

    @property
    def choices(self) -> tuple[str, ...]:
        return self.classes

    @property
    def columns(self) -> tuple[str, ...]:
        return "likeliest", "probabilities"

    @property
    def pattern(self) -> str | None:
        return grammars.any_of(self.classes) if len(self.classes) > 1 else None

    def class_of(self, text: str) -> str:
        return self._spellings.get(self.key(text), self.key(text))

    def classes_in(self, example: Example) -> set[str]:
        return {self.class_of(example.answer)}

    def show(self, row: Answer) -> str:
        return max(row.probabilities, key=row.probabilities.__getitem__, default=self.class_of(row.answer))

    def cells(self, row: Answer) -> dict[str, Any]:
        rounded = {label: float(f"{value:.4g}") for label, value in row.probabilities.items()}
        return {"likeliest": self.show(row), "probabilities": rounded or None}

    def can_score(self, row: Answer) -> bool:
        return any(self.key(right) in self._spellings for right in row.right_answers)

    def is_well_formed(self, row: Answer) -> bool:
        return self.key(row.answer) in self._spellings

    def tally(self, row: Answer) -> Tally:
        return self.is_right(row), 1

    def own_scores(self, rows: Sequence[Answer]) -> Scores:
        given = list(map(self.show, rows))
        expected = [self.class_of(self._closest(label, row)) for label, row in zip(given, rows, strict=True)]
        right = Counter(label for label, other in zip(given, expected, strict=True) if label == other)
        given_counts, expected_counts = Counter(given), Counter(expected)
        per_class = {
            label: retrieval_scores(right[label], given_counts[label], expected_counts[label])
            | {"expected": expected_counts[label]}
            for label in sorted({*expected, *given_counts.keys() & set(self.classes)})
        }
        generated = [(row.answer, self._closest(row.answer, row)) for row in rows]
        return {
            "accuracy": share(right.total(), len(rows)),
            "macro_f1": share(sum(one["f1"] for one in per_class.values()), len(per_class)),
            "per_class": per_class,
            "confusion": text_scores.confusion(generated, self.classes, self.key),
        }


def class_counts(answers: TrainingAnswers) -> Counter[str]:
    """Rows by class. Variants in final punctuation or ignored case join the commonest spelling."""
    cased = kept_apart(set(map(trimmed, answers.counts)), *answers.declared)
    spellings: dict[str, str] = {}
    merged: Counter[str] = Counter()
    for text, count in Counter(answers.counts).most_common():
        key = trimmed(text) if trimmed(text) in cased else normalise(text)
        merged[spellings.setdefault(key, text.strip())] += count
    return merged
