"""What release 0.2.0 wrote still opens and goes on, and what was written against it still runs."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import mlx_stable
from mlx_stable.terminal import peer_flags
from tests.helpers import assert_close, command, losses, read_jsonl, succeed, updates
from tests.release.comparing import ROUNDING, assert_same_shape
from tests.release.record import SHORT, copy_shared_inputs, flags_of
from tests.release.runs import RUNS_0_2_0 as RUNS
from tests.release.runs import TASKS

FIXTURES = Path(__file__).with_name("0.2.0")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
DATA = {name: TASKS["label"][name] for name in ("model_path", "dataset", "prompt")}
ANSWERS = [(row["file"], row["answer"]) for row in EXPECTED["tasks"]["label"]["predict"]["predictions"]]


@pytest.fixture(autouse=True)
def released_files(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    copy_shared_inputs(tmp_path)


@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_gives_the_released_losses(name):
    mlx_stable.train(**RUNS[name], output_path="run")
    assert_close(losses("run"), EXPECTED["losses"][name], ROUNDING)
    assert updates("run")[0].keys() >= set(EXPECTED["log_keys"][name])


@pytest.mark.parametrize("name", ["grpo", "full"])
def test_a_stopped_run_resumes_to_the_released_losses(name):
    result = succeed("lora", output_path=f"stopped-{name}", resume=True)
    assert_close(losses(f"stopped-{name}"), EXPECTED["losses"][name], ROUNDING)
    assert_same_shape(result, EXPECTED["tasks"]["label"]["lora"] | {"scores": {}, "verdict": None}, "lora")


def test_a_stopped_sweep_ends_as_the_release_would_have_ended_it():
    result, released = (
        succeed("sweep", output_path="stopped-sweep", resume=True),
        EXPECTED["results"]["sweep"],
    )
    assert_same_shape(result, released, "sweep")
    for found, expected in zip(result["trials"], released["trials"], strict=True):
        assert (found["number"], found["status"]) == (expected["number"], expected["status"])
        assert_close(found["validation_loss"], expected["validation_loss"], ROUNDING)


@pytest.mark.parametrize("task", TASKS)
def test_an_adapter_of_each_task_gives_the_released_answers_keys_and_columns(task):
    released = EXPECTED["tasks"][task]
    data = {"dataset": TASKS[task]["dataset"], "box_format": "xyxy" if task == "detection" else None}
    scores = succeed("eval", adapter_path=task, **data, **SHORT)
    assert_same_shape(scores, released["eval"], "eval")
    assert_close(scores["loss"], released["eval"]["loss"], ROUNDING)
    assert (scores["task"], scores["seen_in_training"]) == (task, 0)
    for row, expected in zip(read_jsonl(scores["predictions_path"]), released["eval_rows"], strict=True):
        assert_same_shape(row, expected, "predictions.jsonl")
        assert row["prediction"] == expected["prediction"]
    answered = succeed("predict", "photos", adapter_path=task, **SHORT)
    assert_same_shape(answered, released["predict"], "predict")
    for row, expected in zip(answered["predictions"], released["predict"]["predictions"], strict=True):
        assert (list(row)[: len(expected)], row["answer"]) == (list(expected), expected["answer"])


@pytest.mark.parametrize("name", ["half.csv", "half.jsonl"])
def test_a_half_written_answer_file_is_finished(name):
    options = {"adapter_path": "label", "output_path": name, **SHORT}
    assert "another adapter" in command("predict", "photos", **options, prompt="Other?")[1]["error"]
    result = succeed("predict", "photos", **options)
    assert (result["answered_before"], result["answered"]) == (6, 6)
    with Path(name).open(newline="") as file:
        rows = list(csv.DictReader(file)) if name == "half.csv" else read_jsonl(name)
    assert [(row["file"], row["answer"]) for row in rows] == ANSWERS
    assert succeed("predict", "photos", **options)["answered"] == 0


def test_an_export_answers_as_it_did_and_can_be_replaced():
    logits = mlx_stable.load_model("exported", "float32").logits(input_ids=[[1, 60, 70]])
    assert_close(logits[0, -1, :16], EXPECTED["exported_logits"], ROUNDING)
    rows = succeed("predict", "photos", model_path="exported", **SHORT)["predictions"]
    assert [(row["file"], row["answer"]) for row in rows] == ANSWERS
    result = succeed("export", adapter_path="label", format="merged", output_path="exported", overwrite=True)
    assert_same_shape(result, EXPECTED["results"]["export"], "export")


@pytest.mark.parametrize("name", EXPECTED["flags"])
def test_every_flag_is_still_there(name):
    assert set(flags_of(name)) >= set(EXPECTED["flags"][name])
    assert set(peer_flags.NAMES) >= set(EXPECTED["peer_flags"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("check", DATA | {"suspects": True, "validation_fraction": 0.25}),
        ("probe", DATA),
        ("doctor", {"model_path": "model"}),
    ],
)
def test_every_json_key_is_still_there(name, options):
    assert_same_shape(succeed(name, **options), EXPECTED["results"][name], name)


def test_the_python_names_are_still_there():
    assert set(mlx_stable.__all__) >= {"EvalResult", "TrainResult", "evaluate", "load_model", "train"}
    model = mlx_stable.load_model(path="label", dtype="float32", adapter_path=None)
    sampling = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "seed": None}
    assert model.generate(prompt=None, images=[ANSWERS[0][0]], **SHORT, **sampling) == ANSWERS[0][1]


def test_overwriting_an_answer_file_with_no_record_of_corrections_keeps_a_copy():
    before = Path("half.csv").read_bytes()
    result = succeed(
        "predict", "photos", adapter_path="label", output_path="half.csv", overwrite=True, **SHORT
    )
    assert (result["answered"], Path("half-earlier.csv").read_bytes()) == (12, before)


def test_an_export_with_no_record_of_its_rows_says_so(capsys):
    assert succeed("eval", **DATA | {"model_path": "exported"}, **SHORT)["seen_in_training"] is None
    assert "unknown whether" in capsys.readouterr().err
