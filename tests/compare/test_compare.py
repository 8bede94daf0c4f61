"""The command, on a first and a second week of photos."""

import json
import shutil
import weakref
from pathlib import Path

import pytest

import mlx_stable
from mlx_stable.session import session
from tests.helpers import COLOURS, ROOT, command, picture, read_jsonl, succeed, write_jsonl
from tests.release.record import copy_shared_inputs
from tests.tiny import edit_json

RELEASES = ROOT / "tests/release"
SHORT = {"max_new_tokens": 6}


def add_photos(folder, name, seeds):
    (folder / name).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        picture(seed, colour=COLOURS[name]).save(folder / name / f"{seed}.png")


@pytest.fixture(scope="module")
def weeks(smol, tmp_path_factory):
    """`old` knows red and green. `new` has more photos, blue, and another prompt, image size and hold-out."""
    root = tmp_path_factory.mktemp("weeks")
    usual = {"model_path": smol.path, "dataset": root / "photos", "cache_dir": root / "cache", "samples": 0}
    usual |= {"learning_rate": 1e-2, "dtype": "float32", "compile": "off", "no_image_splitting": True}
    usual |= {"validation_fraction": 0.5, "validate_every": 100}
    for name in ("red", "green"):
        add_photos(root / "photos", name, range(6))
    mlx_stable.train(**usual, output_path=root / "old", prompt="Colour?", classes="red,green", steps=40)
    for name in COLOURS:
        add_photos(root / "photos", name, range(6, 24 if name == "blue" else 10))
    changed = {"prompt": "Which <b>one</b>?", "max_image_size": 32, "seed": 1, "steps": 80}
    mlx_stable.train(**usual, **changed, output_path=root / "new")
    return root


@pytest.fixture
def loads(monkeypatch):
    """For each model that gets loaded: whether it is quantized, and whether the one before is in memory."""
    seen, loaded, load = [], [lambda: None], session.load_weights

    def watched(*given):
        seen.append((bool(given[2]), loaded[-1]() is not None))
        model = load(*given)
        loaded.append(weakref.ref(model.module))
        return model

    monkeypatch.setattr(session, "load_weights", watched)
    return seen


@pytest.fixture
def released():
    shutil.copytree(RELEASES / "0.2.0", ".", dirs_exist_ok=True)
    shutil.copytree(RELEASES / "0.1.0", "first", ignore=shutil.ignore_patterns("model", "photos"))
    copy_shared_inputs(Path())


def both(weeks):
    return str(weeks / "old"), str(weeks / "new")


def test_alone_it_loads_no_model_and_says_that_the_rows_differ(weeks, loads):
    result = succeed("compare", str(weeks))
    new, old = result["runs"]
    assert (loads, result["same_rows"], "best" in result) == ([], False, False)
    assert "on different rows, so" in result["message"]
    assert (old["settings"]["seed"], new["settings"]["seed"]) == (0, 1)
    assert new["settings"]["learned_classes"] == ["blue", "green", "red"]
    assert not {"learning_rate", "output_path"} & old["settings"].keys()
    assert (old["scored_rows"], old["scores"].keys() >= {"accuracy", "validation_loss"}) == (6, True)


def test_the_same_photos_under_another_prompt_are_the_same_rows(train):
    rows = [{"image": picture(n, colour=c), "label": name} for name, c in COLOURS.items() for n in range(2)]
    for name in ("a", "b"):
        train(dataset=rows, prompt=f"{name}?", output_path=name, steps=1, validation_fraction=0.5, samples=0)
    result = succeed("compare", "a", "b")
    assert result["same_rows"] is True
    assert "losses cannot be compared" in result["message"]


def test_the_second_week(weeks, loads):
    result = succeed("compare", *both(weeks), dataset=weeks / "photos")
    old, new = result["runs"]
    assert (result["best"], len(loads)) == (str(weeks / "new"), 1)
    assert (old["seen_in_training"], new["seen_in_training"]) == (6, 19)
    assert 19 < result["left_out"]["trained_on"] == 38 - result["rows"]
    blue = [run["scores"]["per_class"]["blue"] for run in (old, new)]
    assert [one["recall"] for one in blue] == [0, 1]
    assert sum(row["expected"] == "blue" for row in result["fixed"]) == blue[0]["expected"] > 0
    assert old["behind_leader"]["gain"] == pytest.approx(
        new["scores"]["accuracy"] - old["scores"]["accuracy"]
    )
    html = Path(result["report_path"]).read_text()
    assert html.count("data:image/jpeg") == len(result["fixed"]) + len(result["broken"])
    assert "0.0% (not taught)" in html
    assert "<b>one</b>" not in html
    assert f"What new broke (0), then what it fixed ({len(result['fixed'])})" in html


def test_each_adapter_scores_as_it_does_in_eval(weeks):
    for name in ("red", "green"):
        add_photos(Path("fresh"), name, range(50, 53))
    result = succeed("compare", *both(weeks), dataset="fresh", no_feature_cache=True)
    assert (result["rows"], result["best"]) == (6, None)
    for run in result["runs"]:
        alone = succeed("eval", adapter_path=run["path"], dataset="fresh", output_path="eval", **SHORT)
        assert run["scores"] == {name: alone[name] for name in run["scores"]}


def test_rows_that_are_left_out_are_counted_by_cause(weeks):
    add_photos(Path(), "red", [60, 61])
    rows = [{"image": str(path), "label": "red"} for path in sorted((weeks / "photos/red").iterdir())]
    rows += [{"image": "red/60.png", "label": "red"}, {"image": "red/61.png"}, {"image": "no.png"}]
    data = write_jsonl(Path("rows.jsonl"), rows)
    status, refused = command("compare", *both(weeks), dataset=data)
    assert (status, refused["error"].startswith("1 row cannot be used")) == (2, True)
    result = succeed("compare", *both(weeks), dataset=data, skip_bad_rows=True)
    assert result["left_out"] == {"trained_on": 11 - result["rows"], "unanswered": 1, "unusable": 1}


def test_another_quantization_is_loaded_in_its_turn(weeks, train, loads):
    train(steps=1, quantize=8, task="label")
    loads.clear()
    result = succeed("compare", both(weeks)[0], "run", both(weeks)[1], dataset=weeks / "photos", **SHORT)
    assert [is_quantized for is_quantized, _ in loads] == [False, True]
    assert loads[1] == (True, False)
    assert ([run["name"] for run in result["runs"]], result["interval_level"]) == (
        ["old", "run", "new"],
        0.975,
    )


def test_a_sweep_stands_for_its_trials_and_a_run_for_its_checkpoints(released):
    result = succeed("compare", "stopped-sweep")
    assert [run["settings"] for run in result["runs"]] == [{"learning_rate": x} for x in (1e-5, 1e-3, 1e-2)]
    assert "Training has not finished" in result["message"]
    trials = json.loads(Path("stopped-sweep/sweep.json").read_text())["trials"]
    assert result["runs"][0]["scores"] == {"validation_loss": trials[0]["validation_loss"]}
    result = succeed("compare", "first/finished/checkpoints", "first/stopped/checkpoints")
    assert [run["settings"]["checkpoint"] for run in result["runs"]] == [6, 3]
    assert result["runs"][0]["scores"] == {"validation_loss": pytest.approx(3.57007, abs=1e-4)}


def test_a_finished_sweep_beside_another_adapter_stands_for_its_winner(released):
    shutil.copytree("label", "stopped-sweep", dirs_exist_ok=True)
    assert [run["name"] for run in succeed("compare", "text", "stopped-sweep")["runs"]][1:] == [
        "stopped-sweep"
    ]
    assert len(succeed("compare", "stopped-sweep")["runs"]) == 3


def test_a_log_of_an_earlier_release_gives_its_score_from_the_verdict(weeks):
    shutil.copytree(weeks / "old", "old")
    lines = read_jsonl("old/metrics.jsonl")
    recorded, _, _ = (lines[-1].pop(name) for name in ("scores", "scored_rows", "rows_digest"))
    write_jsonl(Path("old/metrics.jsonl"), lines)
    result = succeed("compare", "old", str(weeks / "old"))
    assert result["runs"][0]["scores"]["accuracy"] == pytest.approx(recorded["accuracy"], abs=1e-3)
    assert result["same_rows"] is True


def test_adapters_of_earlier_releases_and_other_tools_are_scored(released, loads):
    Path("theirs").mkdir()
    shutil.copy("label/adapters.safetensors", "theirs")
    shape = json.loads(Path("label/adapter_config.json").read_text())["lora_parameters"]
    Path("theirs/adapter_config.json").write_text(json.dumps({"lora_parameters": shape, "iters": 7}))
    names = "first/finished", "label", "first/exported", "theirs"
    assert succeed("compare", *names)["runs"][3]["settings"]["steps"] == 7
    result = succeed("compare", *names, dataset="photos", prompt="What colour is this?", **SHORT)
    assert [run["seen_in_training"] for run in result["runs"]] == [9, 9, None, None]
    assert (result["rows"], len(loads)) == (3, 1)
    assert "unknown which rows exported and theirs saw" in result["message"]


@pytest.mark.parametrize("task", ["text", "json", "detection"])
def test_an_adapter_ties_with_its_copy_in_every_task(released, task):
    shutil.copytree(task, "copy")
    data = {"dataset": f"{task}.jsonl", "box_format": "xyxy" if task == "detection" else None}
    result = succeed("compare", task, "copy", **data, **SHORT)
    assert (result["task"], result["rows"], result["best"]) == (task, 3, None)
    assert (result["fixed"], result["broken"]) == ([], [])


def test_adapters_that_read_other_answers_are_refused(released):
    rows = [row | {"note": "so"} for row in read_jsonl("text.jsonl")]
    shutil.copytree("text", "copy")
    edit_json(
        Path("copy/adapter_config.json"), lambda saved: saved["preprocessing"].update(answer_column="note")
    )
    status, result = command("compare", "text", "copy", dataset=write_jsonl(Path("rows.jsonl"), rows))
    assert (status, "copy reads 'so'" in result["error"], "--answer-column" in result["error"]) == (
        2,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name two adapters"),
        (["label", "./label/"], "only one adapter"),
        (["label", "absent"], "does not exist"),
        (["label", "text", "photos"], "put --dataset before it"),
        (["label", "text", "text.jsonl"], "put --dataset before it"),
        (["label", "exported"], "is a whole model"),
        (["label", "first/finished", "--dataset", "photos", "--split", "train[:1]"], "No row is left"),
        (["label", "text", "--dataset", "photos", "--output-path", "label"], "holds a run"),
    ],
)
def test_bad_input_gets_a_message_before_any_model_loads(released, loads, words, message):
    status, result = command("compare", *words)
    assert (status, loads) == (2, [])
    assert message in result["error"]
