"""Drives an answer file as `predict` does, with planted answers and doubts in place of a model."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import openpyxl

from mlx_stable.data.answer_columns import nested
from mlx_stable.evaluation.review import Review
from mlx_stable.predict import workbook_cells
from mlx_stable.predict.answer_sheet import Settings, open_sheet
from mlx_stable.predict.layout import Layout
from mlx_stable.predict.ledger import Subject
from mlx_stable.predict.matching import Question
from mlx_stable.tasks import schemas
from mlx_stable.tasks.base import Answer
from mlx_stable.tasks.json_fields import JsonFields

BOOK = Path("out.xlsx")


def receipt(number, items=2):
    bought = [{"name": f"item {number}.{at}", "price": {"net": f"{at + 1}.50"}} for at in range(items)]
    return {
        "shop": f"Shop {number}",
        "date": f"2026-03-{number % 28 + 1:02}",
        "total": "12.50",
        "items": bought,
    }


def task_with(columns, lists):
    """`lists` has the keys of each list's items."""
    example = {
        name: [nested((key, "a") for key in lists[name])] if name in lists else "a" for name in columns
    }
    return JsonFields(columns, "{}", schema=schemas.infer([example]))


RECEIPTS = task_with(("shop", "date", "total", "items"), {"items": ("name", "price.net")})


@dataclass
class Job:
    """`answers`, `doubts` and `asked` are by a photo's name. Its second question is named `0.png#2`."""

    answers: dict
    doubts: dict = field(default_factory=dict)
    path: Path = BOOK
    task: JsonFields = RECEIPTS
    figures: tuple = ("confidence.total",)
    sureness: float = 0.4321
    settings: str = "first"
    photos: dict = field(default_factory=dict)
    own: dict = field(default_factory=dict)
    asked: dict = field(default_factory=dict)

    @classmethod
    def of(cls, count, **options):
        return cls({f"{number}.png": receipt(number) for number in range(count)}, **options)

    def run(self, overwrite=False, after=lambda name, sheet: None):
        """Returns the names that were answered."""
        names = list(self.answers)
        layout = Layout(self.task, self.figures, self.own)
        with open_sheet(self.path, layout, Settings(self.settings, "", 9), None, overwrite) as sheet:
            waiting = sheet.take_up(list(map(self._question, names)))
            for index in waiting:
                answer = Answer(answer=json.dumps(self.answers[names[index]]), log_probability=-0.5)
                review = Review(self.doubts.get(names[index], ()), dict.fromkeys(self.figures, self.sureness))
                sheet.put(index, sheet.layout.of_answer(answer, review))
                after(names[index], sheet)
        self.to_review = sheet.count_to_review()
        return [names[index] for index in waiting]

    def _question(self, name):
        file = name.partition("#")[0]
        return Question(
            {"file": file} | self.own | self.asked.get(name, {}),
            Subject(file, self.photos.get(file, file), name),
        )


@contextmanager
def editing(path=BOOK):
    yield (book := openpyxl.load_workbook(path))
    book.save(path)


def cell(sheet, number, title):
    """`number` counts from 0, below the header."""
    return sheet.cell(number + 2, [one.value for one in sheet[1]].index(title) + 1)


def column(title, sheet="answers", path=BOOK):
    found = openpyxl.load_workbook(path)[sheet]
    return [cell(found, number, title).value for number in range(found.max_row - 1)]


def shaded(sheet="answers"):
    found = openpyxl.load_workbook(BOOK)[sheet]
    cells = (one for row in found for one in row if workbook_cells.is_shaded(one))
    return {(one.row - 2, found.cell(1, one.column).value) for one in cells}


def reverse(sheet):
    last = sheet.max_row
    for number in range(2, last + 1):
        sheet.move_range(f"A{number}:Z{number}", rows=2 * (last - number) + 1)
    sheet.delete_rows(2, last - 1)
