import json
import shutil
from pathlib import Path

import pytest

import mlx_stable
from mlx_stable.core import ownership
from mlx_stable.evaluation import classifier_file
from mlx_stable.export import hub
from mlx_stable.processing.features import FeatureSource
from tests.helpers import QUESTION, command, picture, read_jsonl, succeed, write_colours, write_jsonl

CALIBRATION = "labels.calibration"
FAMILIAR = "familiar.photos"
SCORED = 30


@pytest.fixture(scope="module")
def home(smol, tmp_path_factory):
    """A finished run, its data, and six new photos of which the last is of no colour that it knows."""
    home = tmp_path_factory.mktemp("trust")
    mlx_stable.train(
        model_path=smol.path,
        dataset=write_colours(home / "train", 24),
        validation_dataset=write_colours(home / "validation", 60, seed=100),
        output_path=home / "run",
        cache_dir=home / "cache",
        **{"steps": 30, "learning_rate": 1e-2, "no_image_splitting": True, "dtype": "float32"},
        **{"score_rows": SCORED, "validate_every": 30, "samples": 0, "max_new_tokens": 8},
    )
    write_colours(home / "new", 5, seed=200).unlink()
    picture(0, colour=(215, 215, 215)).save(home / "new/white.png")
    return home


@pytest.fixture
def copy(home):
    return Path(shutil.copytree(home / "run", "run"))


def predict(home, adapter=None, **options):
    return command("predict", str(home / "new"), adapter_path=adapter or home / "run", **options)


def said(capsys):
    return " ".join(" ".join(capsys.readouterr()).split())


def test_predict_and_eval_agree_and_encode_no_photo_twice(home, monkeypatch):
    encoded, encode = [], FeatureSource.encode
    monkeypatch.setattr(
        FeatureSource, "encode", lambda own, group: encoded.extend(group) or encode(own, group)
    )
    rows = predict(home)[1]["predictions"]
    assert len(encoded) == len(rows) == 6
    assert [row["review"] and "unfamiliar" in row["review"] for row in rows[-2:]] == [None, True]
    assert all(0 < row["calibrated_confidence"] <= (SCORED + 1) / (SCORED + 2) for row in rows)
    table = [{"image": row["file"], "question": QUESTION, "answer": "red"} for row in rows]
    for _ in ("answered", "from the result cache"):
        found = succeed(
            "eval", adapter_path=home / "run", dataset=write_jsonl(Path("t.jsonl"), table), output_path="e"
        )
        lines = read_jsonl(found["predictions_path"])
        for name in ("review", "calibrated_confidence"):
            assert [line[name] for line in lines] == pytest.approx([row[name] for row in rows], abs=1e-3)
        assert (found["unfamiliar"], found["seen_in_calibration"]) == (1, 0)
    assert len(encoded) == 12


def test_eval_counts_unchecked_answers_and_admits_to_its_own_rows(home, capsys):
    dataset = home / "validation/train.jsonl"
    found = succeed(
        "eval", adapter_path=home / "run", dataset=dataset, output_path="e", cache_dir=home / "cache"
    )
    loose, *strict = found["unchecked"]
    taken = [
        one for one in read_jsonl("e/predictions.jsonl") if one["calibrated_confidence"] >= loose["threshold"]
    ]
    assert len(taken) >= loose["rows"] >= SCORED
    assert [(one["threshold"], one["rows"], one["rows_needed"]) for one in strict] == [
        (None, 0, 59),
        (None, 0, 299),
    ]
    assert found["calibration_rows"] == found["seen_in_calibration"] == SCORED
    for text in (said(capsys), Path("e/report.html").read_text()):
        assert "could be taken unchecked" in text
        assert "30 of these 60 are rows that they were chosen on" in text
        assert "at least 59 validation rows" in text


def test_min_precision_marks_the_others_and_belongs_to_the_answer_file(home, copy, capsys):
    assert predict(home, copy, min_precision=0.9, output_path="a.jsonl")[0] == 0
    unsure = ["unsure" in (row["review"] or "") for row in read_jsonl("a.jsonl")]
    assert unsure[-1]
    assert not all(unsure)
    assert predict(home, copy, min_precision=0.9, output_path="a.jsonl")[1]["answered_before"] == 6
    assert "--overwrite" in predict(home, copy, min_precision=0.95, output_path="a.jsonl")[1]["error"]
    predict(home, copy, min_precision=0.95, output_path="a.jsonl", overwrite=True)
    assert all("unsure" in row["review"] for row in read_jsonl("a.jsonl"))
    assert "at least 59 validation rows, all right, and the run scored 30. The run has 30 more" in said(
        capsys
    )
    mlx_stable.train(output_path=copy, resume=True, score_rows=60)
    assert not all(row["review"] for row in predict(home, copy, min_precision=0.95)[1]["predictions"])


def test_another_prompt_gets_no_calibration(home, capsys):
    rows = predict(home, prompt="What is it?", min_precision=0.9)[1]["predictions"]
    assert all(row["calibrated_confidence"] is None and "unsure" in row["review"] for row in rows)
    assert said(capsys).count("another question") == 1


def test_a_calibration_is_not_used_after_the_weights_changed(home, copy):
    before = (copy / CALIBRATION).read_bytes()
    assert mlx_stable.train(output_path=copy, resume=True, steps=36, score_rows=0)["adapter_step"] == 36
    assert (copy / CALIBRATION).read_bytes() == before
    assert "before further training" in predict(home, copy, min_precision=0.9)[1]["error"]
    last = predict(home, copy)[1]["predictions"][-1]
    assert "calibrated_confidence" not in last
    assert "unfamiliar" in last["review"]


def test_files_that_do_not_apply_are_named_and_left_unused(home, copy, capsys, monkeypatch):
    assert "unfamiliar" not in json.dumps(predict(home, copy, max_image_size=24)[1])
    assert f"{FAMILIAR} is for another base model or other image settings" in said(capsys)
    assert "Leave out --quantize" in predict(home, copy, quantize=8, min_precision=0.9)[1]["error"]
    with monkeypatch.context() as patch:
        patch.setattr(classifier_file, "FORMAT_VERSION", 0)
        assert "Upgrade" in predict(home, copy, min_precision=0.9)[1]["error"]
    (copy / CALIBRATION).write_bytes((copy / CALIBRATION).read_bytes()[:-9])
    assert "is damaged" in predict(home, copy, min_precision=0.9)[1]["error"]
    (copy / CALIBRATION).unlink()
    assert "is missing" in predict(home, copy, min_precision=0.9)[1]["error"]


def test_any_task_knows_its_photos_and_those_of_its_starting_adapter(home):
    Path("white").mkdir()
    for number in range(12):
        picture(number + 1, colour=(215, 215, 215)).save(f"white/{number}.png")
    rows = [{"image": f"white/{n}.png", "question": "Say.", "answer": f"Number {n}"} for n in range(12)]
    dataset = write_jsonl(Path("white.jsonl"), rows)
    mlx_stable.train(adapter_path=home / "run", dataset=dataset, output_path="text", epochs=1, task="text")
    picture(0, colour=(40, 40, 40)).save("black.png")
    inputs = [str(home / "train/0.png"), "white/0.png", "black.png"]
    found = succeed("predict", *inputs, adapter_path="text", max_new_tokens=2)["predictions"]
    assert ["unfamiliar" in (row["review"] or "") for row in found] == [False, False, True]
    assert "task is text" in predict(home, "text", min_precision=0.9)[1]["error"]


def test_the_files_are_ours_and_stay_out_of_exports(home):
    succeed("export", adapter_path=home / "run", format="peft", output_path="out")
    for name in (CALIBRATION, FAMILIAR):
        assert ownership.is_ours(home / "run" / name)
        assert not (Path("out") / name).exists()
        assert not hub._is_shared(name)


def test_the_winner_of_a_sweep_is_calibrated(home, usual):
    options = usual | {"steps": 2, "learning_rate": None, "validation_fraction": 0.25, "samples": 0}
    succeed("sweep", "--try", "learning_rate=1e-2,1e-3", **options)
    assert predict(home, usual["output_path"])[1]["predictions"][0]["calibrated_confidence"] > 0


def test_a_fully_tuned_model_is_calibrated_as_a_model_too(home, train):
    path = train(full_fine_tuning=True, steps=1, validation_fraction=0.25, samples=0)["output_path"]
    rows = succeed("predict", str(home / "new/0.png"), model_path=path)["predictions"]
    assert rows[0]["calibrated_confidence"] > 0
