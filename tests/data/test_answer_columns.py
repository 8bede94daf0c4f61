import json
import shlex
from datetime import date, datetime
from pathlib import Path

import openpyxl
import pytest

import mlx_stable
from mlx_stable.core.config import Options
from mlx_stable.processing.opening import suggested_answer_columns
from tests.helpers import dump, picture, read_jsonl, succeed


@pytest.fixture(autouse=True)
def photos():
    Path("scans").mkdir()
    for number, name in enumerate("abc"):
        picture(number).save(f"scans/{name}.png")


def save(path="a.xlsx", **sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for down, row in enumerate(rows, 1):
            for across, cell in enumerate(row, 1):
                value, code = cell if isinstance(cell, tuple) else (cell, None)
                written = sheet.cell(down, across, value)
                written.number_format = code or written.number_format
    book.save(path)
    return path


def csv(text):
    Path("a.csv").write_text(text)
    return "a.csv"


def learned(dataset, names, **options):
    rows, warnings, problems = dump(dataset, answer_column=names, prompt="Read it.", **options)
    return [row["learned"][0] for row in rows], warnings, problems


RECEIPTS = [
    ["file", "shop", "date", "total"],
    ["scans/a.png", "Café", (date(2026, 3, 4), "dd/mm/yy"), (12.5, "0.00")],
    ["scans/b.png", 7, datetime(2026, 3, 5), (1234.5, '"$"#,##0.00')],
    ["scans/c.png", "Deli", None, "3"],
]
ITEMS = [
    ["file", "name", "price.net"],
    ["scans/b.png", "Tea", 2],
    ["a", "Jam", None],
    ["scans\\b.png", 5, 1.5],
]


def test_columns_become_json_as_they_were_typed():
    table = csv('image,Total,No.,shop.name,shop.city\nscans/a.png,12.50,007,"Café ""A""",\n')
    assert learned(table, "shop.name, Total,shop.city,No.") == (
        ['{"shop": {"name": "Café \\"A\\"", "city": null}, "Total": "12.50", "No.": "007"}'],
        [],
        [],
    )


def test_a_workbook_has_one_type_for_each_column_and_its_items_on_a_sheet():
    for sheets in ({"receipts": RECEIPTS, "Items": ITEMS}, {"Items": ITEMS, "receipts": RECEIPTS}):
        answers, warnings, problems = learned(save(**sheets), "shop,date,total,items")
        assert answers == [
            '{"shop": "Café", "date": "2026-03-04", "total": 12.50, '
            '"items": [{"name": "Jam", "price": {"net": null}}]}',
            '{"shop": "7", "date": "2026-03-05", "total": 1234.5, '
            '"items": [{"name": "Tea", "price": {"net": 2}}, {"name": "5", "price": {"net": 1.5}}]}',
            '{"shop": "Deli", "date": null, "total": 3, "items": []}',
        ]
        assert not warnings + problems
    assert learned("a.xlsx", "items", ignore_columns="price.net")[0][0] == '[{"name": "Jam"}]'


def test_codes_stay_text_and_text_among_numbers_is_reported():
    rows = [["file", "zip", "total"], ["scans/a.png", (7, "000"), 1], ["scans/b.png", 120, 2]]
    answers, warnings, _ = learned(save(main=[*rows, ["scans/c.png", (9, "000"), "n/a"]]), "zip,total")
    assert answers[:2] == ['{"zip": "007", "total": "1"}', '{"zip": "120", "total": "2"}']
    assert len(warnings) == 1
    assert "row 3: 'n/a' is text among the numbers of 'total'" in warnings[0]


def test_items_that_fit_no_receipt_and_unread_sheets_are_reported():
    items = [*ITEMS, [None, "Ham", 1], ["other/c.png", "Egg", 1]]
    answers, warnings, _ = learned(save(main=RECEIPTS, items=items), "shop,date,total,items")
    assert [len(json.loads(answer)["items"]) for answer in answers] == [1, 3, 0]
    assert "goes with the file above it (row 4)" in warnings[0]
    assert "'other/c.png' fits no one file" in warnings[1]
    assert "and not 'items'" in learned("a.xlsx", "shop,date,total")[1][0]
    assert (
        "Give both a column 'file'"
        in learned(save(main=RECEIPTS, items=[["a", "b"], [1, 2]]), "shop,items")[2][0]
    )


def test_a_cell_of_json_and_a_broken_one():
    table = csv(
        'file,from,items\nscans/a.png,A,"[{""price"": 1.50}]"\nscans/b.png,B,[]\nscans/c.png,C,[{oops\n'
    )
    answers, _, problems = learned(table, "from,items")
    assert answers == ['{"from": "A", "items": [{"price": 1.50}]}', '{"from": "B", "items": []}']
    assert "row 3: the column 'items' holds '[{oops'" in problems[0]


def test_a_row_of_totals_is_no_receipt():
    answers, _, problems = learned(csv("file,shop,total\nscans/a.png,A,1\nTotal,,1\n"), "shop,total")
    assert len(answers) == 1
    assert "row 2: the row has no image" in problems[0]


def test_names_that_are_one_column_or_cannot_be_joined():
    table = csv('file,"shop, city",shop,shop.name\nscans/a.png,"A, B",A,A\n')
    assert learned(table, "shop, city")[0] == ["A, B"]
    for names in ("shop,shop.name", "shop.name,shop", "shop,shop"):
        assert "Keep one" in learned(table, names)[2][0]
    assert "names the column 'totl'" in learned(table, "shop,totl")[2][0]


def test_the_message_has_the_flag_to_paste():
    rows = [["id", "file", "Shop name", "tax_id"], [1, "a.png", "A", "X1"], [2, "b.png", "B", "X2"]]
    save(main=rows, items=ITEMS[:1] + ITEMS[2:3])
    message = learned("a.xlsx", None)[2][0]
    _, names, *_ = shlex.split(message[message.index("--answer-column") :])
    assert (
        names.split(",")
        == suggested_answer_columns(Options(dataset="a.xlsx"))
        == ["Shop name", "tax_id", "items"]
    )
    assert learned("a.xlsx", names)[0][1] == '{"Shop name": "B", "tax_id": "X2", "items": []}'
    table = csv("file,shop,category,total\nscans/a.png,A,food,1\n")
    assert "--answer-column shop,category,total can learn it" in learned(table, None)[1][0]
    assert suggested_answer_columns(Options(dataset=table)) == []


def test_eval_and_predict_take_the_columns_from_the_adapter(smol):
    names = "shop,total,items"
    common = {"no_image_splitting": True, "max_new_tokens": 2}
    save(main=RECEIPTS, items=ITEMS)
    mlx_stable.train(
        model_path=smol.path,
        dataset="a.xlsx",
        answer_column=names,
        prompt="Read.",
        steps=1,
        output_path="run",
        **common,
    )
    table = csv("file,total,shop,items\nscans/a.png,9.90,7,[]\n")
    succeed("eval", adapter_path="run", dataset=table, output_path="scores", **common)
    (row,) = read_jsonl("scores/predictions.jsonl")
    assert row["expected"] == '{"shop": "7", "total": 9.90, "items": []}'
    for source in ("scans", "a.xlsx"):
        result = succeed("predict", source, adapter_path="run", **common)
        assert result["answered"] == 3
