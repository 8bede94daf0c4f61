import json
import signal
from pathlib import Path

import numpy as np
import pytest

from mlx_stable.core.errors import Interrupted
from mlx_stable.processing.features import FeatureSource
from mlx_stable.session import session
from mlx_stable.sweep import halving
from mlx_stable.training.trainer import Trainer
from tests.helpers import adapter_vector, command, events, losses, succeed, write_colours

RATES = "--try", "learning-rate=1e-6,1e-4,3e-3,1e-2"


@pytest.fixture
def options(usual):
    shared = {"output_path": "best", "learning_rate": None, "validation_fraction": 0.25, "steps": 8}
    return usual | shared | {"samples": 0, "max_new_tokens": 4}


def counting(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


def test_the_hopeless_stop_early_and_the_winner_is_the_run_that_lora_makes(options, monkeypatch):
    loads, encoded = (
        counting(monkeypatch, session, "load_weights"),
        counting(monkeypatch, FeatureSource, "encode"),
    )
    result = succeed("sweep", *RATES, **options)
    assert (len(loads), len(encoded)) == (1, 12)
    assert [(one["settings"]["learning_rate"], one["status"], one["steps"]) for one in result["trials"]] == [
        (1e-2, "finished", 8),
        (3e-3, "finished", 8),
        (1e-4, "stopped", 2),
        (1e-6, "stopped", 2),
    ]
    alone = succeed("lora", **options | result["best"] | {"output_path": "alone"})
    assert np.array_equal(adapter_vector("best"), adapter_vector("alone"))
    assert losses("best") == losses("alone")
    assert (result["validation_loss"], result["verdict"]) == (alone["validation_loss"], alone["verdict"])

    assert succeed("lora", output_path="best", resume=True, steps=9)["steps"] == 9
    assert succeed("sweep", output_path="best", resume=True)["steps"] == 9
    assert "already holds a sweep" in command("sweep", *RATES, **options)[1]["error"]
    assert (
        "--try changed" in command("sweep", "--try", "steps=1,2", output_path="best", resume=True)[1]["error"]
    )


@pytest.mark.parametrize("after", [3, 11])
def test_an_interrupted_sweep_resumes_to_the_same_result(options, monkeypatch, after):
    whole = succeed("sweep", *RATES, **options | {"output_path": "whole", "score_rows": 0})
    steps, real = [], Trainer.train_step

    def step(trainer, *given):
        steps.append(1)
        trainer.stop.number = signal.SIGINT if len(steps) == after else None
        return real(trainer, *given)

    monkeypatch.setattr(Trainer, "train_step", step)
    assert command("sweep", *RATES, **options, score_rows=0)[0] == 130
    resumed = succeed("sweep", output_path="best", resume=True)
    assert len(steps) == 2 + 2 + 8 + 8
    assert [one["validation_loss"] for one in resumed["trials"]] == [
        one["validation_loss"] for one in whole["trials"]
    ]
    assert np.array_equal(adapter_vector("best"), adapter_vector("whole"))


def test_one_trial_leaves_nothing_of_its_adapter_to_the_next(options):
    options |= {"steps": 2, "train_projector": True, "learning_rate": 1e-2, "score_rows": 0}
    result = succeed("sweep", "--try", "target-modules=q_proj+v_proj,up_proj,nothing", **options)
    assert [(one["number"], one["status"]) for one in result["trials"]][-1] == (3, "refused")
    succeed("lora", **options | {"target_modules": "up_proj", "output_path": "alone"})
    assert np.array_equal(adapter_vector("best/sweep/trial-02"), adapter_vector("alone"))


def test_with_no_flags_it_holds_out_rows_and_searches_the_learning_rate(options):
    Path("best").mkdir()
    Path("best/notes.txt").write_text("mine")
    options |= {"validation_fraction": None, "steps": 1, "samples": None}
    result = succeed("sweep", **options)
    assert sorted(one["settings"]["learning_rate"] for one in result["trials"]) == [1e-4, 2e-4, 5e-4, 1e-3]
    assert len(events("best", "verdict")) == 1

    again = succeed("sweep", "--try", "dora=true,false", **options, overwrite=True, best_by="score")
    assert all(one["validation_score"] is not None for one in again["trials"])
    assert sorted(path.name for path in Path("best/sweep").iterdir()) == ["trial-01", "trial-02"]
    assert Path("best/notes.txt").read_text() == "mine"


def test_a_run_that_was_made_meanwhile_is_not_replaced(options, monkeypatch):
    def stop(*_):
        raise Interrupted(signal.SIGINT)

    options |= {"steps": 1, "score_rows": 0}
    with monkeypatch.context() as patch:
        patch.setattr(halving, "_show", stop)
        assert command("sweep", "--try", "lora-rank=2,4", **options)[0] == 130
    succeed("lora", **options)
    assert "it stays" in command("sweep", output_path="best", resume=True)[1]["error"]
    assert json.loads(Path("best/run.json").read_text())["options"]["lora_rank"] == 8


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("learning-rate", "gives no values"),
        ("learning-rate=1e-4,0.0001", "makes 1 trial"),
        ("learning-rate=1e-4,fast", "must be a number"),
        ("lerning-rate=1,2", "Did you mean 'learning-rate'"),
        ("seed=1,2", "cannot vary 'seed'. It takes learning-rate"),
        ("warmup=0.1,1.5", "Give a fraction"),
    ],
)
def test_a_bad_try_is_refused_before_anything_is_written(options, flag, words):
    status, result = command("sweep", "--try", flag, **options)
    assert status == 2
    assert words in result["error"]
    assert not Path("best").exists()


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"adapter_path": "best"}, "--adapter-path is in --output-path"),
        ({"target_modules": "nothing"}, "no adapted layer has"),
        ({"freeze_image_tokens": True, "unfrozen_finish": 9}, "leaves none"),
    ],
)
def test_a_refused_sweep_leaves_the_run_that_it_was_to_overwrite(options, change, words):
    succeed("lora", **options | {"steps": 1, "score_rows": 0})
    before = files_in("best")
    assert words in command("sweep", *RATES, **options | change, overwrite=True)[1]["error"]
    assert files_in("best") == before


def test_a_sweep_is_not_resumed_on_changed_data(options, monkeypatch):
    data, real = write_colours(Path("data")), Trainer.load

    def stop_before_the_second_trial(trainer, *given):
        if trainer.options.learning_rate == 1e-4:
            raise KeyboardInterrupt
        return real(trainer, *given)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "load", stop_before_the_second_trial)
        assert command("sweep", *RATES, **options | {"dataset": data, "steps": 4})[0] == 130
    before, rows = files_in("best"), data.read_text()
    data.write_text(rows.replace("red", "blue", 1))
    assert "data (--" in command("sweep", output_path="best", resume=True)[1]["error"]
    assert files_in("best") == before
    data.write_text(rows)
    assert succeed("sweep", output_path="best", resume=True)["steps"] == 4
