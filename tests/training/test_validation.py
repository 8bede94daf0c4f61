import sys
from pathlib import Path

import numpy as np
import pytest

from mlx_stable import InputError
from tests.helpers import (
    assert_close,
    events,
    make_trainer,
    picture,
    read_jsonl,
    succeed,
    text_rows,
    write_jsonl,
)


def test_a_fraction_is_seeded_and_keeps_linked_images_together(smol):
    # Each odd row links its own image to that of the row before.
    rows = [
        {"images": [picture(n // 2 * 2), picture(n)][: 1 + n % 2][::-1], "question": f"{n}?", "answer": "red"}
        for n in range(20)
    ]

    def held_out(seed):
        data = make_trainer(model_path=smol.path, dataset=rows, validation_fraction=0.3, seed=seed).data
        surveys = {role: split.stats for role, split in data.splits.items()}
        assert sorted(np.concatenate([found.rows["index"] for found in surveys.values()])) == list(range(20))
        assert not np.isin(surveys["validation"].images["content"], surveys["train"].images["content"]).any()
        return surveys["validation"].rows["index"].tolist()

    assert len(held_out(0)) == 6
    assert held_out(0) == held_out(0) != held_out(1)


def test_no_rows_are_held_out_unless_asked(train):
    assert train(epochs=1)["validation_loss"] is None
    assert sum(line.get("examples", 0) for line in read_jsonl("run/metrics.jsonl")) == 12


def test_one_row_validates_from_a_baseline_with_samples(train):
    result = train(split="train[1:]", validation_split="train[:1]", epochs=2)
    found = events("run", "validation")
    assert [event["after_step"] for event in found] == [0, 3, 6]
    assert result["baseline_validation_loss"] == found[0]["validation_loss"] > result["validation_loss"]
    assert [(sample["row"], sample["expected"]) for sample in found[0]["samples"]] == [(1, "red")]


def test_the_best_adapter_is_delivered_and_a_stalled_run_stops(models, train, tmp_path):
    rows = text_rows(6)
    contrary = write_jsonl(tmp_path / "contrary.jsonl", [row | {"answer": "It is not so"} for row in rows])
    model = models("qwen2").path
    result = train(
        model_path=model,
        dataset=rows,
        validation_dataset=contrary,
        steps=60,
        validate_every=2,
        early_stopping=2,
        samples=0,
    )
    assert result["stopped_early"]
    assert result["steps"] == result["adapter_step"] + 4 < 60
    assert result["validation_loss"] == min(
        event["validation_loss"] for event in events("run", "validation")[1:]
    )
    assert_close(
        succeed("eval", adapter_path="run", dataset=contrary, max_new_tokens=1)["loss"],
        result["validation_loss"],
    )


def test_early_stopping_needs_validation_data(train):
    with pytest.raises(InputError, match="need validation data"):
        train(early_stopping=2)


def test_callbacks_get_every_line_of_the_log(train):
    seen = []
    train(steps=2, validation_fraction=0.2, callbacks=[seen.append])
    assert seen == read_jsonl("run/metrics.jsonl")


def test_tensorboard_and_wandb_get_the_curves(train, monkeypatch):
    for name, value in {
        "MODE": "offline",
        "SILENT": "true",
        "ERROR_REPORTING": "false",
        "CONSOLE": "off",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    train(steps=2, validation_fraction=0.2, samples=0, report_to=["tensorboard", "wandb"])
    wandb.teardown()
    for pattern in ("tensorboard/events*", "wandb/offline-run-*/*.wandb"):
        (file,) = Path("run").glob(pattern)
        assert b"grad_norm" in file.read_bytes()
        assert b"validation_loss" in file.read_bytes()


def test_a_missing_tracker_is_named_before_anything_is_written(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(InputError, match="pip install 'mlx-stable\\[tensorboard\\] @ git"):
        train(report_to="tensorboard")
    assert not Path("run").exists()
