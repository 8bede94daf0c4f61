from itertools import islice

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten

from mlx_stable.models import log_probs
from mlx_stable.processing.batch import collate
from mlx_stable.processing.buckets import Buckets
from mlx_stable.training import backward, compiling
from mlx_stable.training.optimizer import Moments, Optimizer
from tests.helpers import (
    adapter_vector,
    assert_close,
    loss_and_gradient,
    losses,
    make_trainer,
    mixed_rows,
    picture,
    random_weights,
    text_rows,
    update_of,
    updates,
)


@pytest.mark.parametrize("name", ["idefics3", "mllama"])
def test_a_batch_of_4_equals_4_accumulated_rows_of_unequal_length(models, train, name):
    usual = {"model_path": models(name).path, "dataset": mixed_rows(), "steps": 3, "learning_rate": 1e-3}
    # AdamW magnifies the rounding of a gradient as small as its epsilon. Seed 0 has one, and this has none.
    usual["seed"] = 1
    train(output_path="whole", batch_size=4, **usual)
    train(output_path="parts", batch_size=1, gradient_accumulation_steps=4, **usual)
    for key in ("loss", "grad_norm", "tokens"):
        assert_close(*([line[key] for line in updates(run)] for run in ("whole", "parts")))
    saved = (f"{run}/checkpoints/step-0000003/optimizer.safetensors" for run in ("whole", "parts"))
    assert_close(*(np.array(mx.load(file)["first_moment"]) for file in saved), 2e-5)
    assert_close(adapter_vector("whole"), adapter_vector("parts"))
    assert np.abs(adapter_vector("whole") - adapter_vector("parts")).mean() < 1e-6


@pytest.mark.parametrize("name", ["idefics3", "mllama"])
def test_swapping_the_image_changes_the_loss(models, name):
    rows = [
        {"image": picture(0, colour=c), "question": "Hm?", "answer": "red"}
        for c in ((200, 40, 40), (40, 40, 200))
    ]
    trainer = make_trainer(model_path=models(name).path, dataset=rows)
    first, second = (loss_and_gradient(trainer, [row], trainer.adapter.installed)[0] for row in (0, 1))
    assert abs(first - second) > 1e-3


@pytest.mark.parametrize("name", ["idefics3", "mllama"])
def test_every_lora_matrix_moves_and_no_base_weight_does(models, name):
    trainer = make_trainer(model_path=models(name).path, dataset=mixed_rows(), learning_rate=1e-2)
    before = {key: np.array(value) for key, value in tree_flatten(trainer.model.module.parameters())}
    state = trainer.state
    for _ in range(2):
        state.weights = trainer.step(state, update_of(trainer, [0, 1])).commit()
    trainer.adapter.install(state.weights)
    moved = {
        key
        for key, value in tree_flatten(trainer.model.module.parameters())
        if not np.array_equal(value, before[key])
    }
    assert moved == set(trainer.adapter.shapes)


@pytest.mark.parametrize(
    "name", ["idefics3", "mllama", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "paligemma"]
)
def test_sharing_a_prefix_changes_neither_loss_nor_gradient(models, name):
    questions = ["Is it red?", "Is it red?", "Is it blue or green?", "Is it red?"]
    rows = [
        {"image": picture(n // 3), "question": q, "answer": "no " * n + "yes"}
        for n, q in enumerate(questions)
    ]
    trainer = make_trainer(model_path=models(name).path, dataset=rows)
    weights, batch = random_weights(trainer.adapter), trainer.loader.load([0, 1, 2, 3])
    assert collate(trainer.model, batch)["cells"].size < 0.8 * sum(len(row.token_ids) for row in batch.rows)
    # Where the shared part is most of the row, its attention is shared too.
    assert "leaders" in collate(trainer.model, batch) or name in ("mllama", "gemma3", "paligemma")
    shared = loss_and_gradient(trainer, [0, 1, 2, 3], weights)
    trainer.step.backwards["plain"].pack = False
    for found, expected in zip(shared, loss_and_gradient(trainer, [0, 1, 2, 3], weights), strict=True):
        assert_close(found, expected, 2e-5)


def test_group_by_image_batches_an_images_rows_with_no_array_mask(smol, monkeypatch):
    rows = [{"image": picture(n % 3), "question": f"Question {n}?", "answer": "yes"} for n in range(12)]
    trainer, masks = make_trainer(model_path=smol.path, dataset=rows, group_by_image=True), set()
    first = next(trainer.sampler.updates())
    assert len({row % 3 for row in first}) == 1
    attend = mx.fast.scaled_dot_product_attention
    monkeypatch.setattr(
        mx.fast, "scaled_dot_product_attention", lambda *a, **k: masks.add(k["mask"]) or attend(*a, **k)
    )
    loss_and_gradient(trainer, first, trainer.adapter.installed)
    assert masks - {None} == {"causal"}


@pytest.mark.parametrize("name", ["idefics3", "gemma4"])
def test_checkpointing_changes_nothing_even_with_dropout(models, name):
    trainer = make_trainer(model_path=models(name).path, dataset=mixed_rows(), lora_dropout=0.3)
    weights = random_weights(trainer.adapter)
    _, plain = loss_and_gradient(trainer, [0, 1, 2], weights)
    trainer.step.backwards["plain"].gradient_checkpointing = True
    assert_close(loss_and_gradient(trainer, [0, 1, 2], weights)[1], plain, 1e-5)
    totals = trainer.step.backwards["plain"](weights, trainer.loader.load([0, 1, 2]), 1.0, mx.random.key(1))
    assert np.abs(np.array(totals["gradient"] / totals["count"]) - plain).max() > 1e-3


def test_a_compiled_step_equals_an_eager_one_and_keeps_few_traces(models, monkeypatch, quick_compiler):
    monkeypatch.setattr(backward, "MAX_COMPILED_SHAPES", 2)
    eager, compiled = (
        make_trainer(model_path=models("llama").path, dataset=text_rows(), compile=c) for c in ("off", "on")
    )
    for number, rows in enumerate(([0, 1], [0, 1], [2, 4], [6, 7])):
        weights = random_weights(eager.adapter, number)
        for found, expected in zip(
            *(loss_and_gradient(trainer, rows, weights) for trainer in (compiled, eager)), strict=True
        ):
            assert_close(found, expected, 2e-5)
    assert len(compiled.step.backwards["plain"].traces) == 2


def rows_of_any_length(with_images=False):
    lengths = np.random.default_rng(0).integers([4, 1], [400, 60], (240, 2)).tolist()
    rows = [{"question": "is " * asked, "answer": "red " * answered} for asked, answered in lengths]
    return [row | {"image": picture(n % 2)} for n, row in enumerate(rows)] if with_images else rows


def test_rows_of_any_length_stay_compiled_within_the_trace_cache(models, as_chip):
    trainer = make_trainer(model_path=models("llama").path, dataset=rows_of_any_length(), steps=2000)
    buckets, longest = trainer.step.backwards["plain"].buckets, trainer.memory.planner.footprint.tokens
    batches = (trainer.loader.load(rows) for rows in islice(trainer.sampler.updates(), 120))
    collated = [collate(trainer.model, batch, buckets) for batch in batches]
    assert (
        len({tuple(array.shape for array in one.values()) for one in collated})
        <= backward.MAX_COMPILED_SHAPES
    )
    assert max(one["sources"].shape[1] for one in collated) <= longest


@pytest.mark.parametrize(
    ("steps", "weights", "compiles"), [(2000, 1e6, True), (10, 1e6, False), (2000, 3e9, False)]
)
def test_compiling_must_repay_its_traces_and_its_padding(
    models, as_chip, monkeypatch, steps, weights, compiles
):
    monkeypatch.setattr(compiling, "linear_weights", lambda *_: weights)
    trainer = make_trainer(model_path=models("llama").path, dataset=rows_of_any_length(), steps=steps)
    assert trainer.step.compiles == compiles


@pytest.mark.parametrize("frozen", [False, True])
def test_coarse_padding_changes_neither_loss_nor_gradient(models, frozen, monkeypatch):
    monkeypatch.setattr(mx, "compile", lambda function: function)
    trainer = make_trainer(
        model_path=models("qwen3_5").path, dataset=rows_of_any_length(True)[:3], freeze_image_tokens=frozen
    )
    weights, batch = random_weights(trainer.adapter), trainer.frozen_loader.load([0, 1, 2])
    step = trainer.step.backwards["plain"]
    plain = step(weights, batch, 1.0, mx.random.key(0))
    step.buckets = Buckets(1, 1000, 1000, 1000)
    padded = step(weights, batch, 1.0, mx.random.key(0))
    for name in ("loss", "gradient"):
        assert_close(np.array(padded[name] / padded["count"]), np.array(plain[name] / plain["count"]), 1e-4)


def test_chunked_log_probs_equal_the_whole_matrix(monkeypatch):
    monkeypatch.setattr(log_probs, "CHUNK_LOGITS", 1)
    head, hidden, targets = nn.Linear(16, 50), mx.random.normal((70, 16)), mx.random.randint(0, 50, (70,))
    weights = mx.random.normal((70,))
    ours = mx.value_and_grad(lambda h: (log_probs.chunked_log_probs(head, 50, h, targets) * weights).sum())(
        hidden
    )
    naive = mx.value_and_grad(lambda h: -(nn.losses.cross_entropy(head(h), targets) * weights).sum())(hidden)
    for found, expected in zip(ours, naive, strict=True):
        assert_close(np.array(found), np.array(expected))


def test_clipping_and_adamw_equal_torch_with_a_rate_for_each_weight():
    random, multipliers = np.random.default_rng(0), np.repeat([1.0, 8.0], 5).astype(np.float32)
    start = random.normal(size=10).astype(np.float32)
    halves = [torch.nn.Parameter(torch.tensor(half)) for half in np.split(start, 2)]
    theirs = torch.optim.AdamW(
        [{"params": halves[:1]}, {"params": halves[1:], "lr": 0.08}], 0.01, weight_decay=0.1
    )
    ours, weights = Optimizer(0.01, "constant", 0, 5, 0.1, 1.0), mx.array(start)
    moments = Moments.start(weights)
    for step in range(5):
        gradient = random.normal(size=10).astype(np.float32) / (1 + 2 * step)
        clipped = mx.array(gradient) * ours.clipping(mx.array(np.linalg.norm(gradient)))
        weights, moments = ours.adamw(weights, moments, clipped, step, mx.array(multipliers))
        for half, part in zip(halves, np.split(gradient, 2), strict=True):
            half.grad = torch.tensor(part)
        torch.nn.utils.clip_grad_norm_(halves, 1.0)
        theirs.step()
    assert_close(np.array(weights), torch.cat(halves).detach().numpy(), 1e-5)


def test_lora_plus_speeds_up_b_alone(train):
    for ratio in (1, 4):
        train(output_path=str(ratio), steps=1, lora_plus_ratio=ratio)
    changed = adapter_vector("1") != adapter_vector("4")
    assert 0.3 < changed.mean() < 0.7
    assert_close(adapter_vector("4")[changed], 4 * adapter_vector("1")[changed], 1e-6)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules(schedule, expected):
    for warmup in (2, 0.3):
        assert_close(
            [Optimizer(1, schedule, warmup, 6, 0, 1).learning_rate(step) for step in range(6)], expected
        )


@pytest.mark.parametrize(("loss", "gradient"), [(np.nan, 1.0), (1.0, np.inf), (1.0, np.nan)])
def test_a_non_finite_update_changes_nothing(smol, loss, gradient):
    trainer = make_trainer(model_path=smol.path, dataset=text_rows(1))
    step, state = trainer.step, trainer.state
    old = [np.array(vector) for vector in (state.weights, *step.moments)]
    spoilt = {
        "loss": mx.array(loss),
        "gradient": mx.full(state.weights.shape, gradient),
        "count": mx.array(1.0),
    }
    assert not step.optimizer_step(state, update_of(trainer, [0]), step.empty_totals() | spoilt).is_finite
    assert all(map(np.array_equal, (trainer.adapter.installed, *step.moments), old))


def test_the_loop_never_clears_the_cache_or_wires_memory(train, monkeypatch):
    for name in ("clear_cache", "set_wired_limit"):
        monkeypatch.setattr(mx, name, lambda *_, name=name: pytest.fail(name))
    train(steps=6, validation_fraction=0.2)
    assert losses("run")[-1] < losses("run")[0]
