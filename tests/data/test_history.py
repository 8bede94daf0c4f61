"""A score says whether its rows were trained on."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import COLOURS, picture, read_jsonl, succeed, text_rows, updates, write_jsonl
from tests.release.test_0_1_0 import FIXTURES


def add_photos(numbers):
    for number in numbers:
        name = list(COLOURS)[number % 3]
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        picture(number, colour=COLOURS[name]).save(f"photos/{name}/{number}.png")


@pytest.fixture
def first(train):
    add_photos(range(12))
    return train(
        dataset="photos", prompt="Colour?", validation_fraction=0.25, epochs=1, samples=0, output_path="first"
    )


def score(adapter="first", **options):
    return succeed("eval", **{"adapter_path": adapter, "dataset": "photos", "max_new_tokens": 1} | options)


def test_eval_scores_the_held_out_rows_after_renaming_reordering_and_adding(first, capsys):
    for number, path in enumerate(sorted(Path("photos").rglob("*.png"), reverse=True)):
        path.rename(path.with_name(f"renamed-{number}.png"))
    add_photos(range(20, 25))
    shutil.copytree("first/checkpoints/step-0000003", "elsewhere")
    for adapter in ("first", "elsewhere"):
        result = score(adapter)
        assert result["rows"] == 3
        assert result["seen_in_training"] == 0
        assert result["loss"] == pytest.approx(first["validation_loss"], abs=1e-4)
    assert "not the 9 that it learned from or the 5 added since" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"all_rows": True}, {"split": "train"}, {"all_rows": True, "prompt": "Hm?"}]
)
def test_scored_rows_that_were_trained_on_are_counted(first, options, capsys):
    result = score(**options)
    assert (result["rows"], result["seen_in_training"]) == (12, 9)
    assert "9 of these 12 rows were seen in training" in capsys.readouterr().err
    assert "9 of these 12 rows" in Path("first/eval/report.html").read_text()


@pytest.mark.parametrize("options", [{}, {"validation_fraction": 0.25, "seed": 5}])
def test_a_later_run_keeps_the_held_out_rows_out(first, train, options):
    result = train(adapter_path="first", dataset="photos", epochs=1, samples=0, **options)
    assert sum(line["examples"] for line in updates("run")) == 9
    assert result["baseline_validation_loss"] == pytest.approx(first["validation_loss"], abs=1e-4)
    assert [score("run")[key] for key in ("rows", "seen_in_training")] == [3, 0]


def test_new_validation_rows_are_ones_that_no_run_has_seen(first, train):
    add_photos(range(20, 32))
    assert (
        train(adapter_path="first", dataset="photos", validation_fraction=0.25, steps=1, samples=0)[
            "seen_in_training"
        ]
        == 0
    )
    assert [score("run")[key] for key in ("rows", "seen_in_training")] == [6, 0]


def test_all_rows_trains_on_the_held_out_rows_and_the_record_follows(first, train):
    train(adapter_path="first", dataset="photos", epochs=1, all_rows=True)
    assert [score("run")[key] for key in ("rows", "seen_in_training")] == [12, 12]


def test_text_rows_are_recognised_too(models, train, capsys):
    rows = text_rows(8)
    result = train(model_path=models("qwen2").path, dataset=rows[:6], validation_dataset=rows[5:], steps=2)
    assert result["seen_in_training"] == 1
    assert "with 1 row seen in training" in capsys.readouterr().err
    result = score("run", dataset=write_jsonl(Path("rows.jsonl"), rows[::-1]))
    assert (result["rows"], result["seen_in_training"]) == (3, 1)
    assert [line["row"] for line in read_jsonl("run/eval/predictions.jsonl")] == [1, 2, 3]


def test_the_split_of_a_first_release_run_is_derived_or_called_unknown(tmp_path, capsys):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    released = json.loads(Path("expected.json").read_text())["results"]["lora"]["validation_loss"]
    assert score("finished")["loss"] == pytest.approx(released, abs=1e-4)
    Path("photos").rename("moved")
    assert [score("finished", dataset="moved")[key] for key in ("rows", "seen_in_training")] == [3, 0]
    succeed("lora", adapter_path="finished", dataset="moved", epochs=1, output_path="run")
    assert sum(line["examples"] for line in updates("run")) == 9
    next(Path("moved").rglob("*.png")).unlink()
    assert [score("finished", dataset="moved")[key] for key in ("rows", "seen_in_training")] == [11, None]
    assert "It is unknown whether" in capsys.readouterr().err
