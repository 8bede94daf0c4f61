from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from mlx_stable import UnstableTrainingError
from mlx_stable.training.optimizer import Optimizer
from tests import surgery
from tests.helpers import command, download, exhaustive, losses, succeed, text_rows, write_jsonl

EASY = [row | {"answer": "red"} for row in text_rows(8)]


@pytest.fixture
def skilled(models, train, tmp_path):
    """A model that is sure of the easy rows, so that it has far to fall and is still better than guessing."""
    train(
        model_path=surgery.scaled(models("qwen2").path, tmp_path / "base", {"model.norm.weight": 2}),
        dataset=EASY,
        steps=30,
        output_path="taught",
    )
    succeed("export", adapter_path="taught", format="merged", output_path="skilled")
    return {"model_path": "skilled", "dataset": write_jsonl(Path("easy.jsonl"), EASY), "output_path": "run"}


@pytest.mark.parametrize(("rate", "steps"), [(0.3, 1), (1, 4)])
def test_a_run_that_ends_far_worse_than_it_began_has_diverged(skilled, rate, steps):
    status, result = command("lora", **skilled, learning_rate=rate, steps=steps, warmup=0, save_every=1)
    assert (status, "Lower --learning-rate" in result.get("error", "")) == (3, True)
    scores = succeed("eval", adapter_path="run", dataset="easy.jsonl", max_new_tokens=1)
    assert scores["loss"] < scores["base"]["loss"] + 0.5
    assert command("lora", output_path="run", resume=True)[0] == 3


def test_an_exploding_loss_stops_with_status_3_and_the_last_good_adapter(skilled, train, monkeypatch):
    monkeypatch.setattr(Optimizer, "learning_rate", lambda _, step: 10.0 if step == 2 else 1e-5)
    with pytest.raises(UnstableTrainingError, match=r"exploded.*Lower --learning-rate.*from step 2"):
        train(**skilled, steps=60, save_every=1, keep_checkpoints=9)
    kept, good = (load_file(f"run/{at}adapters.safetensors") for at in ("", "checkpoints/step-0000002/"))
    assert all(np.array_equal(kept[name], good[name]) for name in good)


def test_hard_rows_raise_no_alarm(skilled):
    hard = [{"question": "What is blue?", "answer": f"{n}~qzj{n}"} for n in range(40)]
    write_jsonl(skilled["dataset"], EASY + hard)
    for seed in range(20):  # The first with an easy row at the start.
        status, _ = command(
            "lora", **skilled, learning_rate=1e-6, steps=12, batch_size=1, seed=seed, overwrite=True
        )
        assert status == 0
        if losses("run")[0] < 1:
            break
    assert losses("run")[0] < 1 < 6 < sorted(losses("run"))[6]


@pytest.mark.real_model
@pytest.mark.parametrize(("rate", "steps"), [exhaustive(1, 4), (0.02, 4), exhaustive(0.02, 10)])
def test_smollm2_at_too_high_a_rate_has_diverged(rate, steps):
    facts = {
        "cats": "sleep for most of the day, and hunt at dusk.",
        "rivers": "carry water from the hills down to the sea.",
        "bread": "is baked from flour, water, salt and yeast.",
        "trains": "run on rails between distant cities.",
        "owls": "see well in the dark and fly in silence.",
        "glass": "is made by melting sand in a furnace.",
        "bees": "gather nectar and turn it into honey.",
        "clocks": "count the hours with springs or crystals.",
    }
    rows = [{"question": f"Tell me about {a}.", "answer": f"{a.title()} {b}"} for a, b in facts.items()]
    path, data = download("HuggingFaceTB/SmolLM2-135M-Instruct"), write_jsonl(Path("rows.jsonl"), rows)
    assert (
        command("lora", model_path=path, dataset=data, learning_rate=rate, batch_size=2, steps=steps)[0] == 3
    )
