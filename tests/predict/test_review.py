"""The `review` column, and the figures after it."""

import json
from pathlib import Path

import openpyxl
import pytest

from mlx_stable import predict
from mlx_stable.evaluation.review import Review, Reviewer
from mlx_stable.tasks.base import Doubt
from tests.helpers import flags
from tests.predict.conftest import SHORT
from tests.predict.sheets import BOOK, Job, column, shaded, task_with
from tests.predict.test_edits import OUT, load, save

PATHS = [OUT, Path("out.jsonl")]


@pytest.mark.parametrize("path", PATHS)
def test_on_a_clash_ours_is_renamed_and_keeps_that_name(path):
    task = task_with(("total", "review", "predict_confidence.total"), {})
    Job.of(1, path=path, task=task, own={"confidence.total": "mine"}).run()
    Job.of(2, path=path, task=task, own={"confidence.total": "mine"}).run()
    Job({"9.png": {}}, path=path, task=task).run()
    rows = load(path)
    assert list(rows[0])[-2:] == ["predict_review", "predict_predict_confidence.total"]
    assert [float(row["predict_predict_confidence.total"]) for row in rows] == [0.4321] * 3


@pytest.mark.parametrize("path", PATHS)
def test_a_file_from_before_the_figures_goes_on_beside_a_users_column_of_that_name(path):
    Job.of(2, path=path, figures=()).run()
    ledger = Path(f".{path}.json")
    header = json.dumps({"format_version": 2, "review_column": "review"})
    ledger.write_text("\n".join([header, *ledger.read_text().splitlines()[1:]]))
    save([row | {"confidence.total": "mine"} for row in load(path)], path)
    for count in (3, 4):
        assert Job.of(count, path=path).run() == [f"{count - 1}.png"]
    assert len(Job.of(4, path=path).run(overwrite=True)) == 4
    rows = load(path)
    assert [row.get("confidence.total") or None for row in rows] == ["mine", "mine", None, None]
    assert [float(row["predict_confidence.total"]) for row in rows] == [0.4321] * 4


def test_edits_to_the_bookkeeping_are_no_corrections():
    job = Job.of(4, path=OUT, doubts={f"{number}.png": [Doubt("unsure", "total")] for number in range(4)})
    job.run()
    rows = load()
    rows[0]["review"], rows[1]["confidence.total"], rows[2]["total"] = "fine", "43%", "9.99"
    save(rows)
    assert (job.run(), job.to_review) == ([], 2)
    job.sureness, job.doubts = 0.9, {}
    assert job.run(overwrite=True) == ["0.png", "1.png", "3.png"]
    assert [(row["review"], row["confidence.total"]) for row in load()[:2]] == [("fine", "0.9"), ("", "0.9")]


@pytest.fixture
def doubts_about_the_first(monkeypatch):
    def review(_, row):
        return Review([Doubt("unsure"), Doubt("unfamiliar")] * (row.index == 0), {"planted": 0.25})

    monkeypatch.setattr(Reviewer, "columns", ["planted"])
    monkeypatch.setattr(Reviewer, "review", review)


def test_the_terminal_shows_the_doubts(adapter, photos, run, doubts_about_the_first, capsys):
    result = run(*photos[:2])[1]
    assert list(result["predictions"][0].items())[-2:] == [
        ("review", "unsure, unfamiliar"),
        ("planted", 0.25),
    ]
    assert result["to_review"] == 1
    for count, words in ((2, "%, unsure, unfamiliar)"), (1, "deserves a look: unsure, unfamiliar.")):
        predict.main([*photos[:count], *flags({"adapter_path": adapter} | SHORT)])
        assert words in "".join(capsys.readouterr())


def test_a_label_adapter_writes_and_continues_a_workbook(photos, run, doubts_about_the_first, capsys):
    assert run(*photos[:2], output_path=BOOK)[1]["to_review"] == 1
    assert "1 of 2 rows deserves a look" in capsys.readouterr().err
    result = run("photos", output_path=BOOK)[1]
    assert (result["answered"], result["to_review"], column("file")) == (4, 2, photos)
    assert (openpyxl.load_workbook(BOOK).sheetnames, column("likeliest")) == (["answers"], column("answer"))
    assert shaded() == {(number, title) for number in (0, 2) for title in ("review", "answer")}
