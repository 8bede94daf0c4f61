"""The kinds of answer that a person can give. Each is shown, typed, saved and suggested in its own way."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import excerpt
from mlx_stable.data import label_sets
from mlx_stable.data.answer_columns import nested
from mlx_stable.data.boxes import Box, four_numbers
from mlx_stable.data.reasoning import final_answer
from mlx_stable.studio import fields
from mlx_stable.studio.errors import BadValue
from mlx_stable.studio.goal import Goal, require_learnable
from mlx_stable.tasks import json_values
from mlx_stable.tasks.base import Answer, Task
from mlx_stable.tasks.detection import Detection
from mlx_stable.tasks.json_fields import JsonFields
from mlx_stable.tasks.label import Label
from mlx_stable.tasks.multilabel import Multilabel
from mlx_stable.tasks.text import Text
from mlx_stable.training.auto.prompts import write_prompt

Value = Any
"""An answer, as plain JSON. Each kind says what its own look like."""

_CORNERS = ("left", "top", "right", "bottom")
_DIGITS = 6


@dataclass(frozen=True)
class Kind(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    description: ClassVar[str]
    needs: ClassVar[str] = "classes"
    """The part of a `Goal` that a person must give."""
    least_classes: ClassVar[int] = 0
    column: ClassVar[str] = "answer"
    """The answer's column in the answers file."""
    stand_in: ClassVar[Any] = "?"
    """The cell of a photo without an answer. `lora` refuses an empty one, even in a row that it skips."""
    uses_classifier: ClassVar[bool] = False

    goal: Goal

    @property
    @abstractmethod
    def task(self) -> Task: ...

    @abstractmethod
    def parse(self, typed: Any) -> Value | None:
        """Check an answer from the page. None if it is blank."""

    @abstractmethod
    def of_answer(self, task: Task, answer: Answer) -> Value | None:
        """A model's answer, as read by its own `task`. None if nothing of it can be used."""

    @cached_property
    def question(self) -> str:
        """The person's prompt, or else the one that --auto would write."""
        return self.goal.prompt or write_prompt(self.task).replace("{{", "{").replace("}}", "}")

    def shown(self, value: Value) -> Any:
        return value

    def text(self, value: Value) -> str:
        return self.cell(value)

    def cell(self, value: Value) -> Any:
        return value

    def of_cell(self, cell: Any) -> Value:
        if not isinstance(cell, str):
            raise ValueError(f"{excerpt(cell)} is not text")
        return cell

    def classes_in(self, value: Value) -> Sequence[str]:
        return ()

    def carried_over(self, value: Value, renamed: Mapping[str, str]) -> Value:
        """An answer that was given under an earlier goal of this kind."""
        return value

    def widened(self, values: Sequence[Value]) -> Goal:
        """The goal, with any further classes or fields that these answers have."""
        found = (name for value in values for name in self.classes_in(value))
        return replace(self.goal, classes=tuple(dict.fromkeys([*self.goal.classes, *found])))

    def _require_class(self, name: Any) -> str:
        if name not in self.goal.classes:
            raise InputError(f"{excerpt(name)} is not one of the classes. Add it first, or reload the page.")
        return name


class OneLabel(Kind):
    """An answer is a class's name."""

    name = "label"
    title = "Sort photos"
    description = "Each photo gets one class."
    least_classes = 2
    column = "label"
    uses_classifier = True

    @property
    def task(self) -> Task:
        return Label(tuple(sorted(self.goal.classes)), "")

    def parse(self, typed: Any) -> Value:
        return self._require_class(typed)

    def of_answer(self, task: Task, answer: Answer) -> Value:
        return task.show(answer)

    def classes_in(self, value: Value) -> Sequence[str]:
        return [value]

    def carried_over(self, value: Value, renamed: Mapping[str, str]) -> Value:
        return renamed.get(value, value)


class SeveralLabels(Kind):
    """An answer is a sorted list of classes."""

    name = "multilabel"
    title = "Tag photos"
    description = "Each photo gets any number of classes, or none."
    least_classes = 1
    column = "labels"
    uses_classifier = True

    @property
    def task(self) -> Task:
        return Multilabel(tuple(sorted(self.goal.classes)), "")

    def parse(self, typed: Any) -> Value:
        if not isinstance(typed, list):
            raise InputError("The answer must be a list of classes. Reload the page.")
        return sorted(set(map(self._require_class, typed)))

    def of_answer(self, task: Task, answer: Answer) -> Value:
        assert isinstance(task, Multilabel)
        return sorted(task.labels_in(answer.answer))

    def cell(self, value: Value) -> str:
        return label_sets.write(value)

    def of_cell(self, cell: Any) -> Value:
        return sorted(label_sets.read(super().of_cell(cell)))

    def classes_in(self, value: Value) -> Sequence[str]:
        return value

    def carried_over(self, value: Value, renamed: Mapping[str, str]) -> Value:
        return sorted({renamed.get(name, name) for name in value})


class Form(Kind):
    """An answer maps each field's dotted name to its value."""

    name = "fields"
    title = "Read fields"
    description = "Each photo gives values, such as a receipt's shop, date and total."
    needs = "fields"

    @property
    def task(self) -> Task:
        schema = fields.schema_of(self.goal.fields)
        schema = schema["properties"][json_values.WHOLE] if self.goal.is_list else schema
        return JsonFields(tuple(field.name for field in self.goal.fields), "", schema)

    def parse(self, typed: Any) -> Value:
        value = fields.parse(self.goal.fields, typed)
        for name, own in value.items():
            require_learnable(json.dumps(own, ensure_ascii=False), name)
        return value

    def of_answer(self, task: Task, answer: Answer) -> Value | None:
        if (parsed := json_values.parse(answer.answer)) is None:
            return None
        return self.carried_over(self._gathered(parsed), {}, is_strict=False)

    def shown(self, value: Value) -> Any:
        return fields.as_typed(self.goal.fields, value)

    def text(self, value: Value) -> str:
        typed = self.shown(value).items()
        return ", ".join(f"{name}: {own if isinstance(own, str) else len(own)}" for name, own in typed if own)

    def cell(self, value: Value) -> str:
        """JSON as text, since an object with keys such as `type` and `text` would pass for a chat's part."""
        whole = value.get(json_values.WHOLE) or [] if self.goal.is_list else nested(value.items())
        return json.dumps(whole, ensure_ascii=False)

    def of_cell(self, cell: Any) -> Value:
        if (parsed := json_values.parse(cell) if isinstance(cell, str) else cell) is None:
            raise ValueError(f"{excerpt(cell)} is not JSON")
        return self._gathered(parsed)

    def widened(self, values: Sequence[Value]) -> Goal:
        known = {field.name for field in self.goal.fields}
        further = [field for field in fields.infer(values) if field.name not in known]
        return replace(self.goal, fields=(*self.goal.fields, *further))

    def _gathered(self, parsed: Any) -> Value:
        """The answer by field, where an object that is one JSON field stays whole."""
        flat, found = json_values.flatten(parsed), {}
        wholes = [field.name for field in self.goal.fields if field.type == "json"]
        for path, own in flat.items():
            if owner := next((name for name in wholes if path.startswith(f"{name}.")), None):
                prefix = f"{owner}."
                found[owner] = nested(
                    (p.removeprefix(prefix), v) for p, v in flat.items() if p.startswith(prefix)
                )
            else:
                found[path] = own
        return found

    def carried_over(self, value: Value, renamed: Mapping[str, str], is_strict: bool = True) -> Value:
        """Unless `is_strict`, a value that does not suit its field's type is left empty."""
        moved = {renamed.get(name, name): own for name, own in value.items()}
        carried = dict.fromkeys(field.name for field in self.goal.fields)
        for field in self.goal.fields:
            try:
                carried |= fields.parse([field], fields.as_typed([field], moved))
            except BadValue:
                if is_strict:
                    raise
        return carried


class FreeText(Kind):
    """An answer is any text."""

    name = "text"
    title = "Write text"
    description = "Each photo gets a caption, a transcription or the answer to your question."
    needs = "prompt"

    @property
    def task(self) -> Task:
        return Text((), "")

    def parse(self, typed: Any) -> Value | None:
        if not isinstance(typed, str):
            raise InputError("The answer must be text. Reload the page.")
        require_learnable(typed, "answer")
        return typed.strip() or None

    def of_answer(self, task: Task, answer: Answer) -> Value | None:
        with suppress(BadValue):
            return self.parse(final_answer(answer.answer))
        return None

    def text(self, value: Value) -> str:
        return " ".join(value.split())


class Boxes(Kind):
    """An answer lists boxes, each with a label and its corners as fractions of the upright photo."""

    name = "boxes"
    title = "Find objects"
    description = "Each object gets a box and a class."
    least_classes = 1
    column = "objects"
    stand_in = ()

    @property
    def task(self) -> Task:
        return Detection(tuple(sorted(self.goal.classes)), "[]")

    @cached_property
    def question(self) -> str:
        """Empty unless a person wrote one, since each model has its own way to be asked for boxes."""
        return self.goal.prompt

    def parse(self, typed: Any) -> Value:
        if not (isinstance(typed, list) and all(isinstance(one, dict) for one in typed)):
            raise InputError("The answer must be a list of boxes. Reload the page.")
        boxes = []
        for one in typed:
            corners = four_numbers([one.get(name) for name in _CORNERS])
            box = Box(self._require_class(one.get("label")), 0, 0, 0, 0, one.get("is_crowd") is True)
            boxes.append(box.moved_to(corners))
        if len(value := self.of_boxes(boxes)) < len(boxes):
            raise InputError("A box has no area inside the photo. Draw it again, or remove it.")
        return value

    @staticmethod
    def of_boxes(boxes: Sequence[Box]) -> Value:
        """The boxes with their corners in order and inside the photo, without those that are then empty."""
        found = []
        for box in boxes:
            inside = [round(min(max(corner, 0.0), 1.0), _DIGITS) for corner in box.corners]
            left, right = sorted(inside[::2])
            top, bottom = sorted(inside[1::2])
            if left < right and top < bottom:
                corners = dict(zip(_CORNERS, (left, top, right, bottom), strict=True))
                found.append({"label": box.label, **corners, **({"is_crowd": True} if box.is_crowd else {})})
        return found

    def of_answer(self, task: Task, answer: Answer) -> Value:
        return self.of_boxes([box for box in task.boxes(answer) if box.label in self.goal.classes])

    def text(self, value: Value) -> str:
        counts = Counter(box["label"] for box in value)
        return ", ".join(f"{count} {name}" for name, count in counts.items()) or "no objects"

    def cell(self, value: Value) -> Any:
        """COCO's form. The area tells the reader that the numbers are a corner and a size."""
        objects = []
        for box in value:
            width = round(box["right"] - box["left"], _DIGITS)
            height = round(box["bottom"] - box["top"], _DIGITS)
            place = {"bbox": [box["left"], box["top"], width, height], "area": float(f"{width * height:.6g}")}
            objects.append(
                {"category": box["label"], **place, **({"iscrowd": 1} if "is_crowd" in box else {})}
            )
        return objects

    def of_cell(self, cell: Any) -> Value:
        boxes = [
            Box.from_numbers(one["category"], one["bbox"], "xywh", bool(one.get("iscrowd"))) for one in cell
        ]
        return self.of_boxes(boxes)

    def classes_in(self, value: Value) -> Sequence[str]:
        return list(dict.fromkeys(box["label"] for box in value))

    def carried_over(self, value: Value, renamed: Mapping[str, str]) -> Value:
        return [box | {"label": renamed.get(box["label"], box["label"])} for box in value]


KINDS: dict[str, type[Kind]] = {kind.name: kind for kind in (OneLabel, SeveralLabels, Form, FreeText, Boxes)}


def kind_of(goal: Goal) -> Kind:
    return KINDS[goal.kind](goal)
