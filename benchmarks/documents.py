"""What the schema does for drawn receipts: validity, accuracy, decoding steps, and where the mistakes are.

Draw FOLDER with scripts/draw_receipts.py, and train with `mlx-stable lora train.xlsx --auto` in it first.
"""

import argparse
import json
from contextlib import chdir
from datetime import date
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import jsonschema
from openpyxl import load_workbook

from mlx_stable import predict
from mlx_stable.adapters.inherit import open_saved
from mlx_stable.session import decoding
from mlx_stable.tasks.base import Answer, Task


def rows_of(path: str, sheet: int = 0) -> list[dict[str, Any]]:
    titles, *rows = load_workbook(path).worksheets[sheet].values
    return [dict(zip(titles, row, strict=True)) for row in rows]


def true_answers() -> dict[str, str]:
    values = {row.pop("file"): row | {"items": []} for row in rows_of("new.xlsx")}
    for item in rows_of("new.xlsx", 1):
        values[item.pop("file")]["items"].append(item)
    return {name: json.dumps(value, default=date.isoformat) for name, value in values.items()}


def is_valid(answer: str, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(answer), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def measure(task: Task, schema: dict[str, Any], output: str, *flags: str) -> dict[str, object]:
    """Runs `predict`. A row takes a step whenever it is in a pass of the decoder after its prompt."""
    with mock.patch.object(
        decoding._Cached, "step", autospec=True, side_effect=decoding._Cached.step
    ) as step:
        predict.main(["--adapter-path", "adapters", "new", "--output-path", output, "--overwrite", *flags])
    truth, rows = true_answers(), rows_of(output)
    answers = [Answer(answer=row["answer"], expected=truth[row["file"]]) for row in rows]
    fields = []  # Each field's confidence, whether it is wrong, and whether `review` names it.
    for row, answer in zip(rows, answers, strict=True):
        wrong = {path.partition(".")[0] for path in task.wrong_fields(answer)}
        doubted = (row["review"] or "").replace(",", "").split()
        fields += [(row[f"confidence.{name}"] or 0, name in wrong, name in doubted) for name in task.fields]
    fields.sort(key=lambda field: field[0])
    scores = task.scores(answers)
    return {
        "valid answers": sum(is_valid(one.answer, schema) for one in answers),
        "field accuracy": f"{scores['field_accuracy']:.1%}",
        "documents wholly right": f"{scores['document_accuracy']:.0%}",
        "steps of all rows": sum(len(call.args[2]) for call in step.call_args_list),
        "passes of the decoder": step.call_count,
        "wrong fields": f"{sum(wrong for _, wrong, _ in fields)} of {len(fields)}",
        "of them in the least sure fifth": sum(wrong for _, wrong, _ in fields[: len(fields) // 5]),
        "fields that review names": sum(named for *_, named in fields),
        "of them wrong": sum(wrong and named for _, wrong, named in fields),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    with chdir(parser.parse_args().folder):
        form = open_saved("adapters").record.form
        held = measure(form.task, form.schema, "answers.xlsx")
        free = measure(form.task, form.schema, "unconstrained.xlsx", "--unconstrained")
    common.show(["", "with the schema", "--unconstrained"], ([name, held[name], free[name]] for name in held))


if __name__ == "__main__":
    main()
