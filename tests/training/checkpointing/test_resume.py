import errno
import json
import signal
from pathlib import Path

import numpy as np
import pytest

from mlx_stable import InputError
from mlx_stable.core import device_errors, host, storage
from mlx_stable.training.checkpointing import run_folder
from tests import processes
from tests.helpers import (
    adapter_vector,
    command,
    exhaustive,
    flags,
    read_jsonl,
    succeed,
    text_rows,
    updates,
    write_jsonl,
)
from tests.tiny import edit_json


@pytest.fixture
def run(models, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", text_rows(10))
    return {
        **{"model_path": models("qwen2").path, "dataset": data, "output_path": tmp_path / "run", "steps": 8},
        **{
            "batch_size": 3,
            "learning_rate": 1e-2,
            "lora_dropout": 0.2,
            "save_every": 2,
            "keep_checkpoints": 2,
        },
    }


def same_as(folder, unbroken):
    steps, expected = ([(line["step"], line["loss"]) for line in updates(at)] for at in (folder, unbroken))
    return steps == expected and np.array_equal(adapter_vector(folder), adapter_vector(unbroken))


def stop_at(step):
    def callback(record):
        if record.get("step") == step:
            raise KeyboardInterrupt

    return [callback]


@pytest.mark.parametrize("kills", [6, exhaustive(20)])
def test_kill_9_at_any_moment_resumes_to_the_same_adapter(run, tmp_path, kills):
    run |= {"validation_fraction": 0.2, "samples": 0}
    whole = str(run["output_path"])
    assert (
        processes.finish(processes.start(flags(run), "whole.log", signal_at=(signal.SIGKILL, whole, 0))) == 0
    )
    operations, during_a_save = json.loads(Path("whole.count").read_text()), 0
    for moment in np.random.default_rng(0).choice(np.arange(1, operations), kills, replace=False):
        folder = tmp_path / f"killed-{moment}"
        child = processes.start(
            flags(run | {"output_path": folder}), "killed.log", None, (signal.SIGKILL, str(folder), moment)
        )
        assert processes.finish(child) == -signal.SIGKILL
        during_a_save += (folder / "checkpoints/.partial").exists()
        succeed("lora", **run | {"output_path": folder}, resume=True)
        assert same_as(folder, whole), moment
    assert during_a_save >= kills // 4


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_first(run, number, status):
    succeed("lora", **run | {"output_path": "whole"})
    child = processes.start(
        flags(run | {"save_every": 99}), "run.log", None, (number, str(run["output_path"] / "metrics"), 6)
    )
    assert processes.finish(child) == status
    done = len(updates("run"))
    assert 0 < done < 8
    assert f"Saved step {done}" in Path("run.log").read_text()
    succeed("lora", output_path="run", resume=True)
    assert same_as("run", "whole")


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"objective": "dpo"}], ids=str)
def test_other_kinds_of_run_resume_bit_for_bit(run, train, options):
    if "objective" in options:
        run["dataset"] = [
            {"prompt": row["question"], "chosen": row["answer"], "rejected": "no"} for row in text_rows(10)
        ]
    train(**run | options | {"output_path": "whole"})
    with pytest.raises(KeyboardInterrupt):
        train(**run | options, callbacks=stop_at(5))
    train(**run | options, resume=True)
    assert same_as("run", "whole")


def test_a_full_disk_leaves_the_last_checkpoint(run, monkeypatch):
    succeed("lora", **run | {"output_path": "whole"})
    write, saves = storage.write_atomically, []

    def until_full(path, *arguments, **keywords):
        saves.extend([path] * (path.name == "optimizer.safetensors"))
        if len(saves) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write_atomically", until_full)
        status, result = command("lora", **run)
    assert (status, "No space left" in result["error"]) == (2, True)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-0000002"]
    succeed("lora", **run, resume=True)
    assert same_as("run", "whole")


def test_a_damaged_checkpoint_gives_way_to_the_one_before(run):
    succeed("lora", **run | {"output_path": "whole"})
    succeed("lora", **run)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-0000006", "step-0000008"]
    Path("run/checkpoints/step-0000008/optimizer.safetensors").write_bytes(b"")
    succeed("lora", **run, resume=True)
    assert same_as("run", "whole")


def test_a_resume_names_what_changed(run, models):
    succeed("lora", **run)
    assert (
        "--learning-rate was 0.01 and is now 0.5"
        in command("lora", **run | {"learning_rate": 0.5}, resume=True)[1]["error"]
    )
    assert (
        "--model-path"
        in command("lora", **run | {"model_path": models("qwen3").path}, resume=True)[1]["error"]
    )
    rows = read_jsonl(run["dataset"])
    write_jsonl(run["dataset"], rows[:-1])
    assert "from 10 to 9 rows" in command("lora", **run, resume=True)[1]["error"]
    write_jsonl(run["dataset"], rows[::-1])
    assert "its text, its images or their order" in command("lora", **run, resume=True)[1]["error"]


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-0000008/state.json"])
def test_a_newer_format_is_refused(run, file):
    succeed("lora", **run)
    edit_json(Path("run", file), lambda content: content.update(format_version=content["format_version"] + 2))
    assert "Upgrade mlx_stable" in command("lora", **run, resume=True)[1]["error"]


def test_a_run_is_replaced_only_on_request_and_only_by_one_that_can_start(run):
    succeed("lora", **run)
    before = adapter_vector("run")
    Path("run/notes.txt").write_text("mine")
    assert "--overwrite" in command("lora", **run)[1]["error"]
    assert command("lora", **run | {"dataset": "absent.jsonl"}, overwrite=True)[0] == 2
    assert np.array_equal(adapter_vector("run"), before)
    succeed("lora", **run | {"steps": 1}, overwrite=True)
    assert (len(updates("run")), Path("run/notes.txt").read_text()) == (1, "mine")


def test_two_live_runs_cannot_share_a_folder(run):
    with run_folder.claim(run["output_path"]):
        assert "Another run is using" in command("lora", **run, overwrite=True)[1]["error"]


def test_a_mac_is_kept_awake_for_as_long_as_this_process_lives(tmp_path, monkeypatch):
    started = []

    class Helper:
        def __init__(self, arguments):
            started.append(arguments)

        def terminate(self):
            started.append("ended")

        wait = terminate

    monkeypatch.setattr(host.sys, "platform", "darwin")
    monkeypatch.setattr(host.shutil, "which", lambda name: name)
    monkeypatch.setattr(host.subprocess, "Popen", Helper)
    with host.staying_awake():
        assert started == [["caffeinate", "-i", "-w", str(host.os.getpid())]]
    assert started[-1] == "ended"


def test_the_gpu_watchdogs_error_becomes_advice():
    with pytest.raises(InputError, match="Turn the display off"), device_errors.explained():
        raise RuntimeError("[METAL] Command buffer execution failed: Impacting Interactivity")
