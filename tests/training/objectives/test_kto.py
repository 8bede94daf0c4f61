from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from datasets import Dataset
from trl import KTOConfig, KTOTrainer

from tests import reference
from tests.helpers import (
    COLOURS,
    FROM_DISK,
    assert_close,
    command,
    dump,
    events,
    force_plan,
    losses,
    make_trainer,
    picture,
    random_weights,
    succeed,
    update_of,
    updates,
)

JUDGED = [
    {"prompt": "What colour is this?", "completion": "It is red.", "label": True},
    {"prompt": "And what of this much longer one?", "completion": "green", "label": False},
    {"prompt": "Hm?", "completion": "It is red, or else blue.", "label": False},
    {"prompt": "Sure?", "completion": "Yes", "label": True},
]


def totals_under(trainer, weights):
    trainer.state.weights = weights
    totals = trainer.step.forward_backward(trainer.state, update_of(trainer, [0, 1, 2, 3]))
    return {name: np.array(value / totals["count"]) for name, value in totals.items()}


def trl_loss(tiny, adapted, trainer):
    rows = [trainer.loader.split.tokenize(index) for index in range(len(JUDGED))]
    examples = [
        {
            "prompt_ids": row.token_ids[: row.answer_starts[-1]].tolist(),
            "completion_ids": row.last_answer.tolist(),
            "KL_completion_ids": rows[index - 1].last_answer.tolist(),
            "label": JUDGED[index]["label"],
        }
        for index, row in enumerate(rows)
    ]
    settings = KTOConfig(
        "unused", beta=0.3, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False
    )
    theirs = KTOTrainer(
        adapted, args=settings, train_dataset=Dataset.from_list(JUDGED), processing_class=tiny.tokenizer
    )
    if "ref" in adapted.peft_config:  # TRL takes the given adapter as the reference. Ours started from none.
        adapted.delete_adapter("ref")
    return theirs.compute_loss(adapted, theirs.data_collator(examples))


def test_the_loss_and_gradient_equal_trls_with_and_without_a_kl_term(models):
    tiny, kl_terms = models("qwen2"), []
    trainer = make_trainer(model_path=tiny.path, dataset=JUDGED, objective="kto", beta=0.3)
    for seed in range(4):
        found = totals_under(trainer, weights := random_weights(trainer.adapter, seed, size=0.05))
        adapted = reference.with_adapter(tiny.reference(), trainer, weights)
        (expected := trl_loss(tiny, adapted, trainer)).backward()
        assert_close(found["loss"], expected.item())
        matrices = reference.as_peft(trainer, mx.array(found["gradient"]))
        assert max(np.abs(matrix).max() for matrix in matrices.values()) > 1e-2
        for name, matrix in reference.gradients(adapted).items():
            assert_close(matrices[name], matrix)
        kl_terms.append(found["kl"])
    assert min(kl_terms) == 0 < max(kl_terms)


def test_neither_the_memory_plan_nor_accumulation_changes_the_loss(models, train, monkeypatch):
    good = [row | {"label": True} for row in JUDGED[:3]]  # Mostly good answers make the KL term positive.
    usual = {
        "model_path": models("qwen2").path,
        "dataset": [*good, JUDGED[2]],
        "objective": "kto",
        "steps": 4,
    }
    train(**usual, output_path="together")
    assert max(line["kl"] for line in updates("together")) > 0.1
    train(**usual, batch_size=1, gradient_accumulation_steps=4, output_path="accumulated")
    force_plan(monkeypatch, 1, **FROM_DISK)
    train(**usual)
    assert_close(losses("accumulated"), losses("together"))
    assert_close(losses("run"), losses("together"))


def judged_colours(count, seed=0):
    """Every second answer names the wrong colour."""
    names = list(COLOURS)
    return [
        {
            "image": picture(seed + n, colour=COLOURS[names[n % 3]]),
            "question": "Colour?",
            "answer": names[(n + n % 2) % 3],
            "label": "bad" if n % 2 else "good",
        }
        for n in range(count)
    ]


def test_it_learns_from_photos_and_scores_only_the_good_answers(train):
    data = {"dataset": judged_colours(24), "validation_dataset": judged_colours(6, 50)}
    result = train(**data, objective="kto", epochs=6, max_new_tokens=2)
    first, *_, last = events("run", "validation")
    assert last["validation_loss"] < first["validation_loss"] == pytest.approx(0.5)
    assert "On 3 rows its accuracy is 100.0%" in result["verdict"]["message"]


def test_bad_answers_are_read_only_for_kto():
    assert [len(dump(JUDGED, objective=name)[0]) for name in ("sft", "kto")] == [2, 4]


def test_good_and_bad_are_both_read_as_marks():
    rows = [row | {"label": "Good" if row["label"] else "bad"} for row in JUDGED]
    assert dump(rows, objective="kto") == dump(JUDGED, objective="kto")


def test_an_update_of_one_row_is_refused_before_any_work(usual):
    status, result = command("lora", **usual, objective="kto", batch_size=1)
    assert (status, "Raise --batch-size" in result["error"], Path("run").exists()) == (2, True, False)


def test_answers_that_are_all_good_get_a_warning(usual, capsys):
    succeed("lora", **usual, objective="kto", steps=1)
    assert "all good or all bad" in capsys.readouterr().err
