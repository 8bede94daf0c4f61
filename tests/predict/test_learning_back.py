"""The workbook that `predict` writes is edited, and then both continued and learned from."""

import json
from datetime import date
from pathlib import Path

import pytest

from mlx_stable.data.workbooks import Joining, read_records
from tests.data.test_answer_columns import save
from tests.helpers import dump, picture
from tests.predict.sheets import BOOK, RECEIPTS, Job, cell, column, editing, receipt, reverse


@pytest.fixture(autouse=True)
def photos():
    for number in range(4):
        picture(number).save(f"{number}.png")


def learned(path=BOOK, **options):
    rows, warnings, problems = dump(path, **options)
    assert (warnings, problems) == ([], [])
    return [json.loads(row["learned"][0]) for row in rows]


def two_questions():
    """Both answers list the same items, so only the sheet can say whose an item is."""
    asked = {"0.png": {"question": "Bought?"}, "0.png#2": {"question": "Returned?"}}
    (job := Job({name: receipt(0) for name in asked}, asked=asked)).run()
    return job


def names(answers):
    return [[item["name"] for item in answer["items"]] for answer in answers]


def test_the_sheets_of_items_come_from_the_schema():
    assert RECEIPTS.item_fields == {"items": ("name", "price.net")}


@pytest.mark.parametrize("total", ["12.50", 12.5])
@pytest.mark.parametrize("code", ['"$"#,##0', "0", "0.000", "0%", "General", ";;;", '0.0E+00;;;"x"@'])
def test_a_format_is_no_correction(total, code):
    (job := Job({f"{n}.png": receipt(n) | {"total": total} for n in range(2)})).run()
    with editing() as book:
        for title in ("total", "confidence", "shop"):
            cell(book["answers"], 0, title).number_format = code
        cell(book["answers"], 0, "date").number_format = "mmm yy"
        cell(book["items"], 0, "price.net").number_format = code
    assert learned(prompt="Read.") == list(job.answers.values())
    assert not dump(BOOK, prompt="Read.", min_confidence=0.9)[0]
    assert job.run(overwrite=True) == list(job.answers)


def test_a_number_in_a_dates_format_is_still_that_number():
    Job.of(1).run()
    with editing() as book:
        cell(book["answers"], 0, "total").number_format = "dd/mm/yy"
    assert learned(prompt="Read.") == [receipt(0)]


def test_an_edit_is_learned_by_its_value_whatever_the_format_hides():
    (job := Job.of(4)).run()
    with editing() as book:
        cell(book["answers"], 0, "total").value = 12.504
        for number, value, code in ((1, 13.4, '"$"#,##0'), (2, 13.4, "0.0000")):
            cell(book["answers"], number, "total").value = value
            cell(book["answers"], number, "total").number_format = code
        cell(book["items"], 6, "price.net").value = 1.501
    found = learned(prompt="Read.", min_confidence=0.9)
    assert [one["total"] for one in found] == ["12.504", "13.40", "13.40", "12.50"]
    assert found[3]["items"][0]["price"] == {"net": "1.501"}
    assert job.run(overwrite=True) == []


def test_a_typed_date_takes_its_columns_form_and_the_users_columns_are_read_as_shown():
    answers = {"0.png": receipt(0) | {"date": "20/03/2026"}, "1.png": receipt(1) | {"date": None}}
    Job(answers, own={"paid": "3.50"}).run()
    with editing() as book:
        cell(book["answers"], 1, "date").value = date(2026, 4, 5)
        cell(book["answers"], 0, "paid").number_format = '"$"0.00'
    assert [one["date"] for one in learned(prompt="Read.", ignore_columns="paid")] == [
        "20/03/2026",
        "05/04/2026",
    ]
    assert dump(BOOK, prompt="Read.", answer_column="paid")[0][0]["learned"] == ["$3.50"]


def test_a_corrected_item_keeps_the_field_whose_column_was_deleted():
    Job.of(1).run()
    with editing() as book:
        book["items"].delete_cols(3)
        cell(book["items"], 0, "name").value = "mine"
    assert learned(prompt="Read.")[0]["items"][0] == {"name": "mine", "price": {"net": "1.50"}}


def test_rows_about_one_file_each_learn_their_own_items():
    job = two_questions()
    assert column("question", "items") == ["Bought?"] * 2 + ["Returned?"] * 2
    assert learned() == [receipt(0)] * 2
    with editing() as book:
        cell(book["items"], 0, "name").value = "mine"
        reverse(book["answers"])
    assert names(learned()) == [["item 0.0", "item 0.1"], ["mine", "item 0.1"]]
    job.answers["0.png#2"] = receipt(5, 1)
    assert job.run(overwrite=True) == ["0.png#2"]
    with editing() as book:
        book["items"].append(["0.png", "added", 1])
    expected = [["item 5.0", "added"], ["mine", "item 0.1"]]
    assert names(learned()) == names(learned(answer_column="shop,items")) == expected


def test_the_items_of_a_deleted_row_do_not_go_to_its_namesake():
    job = two_questions()
    with editing() as book:
        book["answers"].delete_rows(2)
    rows, warnings, _ = dump(BOOK)
    assert [json.loads(row["learned"][0]) for row in rows] == [receipt(0)]
    assert ["a question that no row of that file has" in one for one in warnings] == [True]
    assert (job.run(), learned()) == (["0.png"], [receipt(0)] * 2)


def test_without_a_column_to_tell_them_apart_each_row_keeps_its_correction():
    Job({"0.png": receipt(0), "0.png#2": receipt(1)}).run()
    with editing() as book:
        cell(book["items"], 1, "name").value = "first"
        cell(book["items"], 2, "name").value = "second"
    assert names(learned(prompt="Read.")) == [["item 0.0", "first"], ["second", "item 1.1"]]


def test_in_the_users_own_workbook_an_item_must_say_which_row_is_its_own():
    main = [["file", "question", "shop"], ["0.png", "Bought?", "A"], ["0.png", "Returned?", "A"]]
    items = [["file", "name", "question"], ["0.png", "Tea", "Returned?"], ["0.png", "Jam", "Bought?"]]
    found = learned(save(main=main, items=items), answer_column="shop,items")
    assert [one["items"] for one in found] == [[{"name": "Jam"}], [{"name": "Tea"}]]
    save(main=[*main, ["1.png", "Bought?", "B"]], items=[row[:2] for row in items])
    rows, _, problems = dump("a.xlsx", answer_column="shop,items")
    assert (len(rows), "Give each of its items a 'question'" in problems[0]) == (1, True)


def test_an_items_page_picks_its_row():
    main = [["file", "page", "shop"], ["a.pdf", 1, "A"], ["a.pdf", 2, "A"]]
    items = [["file", "page", "name"], ["a.pdf", 2, "Tea"], ["a.pdf", 1, "Jam"], ["a.pdf", 3, "Egg"]]
    records = read_records(Path(save(main=main, items=items)), remarks := [], Joining(["items"]))
    assert [row["items"] for _, row in records] == [[{"name": "Jam"}], [{"name": "Tea"}]]
    assert ["no row of that file has" in one for one in remarks] == [True]
