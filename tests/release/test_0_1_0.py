"""What release 0.1.0 wrote still opens, and what was written against it still runs."""

import json
import shutil
from pathlib import Path

import pytest

import mlx_stable
from tests.data.exports import voc
from tests.helpers import adapter_vector, assert_close, command, losses, succeed, updates, write_jsonl
from tests.release.comparing import ROUNDING, assert_same_shape
from tests.release.record import flags_of
from tests.release.runs import RUNS_0_1_0 as RUNS

FIXTURES = Path(__file__).with_name("0.1.0")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
DATA = {name: RUNS["sft"][name] for name in ("model_path", "dataset", "prompt")}


@pytest.fixture(autouse=True)
def released_files(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_gives_the_released_losses(name):
    mlx_stable.train(**RUNS[name], output_path="run")
    assert_close(losses("run"), EXPECTED["losses"][name], 0.02 if name == "float16" else ROUNDING)
    assert updates("run")[0].keys() >= set(EXPECTED["log_keys"])


def test_a_stopped_run_resumes_to_the_released_adapter():
    assert succeed("lora", output_path="stopped", resume=True)["steps"] == 6
    assert_close(losses("stopped"), EXPECTED["losses"]["sft"], ROUNDING)
    assert_close(adapter_vector("stopped"), adapter_vector("finished"), 1e-4)


@pytest.mark.parametrize("change", [{"context": "Now read."}, {"videos": ["now refused.mp4"]}])
def test_an_older_run_whose_rows_are_read_differently_says_how_to_go_on(change):
    rows = [{"image": str(path), "label": path.parent.name} | change for path in Path("photos").glob("*/*")]
    status, result = command(
        "lora", output_path="stopped", resume=True, dataset=write_jsonl(Path("rows.jsonl"), rows)
    )
    assert (status, "now read differently" in result["error"]) == (2, True)
    assert "--adapter-path stopped and a new --output-path" in result["error"]


@pytest.mark.parametrize("xml", [voc(), "<shapes/>"])
def test_an_older_run_on_class_folders_that_now_mean_something_else_says_so(xml):
    next(Path("photos").glob("*/*")).with_suffix(".xml").write_text(xml)
    status, result = command("lora", output_path="stopped", resume=True)
    assert (status, "now read differently" in result["error"]) == (2, True)


@pytest.mark.parametrize("adapter", ["finished", "finished/checkpoints/step-0000006", "exported"])
def test_an_adapter_gives_the_released_logits(adapter):
    for model in (
        mlx_stable.load_model("model", "float32", adapter),
        mlx_stable.load_model(path=Path("model"), dtype="float32", adapter_path=Path(adapter)),
    ):
        assert_close(model.logits(input_ids=[[1, 60, 70]])[0, -1, :16], EXPECTED["logits"], ROUNDING)


@pytest.mark.parametrize("kind", ["peft", "merged", "transformers"])
def test_an_adapter_exports_over_an_earlier_export(kind):
    how = {"format": kind, "merged_precision": None if kind == "peft" else "float32"}
    succeed("export", adapter_path="finished", output_path="exported", overwrite=True, **how)
    model = ("model", "float32", "exported") if kind == "peft" else ("exported", "float32")
    logits = mlx_stable.load_model(*model).logits(input_ids=[[1, 60, 70]])
    assert_close(logits[0, -1, :16], EXPECTED["logits"], ROUNDING)
    assert Path("exported/adapter_config.json").exists() == (kind == "peft")


def test_a_run_is_replaced_whole():
    succeed("lora", **DATA, steps=1, output_path="finished", overwrite=True)
    assert [path.name for path in Path("finished/checkpoints").iterdir()] == ["step-0000001"]
    assert (len(updates("finished")), list(Path("finished").glob("eval/*"))) == (1, [])


@pytest.mark.parametrize("name", EXPECTED["flags"])
def test_every_flag_is_still_there(name):
    assert set(flags_of(name)) >= set(EXPECTED["flags"][name])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lora", RUNS["sft"]),
        ("eval", {"adapter_path": "finished", "dataset": "photos", "max_new_tokens": 3}),
        ("export", {"adapter_path": "finished", "format": "peft", "output_path": "new"}),
        ("check", DATA),
        ("probe", DATA),
        ("doctor", {"model_path": "model"}),
    ],
)
def test_every_json_key_is_still_there(name, options):
    assert_same_shape(succeed(name, **options), EXPECTED["results"][name], name)


def test_the_python_names_are_still_there():
    names = {"InputError", "UnstableTrainingError", "__version__", "load_model", "train"}
    assert set(mlx_stable.__all__) >= names
    assert issubclass(mlx_stable.InputError, ValueError)
    assert issubclass(mlx_stable.UnstableTrainingError, RuntimeError)
    Path("run.yaml").write_text("steps: 1\n")
    seen = []
    result = mlx_stable.train(**DATA, config="run.yaml", epochs=None, callbacks=[seen.append])
    assert isinstance(result, dict)
    assert json.loads(json.dumps(result))["loss"] == next(line["loss"] for line in seen if "step" in line)
