"""Chooses validation rows from the training data."""

from collections import defaultdict

import numpy as np

from mlx_stable.data.history import DataHistory, RowKeys


def choose_held_out(keys: RowKeys, fraction: float, seed: int, history: DataHistory) -> np.ndarray | None:
    """Marks about `fraction` of the rows, or gives None if the rows cannot be split.

    Rows that share an image stay on one side. An earlier run's held-out rows are always taken, and its
    training rows only when no others are left.
    """
    groups = _linked_groups(keys)
    distinct, sizes = np.unique(groups, return_counts=True)
    if len(distinct) < 2:
        return None
    earlier = history.must_stay_out(keys)
    is_seen = np.isin(distinct, groups[history.was_seen(keys)])
    is_taken = np.isin(distinct, groups[earlier]) & ~is_seen
    order = np.random.default_rng(seed).permutation(len(distinct))
    order = order[np.lexsort((is_seen[order], ~is_taken[order]))]
    count = np.abs(sizes[order].cumsum()[:-1] - fraction * len(groups)).argmin() + 1
    count = np.clip(count, is_taken.sum(), (~is_seen).sum() or count)
    return earlier | np.isin(groups, distinct[order[: min(count, len(distinct) - 1)]])


def cover_classes(
    held: np.ndarray, keys: RowKeys, classes: list[set[str]], fraction: float, seed: int, history: DataHistory
) -> np.ndarray:
    """Extends `held` by about `fraction` of each class that it lacks. `classes` has a set for each row.

    No class loses its last training photo, and no row that an earlier run trained on is taken.
    """
    groups, held = _linked_groups(keys), held.copy()
    in_group, in_training = defaultdict[int, set[str]](set), defaultdict[str, set[int]](set)
    for group, own, is_held in zip(groups.tolist(), classes, held, strict=True):
        in_group[group] |= own
        for name in () if is_held else own:
            in_training[name].add(group)
    covered = {name for own, is_held in zip(classes, held, strict=True) if is_held for name in own}
    seen, random = set(groups[history.was_seen(keys)].tolist()), np.random.default_rng(seed)
    for name in sorted(in_training):
        wanted = 0 if name in covered else max(round(fraction * len(in_training[name])), 1)
        for group in random.permutation(sorted(in_training[name] - seen)).tolist():
            if wanted and all(in_training[other] - {group} for other in in_group[group]):
                held[groups == group], wanted = True, wanted - 1
                covered |= in_group[group]
                for other in in_group[group]:
                    in_training[other].discard(group)
    return held


def _linked_groups(keys: RowKeys) -> np.ndarray:
    _, picture = np.unique(keys.images, return_inverse=True)
    groups = np.arange(len(keys.rows))
    while True:  # Each row takes the lowest group that any of its images has, until nothing moves.
        lowest, before = np.full(len(picture), len(groups)), groups.copy()
        np.minimum.at(lowest, picture, groups[keys.owners])
        np.minimum.at(groups, keys.owners, lowest[picture])
        if np.array_equal(groups, before):
            return groups
