"""A run's work survives whatever ends it."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from mlx_stable import InputError
from tests import processes
from tests.helpers import (
    adapter_vector,
    command,
    events,
    flags,
    losses,
    picture,
    succeed,
    updates,
    write_colours,
)


def saved_steps(folder="run"):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*"))


def at_step(step, action):
    return [lambda record: record.get("step") == step and action()]


def test_a_hang_up_saves_and_exits(usual):
    hang_up = (signal.SIGHUP, str(usual["output_path"] / "metrics"), 6)
    assert processes.finish(processes.start(flags(usual | {"steps": 12}), "run.log", None, hang_up)) == 129
    assert saved_steps() == [len(updates("run"))] < [12]


def test_under_nohup_a_hang_up_is_ignored(train):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(steps=3, callbacks=at_step(1, lambda: os.kill(os.getpid(), signal.SIGHUP)))["steps"] == 3
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_a_run_trains_on_through_a_closed_pipe(usual):
    arguments = [sys.executable, "-m", "mlx_stable.lora", "--json", *flags(usual | {"steps": 5})]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
    assert (process.returncode, saved_steps()) == (0, [5])


def test_a_slow_run_is_saved_at_least_every_ten_minutes(train, monkeypatch):
    clock, passed = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock() + passed[0])

    def four_minutes_an_update(record):
        passed[0] += 240 * ("step" in record)

    train(steps=7, keep_checkpoints=9, callbacks=[four_minutes_an_update])
    assert saved_steps() == [2, 4, 6, 7]


def test_a_finished_run_goes_on_as_if_it_had_been_that_long(train, capsys):
    usual = {"lr_schedule": "constant", "warmup": 0, "validation_fraction": 0.25, "samples": 0}
    train(**usual, epochs=3, output_path="whole")
    train(**usual, epochs=1)
    assert succeed("lora", output_path="run", resume=True, epochs=3)["steps"] == 9
    assert "constant schedule of the longer run" in capsys.readouterr().err
    assert losses("run") == losses("whole")
    assert np.array_equal(adapter_vector("run"), adapter_vector("whole"))
    assert succeed("lora", output_path="run", resume=True)["steps"] == 9
    assert "can only be made longer" in command("lora", output_path="run", resume=True, steps=4)[1]["error"]


def test_a_longer_run_takes_up_the_longer_schedule(train):
    train(steps=8, warmup=0, output_path="whole")
    train(steps=4, warmup=0)
    succeed("lora", output_path="run", resume=True, steps=8)
    rates, expected = ([line["learning_rate"] for line in updates(at)] for at in ("run", "whole"))
    assert rates[4:] == expected[4:]
    assert "from 0.0015 to 0.005" in events("run", "extended")[0]["message"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("change", ["moved", "edited"])
def test_a_photo_that_changes_is_named_after_a_save(train, tmp_path, change, workers):
    usual = {"dataset": write_colours(tmp_path / "data"), "epochs": 4, "workers": workers}
    photo = tmp_path / "data/5.png"
    original = photo.read_bytes()
    train(**usual, output_path="whole", no_feature_cache=True)
    spoil = photo.unlink if change == "moved" else lambda: picture(99).save(photo)
    with pytest.raises(InputError, match=r"row 6: .*5\.png.*Saved step"):
        train(**usual, callbacks=at_step(3, spoil))
    assert saved_steps() == [len(updates("run"))] < [12]
    photo.write_bytes(original)
    train(**usual, resume=True)
    assert losses("run") == losses("whole")


@pytest.mark.parametrize("failure", [RuntimeError, MemoryError, KeyboardInterrupt])
def test_any_failure_in_the_loop_saves_first(train, failure):
    def fail():
        raise failure

    with pytest.raises(failure):
        train(steps=9, callbacks=at_step(2, fail))
    assert (saved_steps(), Path("run/adapters.safetensors").exists()) == ([2], True)


def test_a_failure_during_validation_is_validated_again_on_resume(train, tmp_path):
    usual = {"validation_dataset": write_colours(tmp_path / "held", 2, 50), "epochs": 2, "samples": 1}
    whole = train(**usual, output_path="whole")
    with pytest.raises(InputError, match="Saved step 3"):
        train(**usual, callbacks=at_step(3, lambda: Path("held").rename("away")))
    Path("away").rename("held")
    assert train(**usual, resume=True)["validation_loss"] == whole["validation_loss"]
    assert [event["after_step"] for event in events("run", "validation")] == [0, 3, 6]


def test_checkpoints_reach_the_disk_itself_on_macos(train, monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, request: calls.append(request))
    monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("fsync stops at the drive's cache"))
    train(steps=1)
    assert calls.count(51) >= 7
