"""Every command with the dtype that this device gets. The other tests pin float32."""

import json
from pathlib import Path

import numpy as np
import pytest

import mlx_stable
from mlx_stable.models.precision import resolve_dtype
from tests.helpers import FROM_DISK, assert_close, command, force_plan, losses, succeed, updates

pytestmark = pytest.mark.automatic_dtype


@pytest.mark.parametrize("name", ["idefics3", "mllama", "qwen2_5_vl", "qwen3_5", "gemma3"])
def test_a_run_follows_float32_resumes_and_is_scored_and_exported(models, train, colours, name):
    usual = {"model_path": models(name).path, "quantize": 4, "learning_rate": 1e-3, "split": "train[:4]"}
    train(**usual, steps=2, lr_schedule="constant")
    result = train(**usual, steps=3, resume=True)
    train(**usual, steps=3, lr_schedule="constant", dtype="float32", output_path="wide")
    assert_close(losses("run"), losses("wide"), 0.15)
    assert json.loads(Path("run/run.json").read_text())["resolved"]["dtype"] == resolve_dtype("auto")
    assert (updates("run")[0]["loss_scale"] > 1) == (resolve_dtype("auto") == "float16")
    assert result["planned_memory_bytes"] > 0
    scores = mlx_stable.evaluate(adapter_path="run", dataset=colours, split="train[:4]", max_new_tokens=2)
    assert scores["loss"] < scores["base"]["loss"]
    exported = succeed("export", adapter_path="run", format="merged", output_path="out")
    assert exported["precision"] == "float32"  # Four bits would round so small an update away.
    assert exported["max_logit_difference"] < 1e-4


def test_a_run_from_disk_learns(train, monkeypatch):
    force_plan(monkeypatch, **FROM_DISK, encodes_first=True)
    train(steps=4, split="train[:4]")
    assert (np.diff(losses("run")) < 0).all()


def test_the_probe_and_doctor_run(usual, quick_compiler):
    assert succeed("probe", **usual)["loader_seconds"] > 0
    result = command("doctor")[1]
    assert result["automatic_dtype"] == resolve_dtype("auto")
    assert {check["name"] for check in result["checks"] if not check["passed"]} <= {"BLAS"}
