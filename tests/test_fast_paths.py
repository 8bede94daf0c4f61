"""A fast path that the device rejects costs speed, and never the run."""

import json
from pathlib import Path

import pytest

import mlx_stable
from mlx_stable.models import fast_paths
from tests import faults, processes
from tests.helpers import (
    assert_close,
    command,
    events,
    losses,
    picture,
    succeed,
    text_rows,
    write_jsonl,
)
from tests.training.test_distributed import statuses, two_ranks

pytestmark = pytest.mark.falls_back


def turned_off(folder):
    return [line["fast_path"] for line in events(folder, "fallback")]


@pytest.mark.parametrize("when", ["measuring", "training"])
def test_rejected_attention_is_said_logged_and_stays_off_after_a_resume(train, monkeypatch, capsys, when):
    options = {"lr_schedule": "constant", "validation_fraction": 0.25, "max_new_tokens": 2}
    expected = train(**options, steps=4, output_path="sound", cache_dir="other")

    def plant(line):
        if line.get("step") == 1:
            faults.plant(monkeypatch.setattr, "attention", error=ValueError("[sdpa] no such kernel"))

    if when == "measuring":
        plant({"step": 1})
    train(**options, steps=3, callbacks=[plant])
    assert capsys.readouterr().err.count("rejected fused attention ([sdpa] no such kernel)") == 1
    with fast_paths.pinned():  # As in a new process, except that a second rejection would end the run.
        result = train(resume=True, steps=4)
    assert turned_off("run") == ["attention"]
    assert_close(losses("run"), losses("sound"))
    assert_close(result["validation_loss"], expected["validation_loss"])


def test_only_the_path_at_fault_is_turned_off(train, monkeypatch):
    train(steps=2, output_path="sound")
    calls = faults.plant(monkeypatch.setattr, "compile")
    train(steps=2, compile="on")
    assert (turned_off("run"), list(fast_paths.turned_off())) == (["compile"], ["compile"])
    assert (losses("run"), len(calls)) == (losses("sound"), 2)


def test_answers_survive_two_rejections(models, monkeypatch):
    picture().save("photo.png")
    options = {"model_path": models("qwen3_5").path, "prompt": "Say.", "max_new_tokens": 4}
    (expected,) = succeed("predict", "photo.png", **options)["predictions"]
    for name in ("attention", "recurrence"):
        faults.plant(monkeypatch.setattr, name)
    with fast_paths.pinned(may_fall_back=True):
        (row,) = succeed("predict", "photo.png", **options)["predictions"]
        assert sorted(fast_paths.turned_off()) == ["attention", "recurrence"]
    assert (row["answer"], row["confidence"]) == (
        expected["answer"],
        pytest.approx(expected["confidence"], 2e-3),
    )
    assert (
        mlx_stable.load_model(options["model_path"]).generate("Say.", "photo.png", max_new_tokens=4)
        == row["answer"]
    )


@pytest.mark.parametrize("message", ["Impacting Interactivity", "Insufficient Memory", "a fault of ours"])
def test_an_error_that_no_twin_avoids_turns_nothing_off(message):
    attempts = []

    def work():
        attempts.append(fast_paths.take("attention"))
        raise RuntimeError(message)

    with pytest.raises(RuntimeError, match=message):
        fast_paths.with_fallback(work)
    assert (attempts, fast_paths.turned_off()) == ([True, False] if "ours" in message else [True], {})


@pytest.mark.parametrize("full", [False, True])
def test_all_ranks_fall_back_together(models, monkeypatch, full):
    data = write_jsonl(Path("rows.jsonl").absolute(), text_rows())
    run = {"model_path": models("qwen2").path, "dataset": data, "steps": 4, "full_fine_tuning": full}
    succeed("lora", **run, output_path="alone")
    start = processes.start

    def with_a_fault_on_rank_1(arguments, log, environment, *rest):
        """It comes in the backward pass of an update, once some gradients have been exchanged."""
        fault = {faults.VARIABLE: "19" if full else "12"} if environment["MLX_RANK"] == "1" else {}
        return start(arguments, log, environment | fault, *rest)

    monkeypatch.setattr(processes, "start", with_a_fault_on_rank_1)
    assert statuses(two_ranks(run | {"output_path": "run"})) == [0, 0]
    assert (turned_off("run"), events("run", "fallback")[0]["after_step"] > 0) == (["attention"], True)
    assert list(json.loads(Path("run/run.json").read_text())["fast_paths_off"]) == ["attention"]
    assert_close(losses("run"), losses("alone"))


@pytest.mark.parametrize("name", ["recurrence", "compile"])
def test_in_doctor_a_rejection_is_a_failure(as_chip, quick_compiler, monkeypatch, name):
    faults.plant(monkeypatch.setattr, name)
    status, result = command("doctor")
    failed = {check["name"] for check in result["checks"] if not check["passed"]} - {"BLAS"}
    titles = fast_paths.NAMES[name], "every fast path"
    assert (status, failed) == (1, {f"updates and answers with {title}" for title in titles})
