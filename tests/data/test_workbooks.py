import zipfile
from datetime import date, datetime, time, timedelta
from pathlib import Path

import openpyxl
import pytest
from openpyxl.styles.numbers import BUILTIN_FORMATS

from mlx_stable.data import cell_text, limits, workbooks
from tests.helpers import dump

APRIL = datetime(2024, 4, 3, 9, 5, 50)
SHOWN = [
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (-1234.5, BUILTIN_FORMATS[44], "$(1,234.50)"),
    (2.5, "0", "3"),
    (1.005, "0.00", "1.01"),
    (0.145, "0%", "15%"),
    (1.5, "# ?/?", "1 1/2"),
    (5551234567, "(###) ###-####", "(555) 123-4567"),
    (0.1 + 0.2, "General", "0.3"),
    (1234567890123, "General", "1234567890123"),
    (" 007", "@", "007"),
    ("12", '"No. "@', "No. 12"),
    (APRIL, "mm/dd/yyyy", "04/03/2024"),
    (APRIL, "dd.mm.yyyy", "03.04.2024"),
    (APRIL, "[$-409]mmmm\\ d\\,\\ yyyy;@", "April 3, 2024"),
    (APRIL, "[$-407]dd/mm/yy;@", "03/04/24"),
    (datetime(2024, 4, 3, 23, 59, 50), "d-mmm-yy", "3-Apr-24"),
    (time(9, 5), "h:mm", "9:05"),
    (time(21, 5, 50), "h:mm AM/PM", "9:05 PM"),
    (time(9, 45), "h AM/PM", "9 AM"),
    (time(0, 1, 46, 600_000), BUILTIN_FORMATS[47], "01:46.6"),
    (timedelta(hours=36), "[h]:mm:ss", "36:00:00"),
    (timedelta(minutes=-90), "[h]:mm", "-1:30"),
    (APRIL, BUILTIN_FORMATS[14], "2024-04-03"),
    (APRIL, BUILTIN_FORMATS[22], "2024-04-03 09:05"),
    (APRIL, "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", "2024-04-03"),
    (APRIL, "[$-x-systime]h:mm:ss\\ AM/PM", "09:05:50"),
    (date(2024, 3, 4), "[$-407]d\\.\\ mmmm\\ yyyy", "2024-03-04"),
]


def save(cells, epoch=None):
    book = openpyxl.Workbook()
    book.epoch = epoch or book.epoch
    book.active.append(["question", "answer"])
    for value, code, *_ in cells:
        book.active.append(["Q", value])
        book.active.cell(book.active.max_row, 2).number_format = code
    book.save("a.xlsx")


def edit(member, old, new):
    with zipfile.ZipFile("a.xlsx") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members[member]
    members[member] = members[member].replace(old, new)
    with zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def add_rows(xml):
    edit("xl/worksheets/sheet1.xml", b"</sheetData>", xml + b"</sheetData>")


def answers():
    return [record["answer"] for _, record in workbooks.read_records(Path("a.xlsx"), [])]


@pytest.mark.parametrize("epoch", [None, datetime(1904, 1, 1)])
def test_a_cell_reads_as_it_is_shown(epoch):
    save(SHOWN, epoch)
    assert answers() == [text for *_, text in SHOWN]


def test_an_east_asian_built_in_date_is_iso():
    save([(45385, "0.00")])
    edit("xl/styles.xml", b'<xf numFmtId="2"', b'<xf numFmtId="31"')
    assert answers() == ["2024-04-03"]


def test_a_number_too_large_to_show_is_a_problem():
    save([(1e300, "0.00")])
    assert dump("a.xlsx")[2][0].startswith("row 1: the column 'answer' shows #### for 1e+300")


def test_cells_that_are_only_formatted_are_never_visited(monkeypatch):
    save([(1.5, "0.00")])
    add_rows(b'<row r="3"><c r="XFD3" s="1"></c></row><row r="1048576"><c r="XFD1048576" s="1"/></row>')
    shown, visited = cell_text.shown, []
    monkeypatch.setattr(cell_text, "shown", lambda cell: visited.append(cell) or shown(cell))
    assert answers() == ["1.50"]
    assert len(visited) < 20


def test_cells_that_do_not_say_where_they_are_are_read():
    save([(1, "0")])
    add_rows(b"<row><c><v>5</v></c><c><v>6</v></c></row>")
    assert answers() == ["1", "6"]


def test_a_value_in_the_last_cell_is_refused():
    save([(1, "0")])
    add_rows(b'<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>')
    assert "has values as far as row 1,048,576 and column 16,384" in dump("a.xlsx")[2][0]


def test_a_workbook_that_unpacks_to_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 1_000_000)
    save([(1, "0")])
    add_rows(b" " * 2_000_000)
    assert "a.xlsx unpacks to 2 MB, which is over the limit of 1 MB" in dump("a.xlsx")[2][0]
