"""Objects to find, each with a label and a box."""

import json
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import plural
from mlx_stable.data.boxes import Box
from mlx_stable.data.example import Example
from mlx_stable.data.label_case import kept_apart, merge_warnings
from mlx_stable.data.reasoning import final_answer
from mlx_stable.tasks.base import Answer, Scores, Tally, Task, TrainingAnswers, retrieval_scores, share
from mlx_stable.tasks.box_matching import CROWD, LEAST_IOU, match, overlaps
from mlx_stable.tasks.box_styles import STYLES

_CANDIDATES = 300
_TRIED_ON_THE_GRID = 2000
_MOST_LOST = 0.1
_ANY_OVERLAP = 1e-6


@dataclass(frozen=True)
class Detection(Task):
    """The `constant` answer is a JSON list of boxes, as fractions of the photo."""

    name, headline = "detection", "f1"
    advice = "A model that already writes boxes, such as Qwen2.5-VL or Qwen3-VL, has far less to learn."

    box_style: str = "plain"

    @classmethod
    def recognises(cls, answers: TrainingAnswers) -> bool:
        return any(row.has_boxes for row in answers.sample)

    @classmethod
    def fit(cls, answers: TrainingAnswers) -> Self:
        if answers.sample and not cls.recognises(answers):
            raise InputError(
                "--task detection needs boxes: a COCO, Pascal VOC or YOLO folder, or an 'objects' column."
            )
        cased = kept_apart(answers.box_classes, *answers.declared)
        classes = {name if name in cased else name.casefold(): name for name in answers.box_classes}
        task = cls(tuple(classes.values()), "[]", answers.box_style)
        best = _best_constant([task._objects(row) for row in answers.sample])
        boxes = [{"label": box.label, "box": [round(value, 4) for value in box.corners]} for box in best]
        return replace(task, constant=json.dumps(boxes, ensure_ascii=False))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        task = replace(super().from_record(record), box_style=record["box_style"])
        STYLES[task.box_style].write(task._constant_boxes, (1, 1))  # Raises if the record is damaged.
        return task

    def describe(self) -> str:
        return f"a list of boxes, with {plural(len(self.classes), 'label')}"

    def warnings(self, answers: TrainingAnswers) -> list[str]:
        style = STYLES[self.box_style]
        boxes = [
            (box, row.scene.resized) for row in answers.sample if row.scene for box in self._objects(row)
        ]
        lost = [
            overlaps(style.parse(style.write([box], size), size)[:1], [box]).sum() < LEAST_IOU
            for box, size in boxes[:: len(boxes) // _TRIED_ON_THE_GRID + 1]
        ]
        found = merge_warnings(answers.box_classes, self.key)
        if sum(lost) > _MOST_LOST * len(lost):
            problem = f"{np.mean(lost):.0%} of the boxes are too small for the grid that they are written on"
            fix = "Pass --box-style plain" if self.box_style == "coarse" else "Crop the photos closer"
            found.append(f"{problem}. {fix}.")
        return found

    @property
    def defaults(self) -> Mapping[str, Any]:
        """A small model that is new to boxes needs more epochs and a higher rate. See docs/detection.md."""
        is_new = self.box_style == "coarse"
        return {"learning_rate": 1e-3, "epochs": 8.0, "freeze_image_tokens": True} if is_new else {}

    @property
    def columns(self) -> tuple[str, ...]:
        return ("boxes",)

    @property
    def pattern(self) -> str | None:
        return STYLES[self.box_style].answer_pattern(self.classes) if self.classes else None

    @property
    def item_fields(self) -> dict[str, tuple[str, ...]]:
        return {"boxes": ("label", "box")}

    @property
    def _constant_boxes(self) -> list[Box]:
        return [Box.from_numbers(one["label"], one["box"], "xyxy") for one in json.loads(self.constant)]

    def boxes(self, row: Answer) -> list[Box]:
        return self._named(STYLES[self.box_style].parse(row.answer, row.scene.resized) if row.scene else [])

    def _regions(self, row: Answer) -> list[Box]:
        return self._named((row.scene and row.scene.boxes) or ())

    def _objects(self, row: Answer) -> list[Box]:
        return [box for box in self._regions(row) if not box.is_crowd]

    def _named(self, boxes: Sequence[Box]) -> list[Box]:
        """The boxes, with each label spelled as in `classes`."""
        return [box._replace(label=self._spellings.get(self.key(box.label), box.label)) for box in boxes]

    def classes_in(self, example: Example) -> set[str]:
        return {box.label for box in self._named(example.annotation.boxes if example.annotation else ())}

    def gist(self, row: Answer) -> Hashable:
        return tuple((box.label, *np.round(box.corners, 2)) for box in self.boxes(row))

    def cells(self, row: Answer) -> dict[str, Any]:
        pixels = [box.scaled(*row.scene.size) for box in self.boxes(row)] if row.scene else []
        return {"boxes": [{"label": box.label, "box": list(map(round, box.corners))} for box in pixels]}

    def by_constant(self, row: Answer) -> Answer:
        resized = row.scene.resized if row.scene else (1, 1)
        return row.answered(STYLES[self.box_style].write(self._constant_boxes, resized))

    def can_score(self, row: Answer) -> bool:
        return row.has_boxes

    def is_right(self, row: Answer) -> bool:
        earned, possible = self.tally(row)
        return earned == possible

    def is_well_formed(self, row: Answer) -> bool:
        return bool(self.boxes(row)) or final_answer(row.answer).strip() == STYLES[self.box_style].nothing

    def tally(self, row: Answer) -> Tally:
        right, given = _outcome(self.boxes(row), self._regions(row))
        return 2 * len(right), len(given) + len(self._objects(row))

    def own_scores(self, rows: Sequence[Answer]) -> Scores:
        right, given, expected = Counter[str](), Counter[str](), Counter[str]()
        overlap = miscounted = placed = placed_of = 0.0
        for row in rows:
            found, objects = self.boxes(row), self._objects(row)
            hits, counted = _outcome(found, self._regions(row))
            right.update(hits)
            given.update(counted)
            expected.update(box.label for box in objects)
            overlap += sum(iou for _, iou in match(found, objects, _ANY_OVERLAP))
            miscounted += abs(len(counted) - len(objects))
            hits, counted = _outcome(_unlabelled(found), _unlabelled(self._regions(row)))
            placed, placed_of = placed + 2 * len(hits), placed_of + len(counted) + len(objects)
        totals = retrieval_scores(right.total(), given.total(), expected.total())
        return {
            "f1": totals["f1"],
            **totals,
            "f1_ignoring_labels": share(placed, placed_of),
            "mean_iou": share(overlap, expected.total()),
            "count_error": share(miscounted, len(rows)),
            "per_class": {
                label: retrieval_scores(right[label], given[label], count) | {"expected": count}
                for label, count in sorted(expected.items())
            },
            "confusion": None,
        }


def _unlabelled(boxes: Sequence[Box]) -> list[Box]:
    return [box._replace(label="") for box in boxes]


def _outcome(found: Sequence[Box], expected: Sequence[Box]) -> tuple[list[str], list[str]]:
    """The labels of the right found boxes, and of all found boxes outside crowds."""
    places = [place for place, _ in match(found, expected)]
    return (
        [expected[place].label for place in places if place >= 0],
        [box.label for box, place in zip(found, places, strict=True) if place != CROWD],
    )


def _best_constant(images: list[list[Box]]) -> list[Box]:
    """Greedily adds the box that matches the most objects, while F1 rises."""
    if not (objects := [box for own in images for box in own]):
        return []
    owners = np.repeat(np.arange(len(images)), list(map(len, images)))
    names, labels = np.unique([box.label for box in objects], return_inverse=True)
    middle = objects[0].moved_to(np.median([box.corners for box in objects], axis=0).tolist())
    candidates = [middle, *objects[:: len(objects) // _CANDIDATES + 1]]
    fits = np.hstack([overlaps(candidates, own) >= LEAST_IOU for own in images if own])
    counts = np.array([np.bincount(labels[own], minlength=len(names)) for own in fits])
    chosen, found = list[Box](), 0
    while counts.any():
        place, label = np.unravel_index(counts.argmax(), counts.shape)
        hits = np.flatnonzero(fits[place] & (labels == label))
        hits = hits[np.unique(owners[hits], return_index=True)[1]]  # One box finds one object in an image.
        possible = len(chosen) * len(images) + len(objects)
        if (found + len(hits)) / (possible + len(images)) <= found / possible:
            break
        chosen.append(candidates[place]._replace(label=str(names[label])))
        counts[:, label] -= fits[:, hits].sum(1)
        fits[:, hits], found = False, found + len(hits)
    return chosen
