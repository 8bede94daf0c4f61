"""`predict` writes a workbook, people work in it, and `predict` goes on."""

import io
import re
import shutil
import zipfile
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.comments import Comment
from openpyxl.styles import Font, PatternFill
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.table import Table

from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.data.cell_text import shown
from mlx_stable.predict import answer_sheet, workbook_archive
from mlx_stable.tasks.base import CUT, Doubt
from tests.predict.sheets import BOOK, Job, cell, column, editing, receipt, reverse, shaded, task_with


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(events, "warn", (said := []).append)
    return said


def items_of(name):
    return [
        item
        for file, item in zip(column("file", "items"), column("name", "items"), strict=True)
        if file == name
    ]


def test_the_layout():
    Job.of(2).run()
    answers, items = book = openpyxl.load_workbook(BOOK)
    assert book.sheetnames == ["answers", "items"]
    header, first, _ = answers.values
    assert header == (
        "file",
        "answer",
        "confidence",
        "error",
        "shop",
        "date",
        "total",
        "review",
        "confidence.total",
    )
    assert first[2:] == (0.6065, None, "Shop 0", datetime(2026, 3, 1), 12.5, None, 0.4321)
    assert list(items.values)[:2] == [("file", "name", "price.net"), ("0.png", "item 0.0", 1.5)]
    assert (answers.freeze_panes, answers.auto_filter.ref, items.auto_filter.ref) == ("B2", "A1:I3", "A1:C5")
    assert [answers.column_dimensions[letter].width for letter in "BF"] == [50, 14]


REAL = ["12.50", "-0.5", "7", "0", "2026-03-20", "99999999999.9999", 3, 2.25, 1e-05, 1234567890123]
TEXT = [
    "=1+1",
    "+1",
    "@x",
    "'x",
    "007",
    "4006381333931",
    "1" * 20,
    10**20,
    0.1 + 0.2,
    "#N/A",
    "1e5",
    "1,5",
    "-0.00",
]
TEXT += ["2026-02-30", "1899-01-01", "\u0661\u0662", "TRUE", "a\x00\x1b\uffffb", "a\r\nb", "_x0041_", "<b>&"]


def test_numbers_and_dates_are_real_and_text_stays_text(warnings):
    long = ["x" * 40_000, "\U0001f600" * 20_000, "\x01" * 9_000]
    values = [*REAL, *TEXT, True, " padded ", "\ud800", *long]
    job = Job({f"{at}": {"total": one, "items": [{"name": one}]} for at, one in enumerate(values)})
    job.run()
    book = openpyxl.load_workbook(io.BytesIO(BOOK.read_bytes()), read_only=True)
    for sheet, title in ((book["answers"], "total"), (book["items"], "name")):
        _, *cells = (row[[one.value for one in sheet[1]].index(title)] for row in sheet.iter_rows(max_col=7))
        assert [(shown(one), one.data_type in "nd") for one in cells[: len(REAL)]] == [
            (str(one), True) for one in REAL
        ]
        texts = cells[len(REAL) :][: len(TEXT)]
        assert [(unescape(one.value), one.data_type) for one in texts] == [(str(one), "s") for one in TEXT]
        assert all(
            len(one.value.encode("utf-16-le")) <= 65534 and one.value[-1] == "\u2026" for one in cells[-3:]
        )
    assert (column("file")[0], len(warnings), "32,767" in warnings[0]) == ("0", 1, True)
    with editing():
        pass
    assert (job.run(), job.run(overwrite=True)) == ([], list(job.answers))  # None looks like a correction.


def test_doubts_are_shaded_until_the_row_is_answered_without_them():
    job = Job.of(4)
    job.answers["3.png"]["items"] = []
    job.doubts = {"0.png": [Doubt("unsure", "total"), Doubt("forced", "date")], "2.png": [CUT]}
    job.doubts |= {"1.png": [Doubt("unusual", "items.price.net")], "3.png": [Doubt("unsure", "items")]}
    job.run()
    whole_rows = {(number, title) for number in (2, 3) for title in ("review", "answer")}
    assert (shaded(), job.to_review) == ({(0, "total"), (0, "date"), *whole_rows}, 4)
    assert shaded("items") == {(number, title) for number in (2, 3) for title in ("name", "price.net")}
    with editing() as book:
        cell(book["answers"], 0, "date").fill = PatternFill("solid", fgColor="FF00FF00")
    job.doubts = {}
    job.run(overwrite=True)
    assert (shaded(), shaded("items"), job.to_review) == (set(), set(), 0)
    assert cell(openpyxl.load_workbook(BOOK)["answers"], 0, "date").fill.fgColor.rgb == "FF00FF00"


def test_corrections_stay_and_the_other_rows_are_answered_again():
    (job := Job.of(7)).run()
    with editing() as book:
        answers, items = book
        cell(answers, 0, "total").value = 12.504  # Its format hides the change.
        cell(items, 2, "name").value = "mine"
        items.append(["2.png", "added", 1])
        items.delete_rows(8)
        cell(answers, 4, "total").number_format = '"$"#,##0'
        cell(answers, 4, "date").number_format = "dd/mm/yy"
        cell(answers, 5, "review").value = "seen"
        cell(answers, 5, "confidence.total").value = 1
        reverse(answers)
        reverse(items)
    saved = BOOK.read_bytes()
    assert (job.run(), BOOK.read_bytes()) == ([], saved)
    job.answers = {f"{number}.png": receipt(number + 10, number - 3) for number in range(7)}
    assert job.run(overwrite=True) == ["4.png", "5.png", "6.png"]
    assert column("shop") == [f"Shop {number}" for number in (16, 15, 14, 3, 2, 1, 0)]
    assert (column("total")[-1], column("review")[1]) == (12.504, "seen")
    assert [items_of(f"{number}.png") for number in range(1, 5)] == [
        ["item 1.1", "mine"],
        ["added", "item 2.1", "item 2.0"],
        ["item 3.1"],
        ["item 14.0"],
    ]
    assert (len(items_of("6.png")), None in column("file", "items")) == (3, False)
    assert shown(cell(openpyxl.load_workbook(BOOK)["answers"], 2, "date")) == "15/03/26"


def test_the_users_columns_sheets_formulas_and_formats_stay():
    (job := Job.of(3)).run()
    with editing() as book:
        answers, items = book
        answers["J1"], answers["J2"], answers["J9"] = "double", "=G2*2", "=G9*2"
        answers["E2"].font, answers["E3"].comment = Font(italic=True), Comment("Ask.", "me")
        answers.column_dimensions["E"].width = 33
        items["D1"], items["D3"] = "note", "the second"
        items.auto_filter.ref = None
        items.add_table(Table(displayName="bought", ref="A1:D7"))
        book.create_sheet("mine", 0)["A1"] = "=SUM(answers!G:G)"
    job.answers = {f"{number}.png": receipt(number, 1) for number in (0, 3)}
    job.run(overwrite=True)
    mine, answers, items = openpyxl.load_workbook(BOOK)
    assert column("file")[:4] == ["0.png", "1.png", None, "3.png"]  # A formula may name a row, so none moves.
    assert (mine["A1"].value, answers["J2"].value, answers["J9"].value) == (
        "=SUM(answers!G:G)",
        "=G2*2",
        "=G9*2",
    )
    assert (answers["E2"].font.i, answers["E3"].comment.text) == (True, "Ask.")
    assert (answers.column_dimensions["E"].width, items.tables["bought"].ref) == (33, "A1:D8")
    assert list(items.values)[1:3] == [("0.png", "item 0.0", 1.5, None), ("0.png", None, None, "the second")]


def test_a_formula_keeps_its_result():
    (job := Job.of(1)).run()
    with editing() as book:
        book["answers"]["G2"], book["answers"]["A2"] = "=12+3", '=HYPERLINK("0.png")'
    with zipfile.ZipFile(io.BytesIO(BOOK.read_bytes())) as source, zipfile.ZipFile(BOOK, "w") as target:
        for name in source.namelist():  # As a spreadsheet saves a formula.
            text = re.sub(rb"(12\+3</f>)<v ?(/>|></v>)", rb"\1<v>15</v>", source.read(name))
            target.writestr(
                name, re.sub(rb">(<f>HYP.*?</f>)<v ?(/>|></v>)", rb' t="str">\1<v>0.png</v>', text)
            )
    job.answers["1.png"] = receipt(1)
    assert job.run(overwrite=True) == ["1.png"]
    values = openpyxl.load_workbook(BOOK, data_only=True)["answers"]
    assert (column("total")[0], values["G2"].value, values["A2"].value) == ("=12+3", 15, "0.png")


def test_a_workbook_with_a_chart_is_copied_once(warnings):
    Job.of(1).run()
    with editing() as book:
        (chart := BarChart()).add_data(Reference(book["answers"], 7, 1, 7, 2))
        book["answers"].add_chart(chart)
    saved = BOOK.read_bytes()
    Job.of(2).run()
    Job.of(3).run()
    assert (Path("out-earlier.xlsx").read_bytes(), len(warnings)) == (saved, 1)


def test_a_deleted_row_comes_back_with_its_items_once_and_keeps_corrected_ones():
    (job := Job.of(3)).run()
    with editing() as book:
        book["answers"].delete_rows(2, 2)
        book["items"]["B4"] = "mine"
    job.answers["0.png"] = receipt(5, 1)
    assert job.run() == ["0.png", "1.png"]
    assert (items_of("0.png"), items_of("1.png")) == (["item 5.0"], ["mine", "item 1.1"])


def test_two_rows_about_one_photo_each_keep_their_items():
    (job := Job({"0.png": receipt(0), "0.png#2": receipt(1)})).run()
    with editing() as book:
        book["items"]["B5"] = "mine"
    job.answers["0.png"] = receipt(7, 1)
    assert (job.run(overwrite=True), items_of("0.png")) == (["0.png"], ["item 7.0", "item 1.0", "mine"])


@pytest.mark.parametrize("change", ["title", "renamed", "no items", "no price", "no total"])
def test_a_rearranged_workbook_goes_on_and_what_was_deleted_stays_away(change):
    Job.of(1).run()
    with editing() as book:
        answers, items = book
        if change == "title":
            for sheet in book:
                sheet.insert_rows(1, 2)
                sheet["A1"], sheet["A3"] = "March", "File "
        elif change == "renamed":
            answers.title, items.title = "Receipts", "Lines"
        elif change == "no items":
            book.remove(items)
        else:
            items.delete_cols(3) if change == "no price" else answers.delete_cols(7)
        shapes = {sheet.title: sheet.max_column for sheet in book}
    assert (Job.of(2).run(), Job.of(2).run(overwrite=True)) == (["1.png"], ["0.png", "1.png"])
    assert {sheet.title: sheet.max_column for sheet in openpyxl.load_workbook(BOOK)} == shapes


def test_another_adapter_replaces_our_sheets_only_if_they_are_as_we_wrote_them():
    other = task_with(("shop", "a/b", "answers"), {"a/b": ("file",), "answers": ("n",)})
    job = Job({"0.png": {"a/b": [{"file": "x"}]}}, task=other, settings="second", figures=())
    Job.of(1).run()
    with editing() as book:
        book.create_sheet("mine")
    assert job.run(overwrite=True) == ["0.png"]
    assert openpyxl.load_workbook(BOOK).sheetnames == ["answers", "mine", "a_b", "answers 2"]
    with editing() as book:
        assert list(book["a_b"].values) == [("file", "answer_file"), ("0.png", "x")]
        book["a_b"]["B2"] = "mine"
    Job.of(1).run(overwrite=True)
    assert column("answer_file", "a_b") == ["mine"]


def test_a_changed_photo_flags_a_row_whose_items_were_corrected():
    (job := Job.of(2)).run()
    with editing() as book:
        book["items"]["B2"] = "mine"
    job.photos = {"0.png": "new", "1.png": "new"}
    assert (job.run(), column("review"), job.to_review) == (["1.png"], ["photo changed", None], 1)
    assert shaded() == {(0, "review"), (0, "answer")}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("when", ["between rows", "while we save", "after the last row"])
def test_an_older_copy_that_is_saved_during_the_run_keeps_its_edits_and_gets_every_answer(
    monkeypatch, warnings, when, overwrite
):
    Job.of(2).run()
    opened, as_bytes = openpyxl.load_workbook(BOOK), workbook_archive.as_bytes
    opened["answers"]["E2"] = "mine"
    Path("~$out.xlsx").touch()

    def save_meanwhile(*given):
        monkeypatch.setattr(workbook_archive, "as_bytes", as_bytes)
        opened.save(BOOK)
        return as_bytes(*given)

    def after(name, sheet):
        if name == "3.png" and when == "while we save":
            monkeypatch.setattr(workbook_archive, "as_bytes", save_meanwhile)
        sheet.save()
        if (name, when) in (("3.png", "between rows"), ("4.png", "after the last row")):
            opened.save(BOOK)

    (job := Job.of(5)).run(overwrite, after)
    assert column("shop") == ["mine", "Shop 1", "Shop 2", "Shop 3", "Shop 4"]
    assert (len(column("name", "items")), job.run()) == (10, [])
    assert ["seems to be open" in one for one in warnings] == [True]


def test_ctrl_c_saves_even_during_a_save_and_a_kill_costs_only_the_latest_rows(monkeypatch):
    as_bytes = workbook_archive.as_bytes

    def interrupt(*_):
        monkeypatch.setattr(workbook_archive, "as_bytes", as_bytes)
        raise KeyboardInterrupt

    def after(name, sheet):
        if name == "2.png":
            shutil.copy(BOOK, "killed")
            monkeypatch.setattr(workbook_archive, "as_bytes", interrupt)
            sheet.save()

    with pytest.raises(KeyboardInterrupt):
        Job.of(4).run(after=after)
    assert column("file") == ["0.png", "1.png", "2.png"]
    shutil.copy("killed", BOOK)
    assert (Job.of(4).run(), len(column("name", "items"))) == (["1.png", "2.png", "3.png"], 8)


def test_the_rows_that_are_saved_grow_in_step_with_the_answers(monkeypatch):
    clock, sizes = SimpleNamespace(now=0), []
    monkeypatch.setattr(answer_sheet, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def rewrite(file):
        sizes.append(len(file.rows))
        clock.now += len(file.rows) / 10
        file.is_unsaved = False

    monkeypatch.setattr("mlx_stable.predict.workbook_file.WorkbookAnswerFile.rewrite", rewrite)
    Job.of(500).run(after=lambda *_: setattr(clock, "now", clock.now + 1))
    assert (sizes[-1], len(sizes) > 3, sum(sizes) < 3 * 500) == (500, True, True)


@pytest.mark.parametrize("kind", ["the user's", "not a workbook", "cut short", "items without a file"])
def test_a_workbook_that_cannot_be_continued_stays_as_it_is(kind):
    if kind == "the user's":
        openpyxl.Workbook().save(BOOK)
    else:
        Job.of(1).run()
        with editing() as book:
            book["items"]["A1"] = "photo"
    if kind in ("not a workbook", "cut short"):
        BOOK.write_bytes(b"file,answer\n" if kind == "not a workbook" else BOOK.read_bytes()[:-40])
    saved = BOOK.read_bytes()
    with pytest.raises(InputError, match="stays as it is"):
        Job.of(2).run(overwrite=True)
    assert BOOK.read_bytes() == saved


def test_a_copy_without_its_ledger_is_only_added_to():
    own = {"paid": "3.50", "on": "2026-01-02"}
    Job.of(2, own=own).run()
    shutil.copy(BOOK, copy := Path("copy.xlsx"))
    assert Job.of(3, path=copy, own=own).run() == ["2.png"]
    assert column("confidence.total", path=copy) == [0.4321] * 3
