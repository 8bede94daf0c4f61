"""Each fault, shown in a naive twin and absent from ours."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.optimizers import AdamW
from safetensors.numpy import load_file

from mlx_stable import UnstableTrainingError
from mlx_stable.adapters.lora import LoraLinear, LoraSpec
from mlx_stable.core.events import LogLine, listening
from mlx_stable.models.log_probs import supervised_log_probs
from mlx_stable.processing.batch import collate
from mlx_stable.session import answering, precision_check, session
from mlx_stable.session.generation import generate
from mlx_stable.training.checkpointing import state
from mlx_stable.training.update import Update
from tests import surgery
from tests.helpers import (
    assert_close,
    command,
    events,
    loss_and_gradient,
    losses,
    make_trainer,
    mixed_rows,
    random_weights,
    text_rows,
    updates,
)

MLP = "model.layers.1.mlp"


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture
def llama(models):
    return {"model_path": models("llama").path, "dataset": text_rows(4)}


@pytest.fixture
def overflowing(llama, tmp_path):
    """Its second MLP passes 65,504 inside, and is back to normal at its output."""
    factors = {f"{MLP}.gate_proj.weight": 300, f"{MLP}.up_proj.weight": 300, f"{MLP}.down_proj.weight": 1e-3}
    return llama | {"model_path": surgery.scaled(llama["model_path"], tmp_path / "overflowing", factors)}


def test_a_mean_of_squares_that_overflows_float16(models, tmp_path):
    path = surgery.scaled(models("mllama").path, tmp_path / "loud", {"embed_tokens.weight": 3000})
    wide, half = (
        make_trainer(model_path=path, dataset=mixed_rows(), dtype=dtype) for dtype in ("float32", "float16")
    )
    expected, _ = loss_and_gradient(wide, [0], wide.adapter.installed)
    assert_close(loss_and_gradient(half, [0], half.adapter.installed)[0], expected, 0.01)
    surgery.naive_norms(half.model)
    naive, _ = loss_and_gradient(half, [0], half.adapter.installed)
    assert np.isfinite(naive)
    assert abs(naive - expected) > 0.05


def test_4_bit_activations_that_overflow_are_promoted_before_step_1(overflowing, train):
    usual = overflowing | {"quantize": 4, "batch_size": 4, "steps": 3, "learning_rate": 1e-5}
    naive = make_trainer(**usual, dtype="float16")
    assert not np.isfinite(loss_and_gradient(naive, [0, 1, 2, 3], naive.adapter.installed)[0])
    assert train(**usual, dtype="float16")["float32_modules"] == [MLP]
    train(**usual, dtype="float32", output_path="wide")
    assert_close(losses("run"), losses("wide"), 0.02)
    assert not events("run", "non_finite")


def test_promoted_blocks_are_remembered_and_the_check_still_runs(overflowing, train, monkeypatch):
    checked, comparing = [], precision_check.comparing
    monkeypatch.setattr(
        precision_check, "comparing", lambda *given: checked.append(given[1]) or comparing(*given)
    )
    for name in ("first", "second"):
        assert train(**overflowing, dtype="float16", steps=1, output_path=name)["float32_modules"] == [MLP]
        assert len(events(name, "promoted")) == 1
    assert checked == [set(), {MLP}]


def test_an_overflow_during_the_run_is_located_repaired_and_remembered(overflowing, train, monkeypatch):
    monkeypatch.setattr(session, "promote_inexact_blocks", lambda *_: None)

    def stop_after_two(record):
        if record.get("step") == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(
            **overflowing,
            dtype="float16",
            steps=4,
            save_every=2,
            learning_rate=1e-5,
            callbacks=[stop_after_two],
        )
    assert train(**overflowing, learning_rate=1e-5, resume=True)["float32_modules"] == [MLP]
    (fault,), (repair,) = events("run", "non_finite"), events("run", "promoted")
    assert (fault["module"], fault["phase"], fault["rows"], repair["module"]) == (
        MLP,
        "forward",
        [1, 2, 3, 4],
        MLP,
    )
    assert fault["input_peak"] > 0
    assert [line["step"] for line in updates("run")] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["llama", "mllama"])
def test_padding_never_leaves_an_attention_row_wholly_masked(models, name):
    scores = mx.zeros((2, 2), mx.float16) + mx.array([[-1e9, -1e9], [-1e9, 0]]).astype(mx.float16)
    assert mx.isnan(mx.softmax(scores, axis=-1)[0]).all()
    trainer = make_trainer(
        model_path=models(name).path, dataset=mixed_rows(name == "mllama"), dtype="float16"
    )
    trainer.step.backwards["plain"].pack, weights = False, random_weights(trainer.adapter)
    counts = trainer.loader.split.stats.rows["supervised"][2:]
    alone = [loss_and_gradient(trainer, [row], weights, 256) for row in (2, 3)]
    loss, gradient = loss_and_gradient(trainer, [2, 3], weights, 256)
    assert_close(loss, np.average([own[0] for own in alone], weights=counts), 2e-3)
    assert relative_error(gradient, np.average([own[1] for own in alone], axis=0, weights=counts)) < 0.01


def test_float16_gradients_underflow_without_scaling(llama, tmp_path):
    path = surgery.scaled(llama["model_path"], tmp_path / "faint", {"model.norm.weight": 1e-6})
    wide, half = (
        make_trainer(**llama | {"model_path": path}, dtype=dtype) for dtype in ("float32", "float16")
    )
    weights, rows = random_weights(wide.adapter), [0, 1, 2, 3]
    _, expected = loss_and_gradient(wide, rows, weights)
    assert relative_error(loss_and_gradient(half, rows, weights)[1], expected) > 0.5
    scale = half.state.progress.loss_scale
    assert relative_error(loss_and_gradient(half, rows, weights, scale)[1], expected) < 0.05


def test_the_scale_drops_when_gradients_overflow_and_grows_when_they_do_not(llama, train, monkeypatch):
    monkeypatch.setattr(state, "INITIAL_LOSS_SCALE", 2.0**20)
    naive = make_trainer(**llama, dtype="float16")
    assert not np.isfinite(loss_and_gradient(naive, [0, 1, 2, 3], naive.adapter.installed, 2.0**20)[1]).all()
    train(**llama, dtype="float16", steps=3, learning_rate=1e-3)
    train(**llama, dtype="float32", steps=3, learning_rate=1e-3, output_path="wide")
    assert events("run", "loss_scale")[0]["loss_scale"] < 2**20
    assert_close(losses("run"), losses("wide"), 0.02)
    monkeypatch.setattr(state, "INITIAL_LOSS_SCALE", 4.0)
    monkeypatch.setattr(state, "STEPS_BEFORE_GROWTH", 2)
    train(**llama, dtype="float16", steps=3, overwrite=True)
    assert [line["loss_scale"] for line in updates("run")] == [4, 4, 8]


def test_a_batch_with_no_supervised_token_is_skipped(llama):
    trainer, told = make_trainer(**llama), []
    batch = trainer.loader.assemble(fetched := trainer.loader.fetch([0]))
    batch.rows[0].supervised[:] = False
    inputs = collate(trainer.model, batch)
    weights = inputs["target_weights"]
    assert mx.isnan((supervised_log_probs(trainer.model, inputs) * weights).sum() / weights.sum())
    before = trainer.state.weights, trainer.step.moments
    with listening(told.append):
        assert trainer.train_step(Update([0], [fetched], trainer.loader)) is None
    assert (trainer.state.weights is before[0], trainer.step.moments is before[1]) == (True, True)
    logged = [event.details["message"] for event in told if isinstance(event, LogLine)]
    assert logged == ["Skipped an update: the batch has no supervised token."]


def test_a_learning_rate_of_1_never_writes_a_non_finite_weight(llama, colours, smol, tmp_path):
    naive = make_trainer(**llama, dtype="float16")
    weights, adam = naive.adapter.installed, AdamW(1.0)
    for _ in range(8):
        gradient = mx.array(loss_and_gradient(naive, [0, 1, 2, 3], weights)[1])
        weights = adam.apply_gradients({"w": gradient}, {"w": weights})["w"]
    assert not mx.isfinite(weights).all()
    status, result = command(
        "lora",
        model_path=smol.path,
        dataset=colours,
        no_image_splitting=True,
        dtype="float16",
        learning_rate=1.0,
        steps=12,
        save_every=1,
    )
    assert status == 0 or (status == 3 and "Lower --learning-rate" in result["error"])
    written = list(tmp_path.glob("adapters/**/*.safetensors"))
    assert len(written) >= 3
    assert all(np.isfinite(tensor).all() for file in written for tensor in load_file(file).values())


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    "module",
    ["model.layers.0.mlp.up_proj", "model.layers.1.self_attn.v_proj", "model.layers.1.input_layernorm"],
)
def test_a_planted_nan_is_traced_to_its_module(llama, train, monkeypatch, module, phase):
    around = (
        (lambda f, x: f(x) * np.nan) if phase == "forward" else (lambda f, x: f(surgery.spoil_gradient(x)))
    )
    surgery.after_loading(monkeypatch, lambda model: surgery.wrap(model.find(module), around))
    naive = make_trainer(**llama)
    assert np.isnan(loss_and_gradient(naive, [0], naive.adapter.installed)[1]).any()
    with pytest.raises(
        UnstableTrainingError, match=f"{module} went non-finite in the {phase} pass .*rows 1, 2, 3, 4"
    ):
        train(**llama, steps=5)


def test_one_faulty_row_is_skipped_and_named(models, train, tmp_path):
    rows = text_rows(4)
    rows[2]["question"] = "What is ~ here?"
    path = surgery.poisoned(models("qwen2"), tmp_path / "poisoned", "~")
    assert train(model_path=path, dataset=rows, steps=2)["skipped_rows"] == 1
    assert {event["row"] for event in events("run", "row_skipped")} == {3}
    train(model_path=path, dataset=rows[:2] + rows[3:], steps=2, output_path="without")
    assert_close(losses("run"), losses("without"))


def test_generating_between_steps_changes_no_later_loss(models, train, monkeypatch):
    from mlx_vlm.utils import load_model

    tiny = models("qwen2_vl")
    trainer = make_trainer(model_path=tiny.older_path, dataset=mixed_rows())
    theirs, text = load_model(tiny.older_path), mx.array(trainer.loader.split.tokenize(2).token_ids[None])
    before = np.array(theirs.language_model(text).logits)
    theirs.language_model._position_ids = mx.zeros(
        (3, 1, 200), mx.int32
    )  # What an image prompt leaves behind.
    assert np.abs(np.array(theirs.language_model(text).logits) - before).max() > 0.01

    calls = []
    monkeypatch.setattr(answering, "generate", lambda *arguments: calls.append(1) or generate(*arguments))
    usual = {"model_path": tiny.path, "lora_dropout": 0.1, "steps": 3, "split": "train[:8]"}
    train(**usual, validation_split="train[8:]", validate_every=1, samples=2)
    train(**usual, output_path="quiet")
    assert len(calls) >= 4
    assert losses("run") == losses("quiet")


def test_an_untrained_embedding_is_reported(models, train, tmp_path):
    tiny = models("qwen2")

    def blank(name, tensor):
        if name.endswith("embed_tokens.weight"):
            tensor[tiny.tokenizer.convert_tokens_to_ids("<|im_end|>")] = 0

    train(model_path=surgery.edited(tiny.path, tmp_path / "base", blank), dataset=text_rows(), steps=1)
    assert events("run", "untrained_tokens")[0]["tokens"] == ["<|im_end|>"]


def test_detect_anomaly_logs_activations_and_changes_no_loss(train):
    train(steps=2, detect_anomaly=True)
    train(steps=2, output_path="plain")
    assert all(line["largest_activation"] > 0 for line in updates("run"))
    assert_close(losses("run"), losses("plain"), 1e-6)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_an_update_smaller_than_the_outputs_spacing_survives_half_precision(dtype):
    linear, size = nn.Linear(256, 256, bias=False), mx.finfo(dtype).eps / 20
    linear.set_dtype(dtype)
    layer, x = LoraLinear(linear, LoraSpec(1, 1, 0, ())), mx.random.normal((256, 256)).astype(dtype)
    x[:, 0] = 1
    layer.lora_a, layer.lora_b = mx.eye(256, 1), mx.full((1, 256), size)

    def kept(output):
        assert output.dtype == dtype
        return float((output.astype(mx.float32) - linear(x)).mean()) / size

    assert kept((linear(x).astype(mx.float32) + size).astype(dtype)) < 0.5
    assert kept(layer(x)) == pytest.approx(1, abs=0.05)
