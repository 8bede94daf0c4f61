"""Which labels that differ only in case are separate classes, as the chess pieces `K` and `k` are."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from mlx_stable.core.wording import excerpt

_MOST_LETTERS = 2
_MOST_LISTED = 5


def variants(labels: Iterable[str]) -> list[list[str]]:
    """Each set of labels that differ only in case."""
    by_folded = defaultdict(set)
    for label in labels:
        by_folded[label.casefold()].add(label)
    return [sorted(spellings) for spellings in by_folded.values() if len(spellings) > 1]


def kept_apart(labels: Collection[str], *declared: Collection[str]) -> set[str]:
    """The labels whose case counts: short labels, and labels that a `declared` list has in two cases."""
    has_yes = any(label.casefold() == "yes" for label in labels)

    def is_short(label: str) -> bool:
        return sum(map(str.isalpha, label)) <= _MOST_LETTERS and not (has_yes and label.casefold() == "no")

    return {
        label
        for spellings in variants(labels)
        if is_short(spellings[0]) or any(len(set(spellings) & set(names)) > 1 for names in declared)
        for label in spellings
    }


def merge_warnings(labels: Iterable[str], key: Callable[[str], str]) -> list[str]:
    """A warning, if a task's `key` merges labels that differ only in case."""
    if not (merged := [spellings for spellings in variants(labels) if len(set(map(key, spellings))) == 1]):
        return []
    listed = "; ".join(" and ".join(map(excerpt, spellings)) for spellings in merged[:_MOST_LISTED])
    return [
        f"labels that differ only in case are scored as one class: {listed}. Spell them alike, or name each "
        "in --classes to keep them apart."
    ]
