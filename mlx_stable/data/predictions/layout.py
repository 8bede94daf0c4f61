"""Tells the columns of an answer file apart: the user's own, a task's, and `predict`'s bookkeeping."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_stable.data.predictions import fields
from mlx_stable.data.predictions.fields import Keys
from mlx_stable.data.predictions.originals import Original
from mlx_stable.data.predictions.resaving import is_same
from mlx_stable.data.predictions.written import BOOKKEEPING, RESULT_COLUMNS, plain, task_column

LIKELIEST, PROBABILITIES, LABELS, BOXES = "likeliest", "probabilities", "predicted_labels", "boxes"


@dataclass(frozen=True)
class ColumnRoles:
    own: list[str]
    """The columns that came with `predict`'s input, or that the user has added."""
    fields: dict[str, Keys]
    """The fields of a JSON answer by column name, with any that have a sheet or no column."""
    of_task: set[str]
    """The columns of a task other than JSON."""
    review: str | None

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]], originals: Sequence[Original | None]) -> "ColumnRoles":
        names = list(dict.fromkeys(name for row in rows for name in row))
        known = [one.cells for one in originals if one and one.is_known]
        order = list(dict.fromkeys(name for cells in known for name in cells)) or names
        inputs = order[: order.index("answer")] if "answer" in order else []
        answers = [fields.parse(plain(row.get("answer"))) for row in (*rows, *known)]
        paths = {task_column(name): keys for answer in answers for name, keys in fields.places(answer)}

        def repeats_answer(name: str) -> bool:
            pairs = [
                (row.get(name), fields.value_at(one, paths[name]))
                for row, one in zip(rows, answers, strict=False)
            ]
            return 2 * sum(bool(plain(cell)) and is_same(cell, value) for cell, value in pairs) > len(rows)

        # Of two columns with one meaning, ours has more prefixes.
        matches = filter(None, map(BOOKKEEPING.fullmatch, sorted({*names, *order}, key=len)))
        ours = {
            found[1]: found[0] for found in matches if not (found[0] in paths and repeats_answer(found[0]))
        }
        taken = {"file", *RESULT_COLUMNS, *ours.values()}
        added = [name for name in dict.fromkeys([*order, *names]) if name not in {*taken, *inputs}]
        of_task = {
            name for name in (LIKELIEST, PROBABILITIES, LABELS, BOXES) if name in added and name not in paths
        }
        found: dict[str, Keys] = {}
        if not of_task:
            results = (
                order[len(inputs) : order.index(ours["review"])]
                if known and ours.get("review") in order
                else []
            )
            rated = {task_column(name.partition(".")[2]) for name in ours if name.startswith("confidence.")}
            for name in dict.fromkeys([*order, *names]):
                is_moved = not known and name in paths and (name in rated or repeats_answer(name))
                is_added = name in added and (name in paths or name in results or name in rated)
                if name not in taken and (is_added or is_moved):
                    found[name] = paths.get(name, tuple(name.removeprefix("answer_").split(".")))
            found |= {name: keys for name, keys in paths.items() if name not in names and name not in found}
        own = [name for name in names if name not in {*taken, *of_task, *found}]
        return cls(own, found, of_task, ours.get("review"))
