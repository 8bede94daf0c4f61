from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer
from trl.experimental.orpo import ORPOTrainer

from mlx_stable.processing.batch import collate
from mlx_stable.training.objectives import preference
from mlx_stable.training.objectives.orpo import log_complement
from tests import reference
from tests.helpers import (
    COLOURS,
    assert_close,
    events,
    loss_and_gradient,
    losses,
    make_trainer,
    picture,
    random_weights,
    succeed,
    updates,
)

PAIRS = [
    {"prompt": "What colour is this?", "chosen": "It is red.", "rejected": "blue"},
    {
        "prompt": "And what of this much longer one?",
        "chosen": "green",
        "rejected": "It is red, or else blue.",
    },
    {"prompt": "Hm?", "chosen": "It is blue", "rejected": "It is green"},
]


def token_lists(trainer):
    """Our token ids, split as TRL wants them. The newline after the end-of-turn token is not scored."""
    for index in range(len(PAIRS)):
        row = trainer.loader.split.tokenize(index)
        start = row.answer_starts[0]
        chosen, rejected = (
            part.token_ids[start : np.flatnonzero(part.supervised)[-1] + 1].tolist() for part in row.sequences
        )
        yield {"prompt_ids": row.token_ids[:start].tolist(), "chosen_ids": chosen, "rejected_ids": rejected}


def trl_dpo(tiny, adapted, examples):
    settings = DPOConfig(
        "unused", beta=0.3, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False
    )
    trainer = DPOTrainer(
        adapted, args=settings, train_dataset=Dataset.from_list(PAIRS), processing_class=tiny.tokenizer
    )
    # TRL takes the adapter that it is given as the reference. Ours started from none.
    if "ref" in adapted.peft_config:
        adapted.delete_adapter("ref")
    return trainer.compute_loss(adapted, trainer.data_collator(examples))


def trl_orpo(tiny, adapted, examples):
    trainer, batch = object.__new__(ORPOTrainer), {}
    accelerator = SimpleNamespace(device="cpu", gather_for_metrics=lambda value: value)
    vars(trainer).update(
        beta=0.3, is_encoder_decoder=False, padding_value=0, aux_loss_enabled=False, accelerator=accelerator
    )
    for side in ("chosen", "rejected"):
        columns = {
            "input_ids": ([e["prompt_ids"] + e[f"{side}_ids"] for e in examples], 0),
            "attention_mask": ([[1] * len(e["prompt_ids"] + e[f"{side}_ids"]) for e in examples], 0),
            "labels": ([[-100] * len(e["prompt_ids"]) + e[f"{side}_ids"] for e in examples], -100),
        }
        for name, (rows, filler) in columns.items():
            batch[f"{side}_{name}"] = torch.nn.utils.rnn.pad_sequence(
                list(map(torch.tensor, rows)), True, filler
            )
    return trainer.get_batch_loss_metrics(adapted, batch)[0]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("objective", "trl_loss"), [("dpo", trl_dpo), ("orpo", trl_orpo)])
def test_loss_and_gradients_equal_trl(models, objective, trl_loss, shared):
    tiny = models("qwen2")
    trainer = make_trainer(model_path=tiny.path, dataset=PAIRS, objective=objective, beta=0.3)
    trainer.step.backwards["plain"].pack, weights = shared, random_weights(trainer.adapter, size=0.05)
    loss, gradient = loss_and_gradient(trainer, [0, 1, 2], weights)
    adapted = reference.with_adapter(tiny.reference(), trainer, weights)
    expected = trl_loss(tiny, adapted, list(token_lists(trainer)))
    expected.backward()
    assert_close(loss, expected.item())
    found, theirs = reference.as_peft(trainer, mx.array(gradient)), reference.gradients(adapted)
    assert found.keys() == theirs.keys()
    for name, matrix in theirs.items():
        assert_close(found[name], matrix)


@pytest.mark.parametrize("objective", ["dpo", "orpo"])
def test_accumulating_equals_one_batch(models, train, objective):
    usual = {
        "model_path": models("qwen2").path,
        "dataset": PAIRS,
        "objective": objective,
        "steps": 3,
        "learning_rate": 1e-3,
    }
    train(**usual, batch_size=3, output_path="whole")
    train(**usual, batch_size=1, gradient_accumulation_steps=3)
    assert_close(losses("run"), losses("whole"))


def test_the_log_odds_stay_finite_at_both_ends():
    log_p = mx.array([0.0, -1e-30, -1e-6, -0.7, -1.0, -1.5, -50.0, -1e4])
    assert not mx.isfinite(mx.log(1 - mx.exp(log_p))).all()
    assert mx.isfinite(mx.grad(lambda x: log_complement(x).sum())(log_p)).all()
    assert mx.isfinite(log_complement(log_p)).all()
    assert_close(np.array(log_complement(log_p))[2:], np.log(-np.expm1(np.array(log_p, np.float64)[2:])))


def test_orpo_in_float16_on_2048_token_pairs_stays_finite_and_merges(models, train):
    rows = [{"prompt": "Go on.", "chosen": "red green blue " * 700, "rejected": "blue red " * 200}]
    train(
        model_path=models("qwen2").path,
        dataset=rows,
        objective="orpo",
        dtype="float16",
        max_seq_length=2048,
        steps=3,
    )
    assert updates("run")[0]["input_tokens"] > 2048 + 400
    assert (np.diff(losses("run")) < 0).all()
    assert (
        succeed("export", adapter_path="run", format="merged", output_path="merged")["max_logit_difference"]
        < 1e-4
    )


def colour_pairs(count, seed=0):
    names = list(COLOURS)
    return [
        {
            "image": picture(seed + n, colour=COLOURS[names[n % 3]]),
            "prompt": "Colour?",
            "chosen": names[n % 3],
            "rejected": names[(n + 1) % 3],
        }
        for n in range(count)
    ]


@pytest.mark.parametrize("objective", ["dpo", "orpo"])
def test_pairs_with_images_raise_the_reward_accuracy(train, objective):
    train(
        dataset=colour_pairs(12),
        validation_dataset=colour_pairs(6, 50),
        objective=objective,
        epochs=12,
        samples=0,
    )
    first, *_, last = events("run", "validation")
    assert first["validation_reward_accuracy"] < last["validation_reward_accuracy"] == 1
    assert updates("run")[-1]["reward_margin"] > 0


def test_the_image_and_prompt_run_once_and_the_reference_is_computed_once(smol, monkeypatch):
    trainer, passes = (
        make_trainer(model_path=smol.path, dataset=colour_pairs(1), objective="dpo", no_feature_cache=True),
        [],
    )
    monkeypatch.setattr(preference, "collate", lambda *arguments: passes.append(1) or collate(*arguments))
    batch = trainer.loader.load([0])
    assert collate(trainer.model, batch)["cells"].size < len(batch.rows[0].token_ids) + 3
    for _ in range(2):
        loss, _ = loss_and_gradient(trainer, [0], trainer.adapter.installed)
    assert_close(loss, np.log(2), 1e-5)
    assert (len(passes), trainer.loader.features.encoded) == (1, 3)


def test_the_reference_is_the_starting_adapter(train):
    train(steps=3, output_path="first")
    train(adapter_path="first", dataset=colour_pairs(4), objective="dpo", steps=2)
    assert_close(losses("run")[0], np.log(2))
    assert losses("run")[1] < np.log(2)
