"""Matches found boxes to expected boxes."""

from collections.abc import Sequence

import numpy as np

from mlx_stable.data.boxes import Box

LEAST_IOU = 0.5
CROWD = -2
UNMATCHED = -1


def overlaps(found: Sequence[Box], expected: Sequence[Box]) -> np.ndarray:
    """The IoU of each pair. Against a crowd box, the union is the found box's area."""
    first = np.array([box.corners for box in found]).reshape(-1, 1, 4)
    second = np.array([box.corners for box in expected]).reshape(1, -1, 4)
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(-1)
    own, other = ((boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1) for boxes in (first, second))
    union = np.where([box.is_crowd for box in expected], own, own + other - shared)
    return shared / np.maximum(union, 1e-12)


def match(found: Sequence[Box], expected: Sequence[Box], least: float = LEAST_IOU) -> list[tuple[int, float]]:
    """For each found box, the index of its match (or `CROWD` or `UNMATCHED`) and their IoU.

    This is COCO's rule, with the order of writing in place of a confidence.
    """
    is_crowd, is_free = np.array([box.is_crowd for box in expected], bool), np.ones(len(expected), bool)
    labels, matches = np.array([box.label for box in expected], str), []
    for box, overlap in zip(found, overlaps(found, expected), strict=True):
        # The tolerance allows for rounding: boxes are fractions, not exact pixels.
        fits = (overlap >= least - 1e-9) & (labels == box.label) & is_free
        if (single := fits & ~is_crowd).any():
            place = len(expected) - 1 - int((overlap * single)[::-1].argmax())
            is_free[place] = False
            matches.append((place, float(overlap[place])))
        else:
            matches.append((CROWD if fits.any() else UNMATCHED, 0.0))
    return matches
