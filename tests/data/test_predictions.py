import csv
import json
import shutil
from pathlib import Path

import pytest

from mlx_stable.data.predictions import fields, written
from mlx_stable.data.predictions.resaving import Column
from mlx_stable.data.values import Number, as_json, as_text
from tests.data.test_answer_columns import save
from tests.helpers import dump, picture, read_jsonl, succeed, write_jsonl

TEA, JAM = {"name": "Tea", "price": "2.50"}, {"name": "Jam", "price": "1.25"}
RECEIPTS = [
    {"shop": {"name": "=Deli"}, "date": "2026-03-04", "total": "12.50", "answer": 7, "items": [TEA, JAM]},
    {"shop": {"name": "Café"}, "date": "2026-03-20", "total": "3.25", "answer": 8, "items": []},
    {"shop": {"name": "Harry"}, "date": "2026-12-01", "total": "7.00", "answer": None, "items": [JAM]},
]


@pytest.fixture(autouse=True)
def photos():
    Path("new").mkdir()
    for number in range(4):
        picture(number).save(f"new/{number}.png")


def row(number, answer, confidence=0.5, **columns):
    results = {"answer": answer, "confidence": confidence, "error": None}
    return {"file": f"new/{number}.png"} | results | columns | {"review": None, "calibrated_confidence": 0.5}


def receipts():
    rows = []
    for number, value in enumerate(RECEIPTS):
        cells = {
            written.task_column(name): fields.value_at(value, keys) for name, keys in fields.places(value)
        }
        answer = json.dumps(value, ensure_ascii=False)
        rows.append(row(number, answer, (0.99, 0.4, 0.3)[number], **cells) | {"confidence.total": 0.5})
    return [*rows, dict.fromkeys(rows[0]) | {"file": "new/3.png", "error": "the image is damaged."}]


def write(rows, edits=(), path="answers.csv", has_ledger=True, delimiter=","):
    """The file as predict writes it, and then as the user saves it. `edits` is by row index."""
    ledger = written.ledger_path(Path(path))
    ledger.unlink(missing_ok=True)
    if has_ledger:
        entries = [
            {"cells": one, "subject": {"place": written.place_of([Path(one["file"])])}, "author": "predict"}
            for one in rows
        ]
        write_jsonl(ledger, [{"format_version": 2, "review_column": "review"}, *entries])
    rows = [one | dict(edits).get(number, {}) for number, one in enumerate(rows)]
    if path.endswith(".jsonl"):
        return write_jsonl(Path(path), rows)
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        texts = ({name: as_text(cell, "") for name, cell in one.items()} for one in rows)
        writer.writerows({n: f"'{t}" if t.startswith("=") else t for n, t in one.items()} for one in texts)
    return path


def learned(path, **options):
    rows, warnings, problems = dump(path, prompt="Read it.", **options)
    return [one["learned"][0] for one in rows], warnings, problems


def values(path, **options):
    answers, warnings, problems = learned(path, **options)
    assert not problems
    return list(map(json.loads, answers)), [one for one in warnings if "has an error" not in one]


@pytest.mark.parametrize("path", ["answers.csv", "answers.jsonl"])
def test_corrections_to_a_column_or_to_the_answer_are_learned(path):
    assert values(write(receipts(), path=path)) == (RECEIPTS, [])
    assert "row 4: the row has an error" in learned(path)[1][0]
    edits = {
        0: {"answer": json.dumps(RECEIPTS[0] | {"total": "1.00"}), "date": None},
        1: {"shop.name": "=Bar", "answer_answer": 9, "items": [TEA]},
        3: {"total": "5.00"},
    }
    assert values(write(receipts(), edits, path)) == (
        [
            RECEIPTS[0] | {"total": "1.00", "date": None},
            RECEIPTS[1] | {"shop": {"name": "=Bar"}, "answer": 9, "items": [TEA]},
            RECEIPTS[2],
            {"shop": {"name": None}, "date": None, "total": "5.00", "answer": None, "items": None},
        ],
        [],
    )


def test_corrections_that_disagree_or_do_not_fit_are_problems():
    edits = {
        0: {"answer": json.dumps(RECEIPTS[0] | {"total": "1.00"}), "total": "2.00"},
        1: {"answer_answer": "nine"},
        2: {"answer": "{oops"},
    }
    problems = learned(write(receipts(), edits))[2]
    assert """'total' was corrected to "2.00", and 'answer' to "1.00".""" in problems[0]
    assert "holds 'nine'. Make it a number" in problems[1]
    assert "not valid JSON" in problems[2]
    edits[0]["total"] = "1.00"
    assert values(write(receipts(), {0: edits[0]}))[0][0]["total"] == "1.00"


def test_min_confidence_keeps_sure_and_corrected_rows():
    found, warnings = values(write(receipts(), {2: {"shop.name": "Hardy"}}), min_confidence=0.9)
    assert [one["shop"]["name"] for one in found] == ["=Deli", "Hardy"]
    assert "row 2: the confidence is below 0.9" in warnings[0]
    assert "over 1" in learned("answers.csv", min_confidence=90)[2][0]
    assert (
        "none are learned here" in learned([{"image": "new/0.png", "answer": "A"}], min_confidence=0.5)[2][0]
    )


@pytest.mark.parametrize("has_ledger", [True, False])
def test_saving_in_a_spreadsheet_corrects_nothing(has_ledger):
    saved = {
        0: {"date": "04.03.26", "total": "12,5", "confidence": "0,99"},
        1: {"date": "20.03.26", "total": "3,25", "confidence": "0,4"},
        2: {"date": "01.12.26", "total": "7", "confidence": "0,3"},
    }
    path = write(receipts(), saved, has_ledger=has_ledger, delimiter=";")
    assert values(path) == (RECEIPTS, [])
    assert len(values(path, min_confidence=0.9)[0]) == 1
    saved[0] |= {"date": "03.04.26", "total": "13,5"}
    found, warnings = values(write(receipts(), saved, has_ledger=has_ledger, delimiter=";"))
    assert found[0] == RECEIPTS[0] | {"date": "2026-04-03", "total": "13.50"}
    assert ["it is unknown which was corrected" in one for one in warnings] == [True] * (not has_ledger)


@pytest.mark.parametrize(
    ("then", "cell", "is_unchanged"),
    [
        ("007", "7", True),
        ("12.5", "12.50", False),
        ("4006381333931", "4.00638E+12", True),
        ("4006381333931", "4.00639E+12", False),
        ("12345678901234567", "12345678901234500", True),
        ("20 Mar 2026", "20-Mar-26", True),
        ("20 Mar 2026", "2026-03-20", False),
        ("03/04/2026", "3/4/2026", True),
        ("1950-03-20", "3/20/50", True),
        ("09:05", "9:05", True),
        ("2026-03-20 09:05", "3/20/2026 9:05", True),
        ("2026-03-01", "46082", True),
        ("a\x01b", "a_x0001_b", True),
        (True, "TRUE", True),
        (Number("1234.5"), "1,234.50", True),
        (Number("1.5"), "1,6", False),
    ],
)
def test_what_a_spreadsheet_does_to_a_cell(then, cell, is_unchanged):
    assert Column("a", [(cell, then)], False).is_unchanged(cell, then) == is_unchanged


def test_a_lone_change_among_kept_cells_is_a_correction():
    for pairs in (
        [("7", "007"), ("012", "012")],
        [("04/03/2026", "03/04/2026"), ("20/04/2026", "20/04/2026"), ("21/04/2026", "21/04/2026")],
    ):
        column = Column("a", pairs, False)
        assert not column.is_unchanged(*pairs[0])
        assert column.corrected(*pairs[0]) == pairs[0][0]


def test_column_names_may_change_case():
    path = Path(write(receipts(), {0: {"total": "1.00"}}))
    header, _, rest = path.read_text().partition("\n")
    path.write_text(f"{header.upper()}\n{rest}")
    assert values(path) == ([RECEIPTS[0] | {"total": "1.00"}, *RECEIPTS[1:]], [])


def test_a_copy_finds_the_ledger_of_its_original():
    write(receipts(), {0: {"answer": json.dumps(RECEIPTS[0] | {"total": "1.00"})}})
    shutil.copy("answers.csv", "final.csv")
    found, warnings = values("final.csv")
    assert (found[0]["total"], warnings) == ("1.00", [])


def test_a_workbook_with_its_items_sorted_and_corrected():
    rows = receipts()
    write(rows, path="answers.xlsx")
    names = [name for name in rows[0] if name != "items"]
    answers = [names, *([one[name] for name in names] for one in rows)]
    answers[1][names.index("shop.name")] = ("Deli", "@")
    answers[3][names.index("total")] = (7, "0.00")
    items = [["file", "name", "price"], ["new/0.png", "Jam", 1.25], ["new/2.png", "Jam", 1.25]]
    save(
        "answers.xlsx",
        items=[*items, ["new/0.png", "Tea", (2.5, "0.00")], ["new/2.png", 7, 3]],
        answers=answers,
    )
    assert values("answers.xlsx") == (
        [
            RECEIPTS[0] | {"shop": {"name": "Deli"}},
            RECEIPTS[1],
            RECEIPTS[2] | {"items": [JAM, {"name": "7", "price": "3.00"}]},
        ],
        [],
    )


def test_answer_column_picks_fields_or_a_column_of_the_users():
    rows = [{"file": one["file"], "truth": f"T{n}"} | one for n, one in enumerate(receipts())]
    write(rows, {0: {"total": "1.00"}})
    assert (
        learned("answers.csv", answer_column="total,shop")[0][0]
        == '{"total": "1.00", "shop": {"name": "=Deli"}}'
    )
    assert learned("answers.csv", answer_column="truth") == (["T0", "T1", "T2", "T3"], [], [])
    assert "the column 'truth' is not used" in values("answers.csv")[1][0]


@pytest.mark.parametrize("has_ledger", [True, False])
def test_labels(has_ledger):
    rows = [
        row(n, "cat", likeliest="cat", probabilities={"cat": 0.6, "dog": 0.3, "007": 0.1}) for n in range(4)
    ]
    edits = {0: {"answer": "dog"}, 1: {"likeliest": "dog"}, 2: {"answer": "dog", "likeliest": "007"}}
    answers, warnings, problems = learned(write(rows, edits, has_ledger=has_ledger))
    assert (answers, warnings) == (["dog", "dog", "cat"], [])
    assert "'likeliest' was corrected to '007', and 'answer' to 'dog'" in problems[0]


def test_sets_of_labels():
    rows = [row(n, "cat, dog", predicted_labels=["cat", "dog"]) for n in range(4)]
    edits = {0: {"answer": "none"}, 1: {"predicted_labels": "fox, cat"}, 2: {"predicted_labels": []}}
    assert learned(write(rows, edits)) == (["none", "cat, fox", "none", "cat, dog"], [], [])


def test_boxes_are_learned_in_pixels():
    box = {"label": "cat", "box": [1, 2, 20, 21]}
    rows = [row(n, "<loc1><loc2> cat", boxes=[box]) for n in range(4)]
    edits = {0: {"boxes": [box | {"label": "dog"}]}, 1: {"boxes": []}, 2: {"answer": "<loc1><loc2> dog"}}
    answers, warnings, problems = learned(write(rows, edits))
    assert list(map(json.loads, answers)) == [[box | {"label": "dog"}], [], [box]]
    assert "Make the correction there" in problems[0]
    assert not warnings


def test_a_large_models_json_loses_its_fence_and_cut_answers_are_left_out():
    rows = [row(0, '```json\n{"a":1.50}\n```'), row(1, '{"a":') | {"review": "cut"}]
    answers, warnings, _ = learned(write(rows))
    assert answers == ['{"a":1.50}']
    assert "the answer was cut" in warnings[0]
    assert fields.spelled('{"a":1}', {"a": "b, c", "d": [1, 2]}) == '{"a":"b, c","d":[1,2]}'


def test_photos_are_found_from_where_predict_ran(monkeypatch):
    Path("out/new").mkdir(parents=True)
    picture(9).save("out/new/0.png")
    expected = str(Path("new/0.png").absolute())
    write([row(0, "A")], path="out/answers.csv")
    monkeypatch.chdir("out")
    assert dump("answers.csv", prompt="Q")[0][0]["images"] == [expected]
    Path(".answers.csv.json").unlink()
    assert "--image-root names the right folder" in dump("answers.csv", prompt="Q")[1][0]


@pytest.mark.parametrize("path", ["answers.csv", "answers.jsonl"])
def test_what_predict_really_writes(smol, path):
    chat = [{"role": "user", "content": "<image><image>Which?"}, {"role": "assistant", "content": "Stale."}]
    rows = [
        {"image": "0.png", "question": "What?", "answer": "Stale."},
        {"images": ["1.png", "2.png"], "messages": chat},
        {"question": "Two and two?"},
        {"image": "gone.png", "question": "What?"},
    ]
    table = write_jsonl(Path("new/rows.jsonl"), rows)
    succeed(
        "predict",
        str(table),
        model_path=smol.path,
        output_path=path,
        max_new_tokens=2,
        no_image_splitting=True,
    )
    if path.endswith(".csv"):
        with Path(path).open(newline="") as file:
            lines = list(csv.DictReader(file))
        with Path(path).open("w", newline="") as file:
            (writer := csv.DictWriter(file, list(lines[0]))).writeheader()
            writer.writerows(one | ({} if one["error"] else {"answer": "Mine."}) for one in lines[::-1])
    else:
        lines = read_jsonl(path)[::-1]
        Path(path).write_text(
            "\n".join(as_json(one | ({} if one["error"] else {"answer": "Mine."}), "") for one in lines)
        )
    found, warnings, problems = dump(path, min_confidence=1, ignore_columns="input_answer")
    assert [(one["learned"], len(one["images"])) for one in found] == [
        (["Mine."], count) for count in (0, 2, 1)
    ]
    assert ["has an error" in one for one in warnings + problems] == [True]
