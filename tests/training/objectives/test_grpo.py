import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import mlx_stable
from mlx_stable.models.base import Model
from mlx_stable.session import decoding
from mlx_stable.tasks.base import Answer
from mlx_stable.training.backward import Backward
from mlx_stable.training.objectives.grpo import Grpo
from tests import reference
from tests.helpers import (
    FROM_DISK,
    adapter_vector,
    assert_close,
    command,
    events,
    force_plan,
    make_trainer,
    picture,
    random_weights,
    succeed,
    updates,
    write_jsonl,
)

PROMPTS = [
    {"prompt": "What colour is this?", "limit": 1},
    {"prompt": "And this much longer one?", "limit": 2},
]
REWARDS = """
def odd(completion_ids, **_):
    return [sum(token % 2 for token in ids) for ids in completion_ids]
def first_row_only(completion_ids, limit, **_):
    return [ids[0] % 3 if own == 1 else 5 for ids, own in zip(completion_ids, limit)]
async def sometimes(completion_ids, **_):
    return [None if ids[0] % 2 else ids[0] % 5 for ids in completion_ids]
def even(completions, **_):
    return [1] * len(completions)
def raises(completions, trainer_state, **_):
    return [1 / (2 - trainer_state.global_step)] * len(completions)
def nan(completions, **_):
    return [float("nan")] * len(completions)
def short(**_):
    return [1]
def records(prompts, completions, **columns):
    import json
    with open("seen.json", "w") as file:
        json.dump([prompts[0], completions[0], columns["limit"]], file)
    return [0] * len(prompts)
"""


@pytest.fixture
def grpo(usual):
    Path("mine.py").write_text(REWARDS)
    sampling = {"objective": "grpo", "reward": "mine.py:odd", "group_size": 4, "max_new_tokens": 3}
    return usual | sampling | {"steps": 3}


def first_update(trainer):
    with closing(trainer.updates()) as stream:
        totals = trainer.step.forward_backward(trainer.state, update := next(stream))
    assert totals["gradient"].any()
    return update, totals


def trl_loss(tiny, adapted, trainer, groups, beta):
    """Its own code for the loss, on our samples and rewards."""
    answers = [answer for group in groups for answer in group.answers]
    prompts = [trainer.loader.split.tokenize(one.index) for one in answers]
    inputs = {}
    for name, rows, side in (
        ("prompt", [row.token_ids[: row.answer_starts[-1]].tolist() for row in prompts], "left"),
        ("completion", [one.token_ids for one in answers], "right"),
    ):
        for suffix, values in (("ids", rows), ("mask", [[1] * len(row) for row in rows])):
            tensors = list(map(torch.tensor, values))
            inputs[f"{name}_{suffix}"] = torch.nn.utils.rnn.pad_sequence(tensors, True, 0, side)
    rewards = torch.tensor(np.array([group.rewards for group in groups]), dtype=torch.float32)
    centred = rewards - rewards.mean(1, keepdim=True)
    inputs["advantages"] = (centred / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    settings = GRPOConfig(
        "unused", beta=beta, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False
    )
    rows = Dataset.from_list(PROMPTS)
    theirs = GRPOTrainer(adapted, lambda **_: [], settings, rows, processing_class=tiny.tokenizer)
    if "ref" in adapted.peft_config:
        adapted.delete_adapter("ref")
    theirs.current_gradient_accumulation_steps = 1
    ids, mask = (torch.cat([inputs[f"prompt_{n}"], inputs[f"completion_{n}"]], 1) for n in ("ids", "mask"))
    with torch.no_grad(), adapted.disable_adapter():
        length = inputs["completion_ids"].shape[1]
        inputs["ref_per_token_logps"] = theirs._get_per_token_logps_and_entropies(adapted, ids, mask, length)[
            0
        ]
    return theirs.compute_loss(adapted, inputs)


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_the_loss_and_gradient_equal_trls_on_the_same_samples(models, grpo, beta, monkeypatch):
    tiny, passes, real = models("qwen2"), [], Backward.__call__
    monkeypatch.setattr(Backward, "__call__", lambda *given: passes.append(given[2]) or real(*given))
    options = {
        "model_path": tiny.path,
        "dataset": PROMPTS,
        "reward": "mine.py:first_row_only",
        "group_size": 8,
    }
    trainer = make_trainer(**grpo | options, beta=beta)
    weights = random_weights(trainer.adapter, size=0.05)
    trainer.state = trainer.state.start(weights, "float32")
    trainer.adapter.install(weights)
    with closing(trainer.updates()) as stream:
        list((update := next(stream)).batches(8))
    # One answer is repeated, and one is short.
    answers = update.groups[0].answers
    answers[1], answers[2] = answers[0], replace(answers[2], token_ids=answers[2].token_ids[:1])
    totals = trainer.step.forward_backward(trainer.state, update)
    assert [len(batch.rows) for batch in passes if batch.indices[0] == 0] == [7]
    assert len(passes) == (2 if beta else 1)

    adapted = reference.with_adapter(tiny.reference(), trainer, weights)
    expected = trl_loss(tiny, adapted, trainer, list(update.groups.values()), beta)
    expected.backward()
    assert_close(float(totals["loss"] / totals["count"]), expected.item())
    found = reference.as_peft(trainer, totals["gradient"] / totals["count"])
    assert max(np.abs(matrix).max() for matrix in found.values()) > 1e-2
    for name, matrix in reference.gradients(adapted).items():
        assert_close(found[name], matrix)


def test_a_groups_image_and_prompt_are_computed_once(grpo, monkeypatch):
    reads, lengths, read, enter = [], [], decoding.prefill, Model.enter_layers
    trainer = make_trainer(**grpo, batch_size=2, no_feature_cache=True)
    monkeypatch.setattr(decoding, "prefill", lambda *given: reads.extend(given[1]) or read(*given))
    monkeypatch.setattr(
        Model, "enter_layers", lambda *given: lengths.append(len((found := enter(*given))[0])) or found
    )
    update, _ = first_update(trainer)
    assert (len(reads), trainer.loader.features.encoded) == (2, 2)
    longest, (both_prompts, *later) = trainer.loader.split.stats.rows["tokens"].max(), lengths
    assert both_prompts <= 2 * longest
    assert max(later) <= longest + 4 * 3
    assert len({tuple(one.token_ids) for one in update.groups[update.rows[0]].answers}) > 1


@pytest.mark.parametrize("family", ["qwen3_5", "mllama", "paligemma"])
def test_every_plan_samples_the_same_answers_and_gives_the_same_gradient(models, grpo, family, monkeypatch):
    options = grpo | {"model_path": models(family).path, "batch_size": 2, "beta": 0.1}
    whole, expected = first_update(make_trainer(**options))
    force_plan(monkeypatch, 1, **FROM_DISK)
    least, found = first_update(make_trainer(**options))
    sampled = [
        [one.token_ids for group in own.groups.values() for one in group.answers] for own in (least, whole)
    ]
    assert sampled[0] == sampled[1]
    assert_close(np.array(found["gradient"]), np.array(expected["gradient"]), 1e-3)


def test_the_reward_rises_and_the_log_and_report_show_it(grpo):
    rows = [{"image": picture(n), "question": "Say something."} for n in range(6)]
    options = {"dataset": rows[:4], "validation_dataset": rows[4:], "steps": 20, "validate_every": 10}
    mlx_stable.train(**grpo | options | {"group_size": 8, "learning_rate": 3e-2})
    rewards = [line["reward"] for line in updates("run")]
    assert np.mean(rewards[-5:]) > np.mean(rewards[:3]) + 0.5
    assert max(line["validation_reward"] for line in events("run", "validation")[1:]) == 3
    assert [len(group["answers"]) for group in events("run", "group")] == [8, 8]
    page = Path("run/report.html").read_text()
    assert all(
        words in page for words in ("Validation reward went", "Tokens in an answer", "Sampled after step 10")
    )


def test_the_plan_does_not_advise_a_flag_that_is_refused(grpo):
    assert "freeze" not in make_trainer(**grpo).describe_plan()


def test_a_resume_is_exact_and_keeps_the_length_of_answers(grpo):
    options = grpo | {"lr_schedule": "constant", "warmup": 0, "reward": "mine.py:sometimes"}
    succeed("lora", **options | {"steps": 4, "output_path": "whole"})
    succeed("lora", **options | {"steps": 2})
    assert (
        "--max-new-tokens was 3"
        in command("lora", output_path="run", resume=True, max_new_tokens=9)[1]["error"]
    )
    succeed("lora", output_path="run", resume=True, steps=4)
    assert np.array_equal(adapter_vector("run"), adapter_vector("whole"))


def test_the_guard_retries_the_same_samples(grpo, monkeypatch):
    succeed("lora", **grpo | {"output_path": "calm"})
    calls, samples, backward, sample = [], [], Backward.__call__, Grpo.sample

    def failing_once(*given):
        calls.append(totals := backward(*given))
        return totals | {"gradient": totals["gradient"] * mx.nan} if len(calls) == 2 else totals

    monkeypatch.setattr(Backward, "__call__", failing_once)
    monkeypatch.setattr(Grpo, "sample", lambda *given: samples.append(1) or sample(*given))
    succeed("lora", **grpo)
    assert (len(samples), len(events("run", "retried"))) == (3, 1)
    assert_close(adapter_vector("run"), adapter_vector("calm"), 1e-6)


def test_even_groups_cost_no_backward_pass_and_are_counted_and_warned_of(grpo, monkeypatch):
    monkeypatch.setattr(Backward, "__call__", lambda *_: pytest.fail("a backward pass"))
    assert (
        succeed("lora", "--reward", "format", **grpo | {"reward": "mine.py:even"}, reward_weights="0,2")[
            "steps"
        ]
        == 3
    )
    assert [(line["reward"], line["even_groups"], line["examples"]) for line in updates("run")] == [
        (2, 1, 4)
    ] * 3
    assert "100% of recent groups" in events("run", "even_groups")[0]["message"]


def test_the_default_reward_is_the_tasks_score(grpo):
    trainer = make_trainer(**grpo | {"reward": None})
    answers = [Answer(expected="red", answer=text) for text in ("Red.", "blue", "It is red")]
    assert trainer.objective.rewards(trainer.loader.split, answers, 0).tolist() == [1, 0, 0]


@pytest.mark.parametrize("prompt", ["Why?", [{"role": "user", "content": "Why?"}]])
def test_a_function_gets_the_rows_columns_and_a_chat_for_a_chat(grpo, prompt):
    data = write_jsonl(Path("rows.jsonl"), [{"prompt": prompt, "limit": 7}])
    succeed("lora", **grpo | {"dataset": data, "reward": "mine.py:records", "steps": 1})
    asked, answer, limits = json.loads(Path("seen.json").read_text())
    assert (asked, type(answer), limits) == (prompt, type(prompt), [7] * 4)
    assert not events("run", "data_warning")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"reward": "mine.py:raises"},
            r"row \d+: the reward .*mine.py:raises raised ZeroDiv.*mine.py:11.*Saved step 2",
        ),
        ({"reward": "mine.py:nan"}, r"row \d+: .*:nan returned nan"),
        ({"reward": "mine.py:short"}, "returned 1 value for 4 answers"),
        ({"reward": "mine.py:od"}, "no function 'od'. Did you mean 'odd'"),
        ({"reward": "other.py:odd"}, "not a file"),
        ({"reward": "formt"}, "Did you mean 'format'"),
        ({"reward_weights": "1,2"}, "Give 1 number"),
        ({"reward": "task", "dataset": PROMPTS}, "row 1: the row has no answer"),
        ({"objective": "sft"}, "--reward applies to --objective grpo"),
        ({"freeze_image_tokens": True}, "cannot be used with --objective grpo"),
    ],
)
def test_a_bad_reward_is_named(grpo, options, words):
    with pytest.raises(mlx_stable.InputError, match=words):
        mlx_stable.train(**grpo | options)
