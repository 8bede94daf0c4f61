"""The estimate of the end, and --time-limit. The clock is simulated: only the model's work moves it."""

import json
import os
import shlex
import signal
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_stable import InputError
from mlx_stable.core import clock
from mlx_stable.core.errors import Interrupted
from mlx_stable.processing import prefixes
from mlx_stable.processing.features import FeatureSource
from mlx_stable.processing.stopwatch import Stopwatch
from mlx_stable.session import generation, session
from mlx_stable.training.checkpointing.state import Progress
from mlx_stable.training.length import Length
from mlx_stable.training.objectives.base import Objective
from mlx_stable.training.optimizer import Optimizer
from mlx_stable.training.step import Step
from mlx_stable.training.timing import fitting
from mlx_stable.training.timing.rates import Rate
from tests.helpers import adapter_vector, command, events, exhaustive, losses, succeed, updates, write_colours


@dataclass
class Machine:
    """Seconds for each piece of work."""

    row: float = 4.0
    frozen_row: float = 1.0
    forward: float = 2.0
    prompt: float = 3.0
    token: float = 0.3
    tower: float = 0.0
    compiling: float = 0.0
    slowness: float = 1.0
    now: float = 0.0

    def charged(self, function, seconds):
        def call(*arguments):
            result = function(*arguments)
            self.now += self.slowness * seconds(*arguments)
            return result

        return call

    def update(self, _step, _state, update):
        compiling, self.compiling = self.compiling, 0
        return compiling + len(update.rows) * (self.frozen_row if update.loader.prefixes else self.row)

    def slowing(self, step, times):
        return [lambda record: record.get("step") == step and setattr(self, "slowness", times)]


@pytest.fixture
def machine(monkeypatch):
    machine, decoding_for = Machine(), generation.decoding_for

    def charge(owner, name, seconds):
        monkeypatch.setattr(owner, name, machine.charged(getattr(owner, name), seconds))

    def decoding(*arguments):
        charge(made := decoding_for(*arguments), "read", lambda prompts: machine.prompt * len(prompts))
        charge(made, "step", lambda *_: machine.token)
        return made

    monkeypatch.setattr(clock, "now", lambda: machine.now)
    monkeypatch.setattr(session, "Stopwatch", partial(Stopwatch, clock.now))
    monkeypatch.setattr(generation, "decoding_for", decoding)
    charge(Step, "__call__", machine.update)
    charge(Objective, "evaluate", lambda _, batch: machine.forward * len(batch.rows))
    charge(FeatureSource, "_run_tower", lambda _, images: machine.tower * len(images))
    charge(prefixes, "prefill", lambda *_: machine.forward)
    return machine


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("timed")
    return {
        "dataset": write_colours(root / "train", 24),
        "validation_dataset": write_colours(root / "held", 12, 100),
        "batch_size": 2,
    }


@pytest.fixture
def run(train, data, machine):
    """Returns the result, and the seconds that the call took. An epoch has 12 updates of 8 s."""

    def run(**options):
        started = machine.now
        return train(**data | options), machine.now - started

    return run


def rates(folder="run"):
    return [line["learning_rate"] for line in updates(folder)]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("20m", 1200), ("2h", 7200), ("1.5h", 5400), ("1h30m", 5400), ("1H 5 min 3s", 3903)],
)
def test_a_limit_is_written_with_units(text, seconds):
    assert clock.limit_seconds(text) == seconds


@pytest.mark.parametrize("value", ["90", 90, "0s", "-5m", "1h30", "30m1h", "1:30", "soon", "", "infh"])
def test_any_other_limit_is_refused(train, value):
    with pytest.raises(InputError, match="no unit. Write 90s, 90m" if value in ("90", 90) else "such as 90s"):
        train(time_limit=value)


def test_a_few_slow_updates_are_a_hiccup_and_a_slow_while_is_the_pace():
    rate = Rate()
    for seconds in [9, *[0.5] * 100, 2, 2, 2]:
        rate.add(seconds, 1)
    assert rate.slowdown < 1.15
    for seconds in [5] * 3:
        rate.add(seconds, 1)
    assert rate.slowdown == 10


def test_a_sweep_refuses_a_limit(usual):
    assert "cannot be ranked" in command("sweep", **usual, time_limit="1h")[1]["error"]


@given(
    st.integers(2, 300), st.lists(st.tuples(st.integers(0, 20), st.integers(1, 300)), min_size=1, max_size=4)
)
def test_after_any_cuts_the_rate_rises_once_and_then_only_falls_and_the_finish_comes(total, cuts):
    length, optimizer = Length(total, total - 1, True, None), Optimizer(1, "cosine", 0.1, total, 0, 1)
    progress, seen = Progress(), []

    def train(count):
        for _ in range(min(count, length.left(progress))):
            optimizer.cut = progress.cut
            seen.append((optimizer.learning_rate(progress.step), length.is_frozen(progress, progress.step)))
            progress.step = progress.position = progress.step + 1

    for before, left in cuts:
        train(before)
        if length.left(progress):
            progress.cut = length.cut_to(progress, min(left, length.uncut_left(progress)))
    train(total)
    found, frozen = zip(*seen, strict=True)
    peak = int(np.argmax(found))
    assert 0 < min(found) <= max(found) <= 1
    assert all(a <= b for a, b in pairwise(found[: peak + 1]))
    assert all(a >= b for a, b in pairwise(found[peak:]))
    assert (list(frozen), frozen[-1]) == (sorted(frozen, reverse=True), False)


@pytest.mark.parametrize(
    ("costs", "options"),
    [
        ({"tower": 10, "compiling": 40}, {}),
        ({"tower": 10}, {"freeze_image_tokens": True, "unfrozen_finish": 0.3}),
        exhaustive({"tower": 5}, {"no_feature_cache": True, "best_by": "score"}),
        exhaustive({"token": 10}, {"freeze_image_tokens": True}),
    ],
    ids=["cold", "unfrozen-finish", "no-cache", "slow-answers"],
)
def test_the_first_estimate_is_close(run, machine, costs, options):
    vars(machine).update(costs)
    _, seconds = run(epochs=2, **options)
    first = events("run", "estimate")[0]
    assert first["after_step"] <= 4
    assert first["seconds_left"] == pytest.approx(
        seconds - first["total_seconds"] + first["seconds_left"], rel=0.2
    )


def test_answers_that_the_cache_has_are_not_counted(run, machine):
    machine.prompt = 20
    # The forecast takes a trained adapter's answers to be unforced, which six updates do not reach.
    run(steps=6, output_path="first", unconstrained=True)
    _, seconds = run(steps=6, seed=1, early_stopping=2, unconstrained=True)
    (estimate,) = events("run", "estimate")
    assert estimate["total_seconds"] == pytest.approx(seconds, rel=0.15)
    assert (estimate["is_upper_bound"], "may end it sooner" in estimate["message"]) == (True, True)


def test_the_end_is_told_again_when_it_moves(run, machine):
    _, seconds = run(epochs=2, callbacks=machine.slowing(6, 3))
    first, *_, last = events("run", "estimate")
    assert first["total_seconds"] < 0.6 * seconds
    assert last["total_seconds"] == pytest.approx(seconds, rel=0.15)


def test_a_run_that_fits_is_unchanged(run):
    run(steps=5, output_path="free")
    result, _ = run(steps=5, time_limit="1h")
    assert (result["cut_by_time_limit"], losses("run")) == (False, losses("free"))
    assert json.loads(Path("run/checkpoints/step-0000005/state.json").read_text())["format_version"] == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        exhaustive({"freeze_image_tokens": True, "unfrozen_finish": 0.2}),
        # This rate teaches no label, and every forced answer would be generated twice.
        {"full_fine_tuning": True, "learning_rate": 1e-4, "unconstrained": True},
    ],
    ids=["lora", "frozen", "full"],
)
def test_a_cut_run_uses_its_time_and_ends_at_a_low_rate(run, machine, options):
    machine.tower, machine.compiling = 3, 15
    result, seconds = run(epochs=50, time_limit="8m", **options)
    assert 0.8 * 480 < seconds <= 480
    assert (result["cut_by_time_limit"], "On 12 rows" in result["verdict"]["message"]) == (True, True)
    assert rates()[-1] < 0.05 * max(rates())
    assert events("run", "validation")[-1]["after_step"] == result["steps"]
    assert events("run", "estimate")[0]["total_seconds"] == pytest.approx(seconds, rel=0.15)


@pytest.mark.exhaustive
def test_grpo_keeps_to_a_limit(run):
    result, seconds = run(objective="grpo", group_size=2, max_new_tokens=4, epochs=9, time_limit="7m")
    assert (result["cut_by_time_limit"], 0.6 * 420 < seconds <= 420) == (True, True)


@pytest.mark.parametrize("step", [exhaustive(5), exhaustive(14), 18, exhaustive(21)])
def test_a_machine_that_slows_still_ends_in_time(run, machine, step):
    result, seconds = run(epochs=50, time_limit="7m", callbacks=machine.slowing(step, 3))
    assert (machine.slowness, seconds <= 420, result["verdict"] is not None) == (3, True, True)


def test_the_last_resort_is_to_score_fewer_rows(run, machine, capsys):
    def slow_down(record):
        machine.slowness = 3 if record.get("event") == "finished" else machine.slowness

    result, seconds = run(epochs=50, time_limit="5m", callbacks=[slow_down])
    assert (seconds <= 300, "On 12 rows" in result["verdict"]["message"]) == (True, False)
    assert "of 12 rows were scored" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_slow_validation_is_thinned_for_the_whole_run(run, machine, capsys):
    machine.forward = 8
    _, seconds = run(epochs=50, time_limit="7m")
    assert seconds <= 420
    run(resume=True)
    assert capsys.readouterr().err.count("validates on 8 of 12 rows") == 2


def test_a_limit_with_no_room_for_an_update_leaves_an_earlier_run(run):
    run(steps=1)
    with pytest.raises(InputError, match=r"too short for one update.*Give --time-limit \d+m"):
        run(time_limit="1m", overwrite=True)
    assert len(updates("run")) == 1


def test_a_resume_keeps_the_cut_until_it_is_given_more_time(run):
    options = {"steps": 16, "time_limit": "5m"}
    whole, _ = run(**options, output_path="whole", cache_dir="other")
    last_cut = events("whole", "cut")[-1]["after_step"]
    stop = [lambda record: record.get("step") == last_cut + 1 and os.kill(os.getpid(), signal.SIGINT)]
    with pytest.raises(Interrupted):
        run(**options, callbacks=stop)
    assert run(resume=True)[0]["steps"] == whole["steps"] < 16
    assert (rates(), losses("run")) == (rates("whole"), losses("whole"))
    assert np.array_equal(adapter_vector("run"), adapter_vector("whole"))
    result, seconds = run(resume=True, time_limit="1h")
    assert (result["steps"], result["cut_by_time_limit"], seconds < 3600) == (16, False, True)


@pytest.fixture
def images_are_most_work(monkeypatch):
    """A tiny model's images are a small part of a row."""
    monkeypatch.setattr(fitting, "_WORTH_FREEZING", 1)


def test_auto_shapes_the_run_and_records_how(run, images_are_most_work):
    result, seconds = run(auto=True, time_limit="8m")
    words = shlex.split(result["command"])
    epochs = float(words[words.index("--epochs") + 1])
    assert (seconds <= 480, "--freeze-image-tokens" in words, 1 <= epochs < 10) == (True, True, True)
    assert result["steps"] == pytest.approx(12 * epochs, abs=1)
    assert succeed("lora", output_path="run", resume=True)["command"] == result["command"]


@pytest.mark.exhaustive
def test_auto_leaves_what_the_user_gave(run, images_are_most_work):
    result, seconds = run(auto=True, time_limit="8m", epochs=7, freeze_image_tokens=False)
    assert ("--epochs 7" in result["command"], "--no-freeze" in result["command"]) == (True, True)
    assert (seconds <= 480, result["cut_by_time_limit"]) == (True, True)


def test_auto_refuses_a_limit_too_short_for_one_pass_and_names_one_that_works(run, machine):
    machine.tower = 6
    options = {"auto": True, "freeze_image_tokens": False}
    with pytest.raises(InputError, match="too short for one pass over the 24 rows") as refusal:
        run(**options, time_limit="5m")
    assert not Path("run/run.json").exists()
    enough = str(refusal.value).split("Give --time-limit ")[1].split()[0]
    assert 12 <= run(**options, time_limit=enough)[0]["steps"] < 36
