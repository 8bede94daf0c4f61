"""What the parity and export tests of every family leave out."""

import gc
from pathlib import Path

import mlx.core as mx
import mlx_lm.utils
import mlx_vlm.utils
import numpy as np
import pytest
import torch

import mlx_stable
from tests import reference
from tests.export.test_export import TOKENS, export, in_transformers, trained
from tests.helpers import (
    FROM_DISK,
    assert_close,
    command,
    force_plan,
    loss_and_gradient,
    losses,
    random_weights,
    text_rows,
)
from tests.memory.test_bound import long_rows
from tests.models.test_parity import trainer_for

NEW = ["qwen3_moe", "qwen3_vl_moe", "qwen3_5_moe", "gemma4_moe", "gemma4_unified"]


def test_gradients_of_lora_on_experts_follow_from_those_of_transformers(models):
    tiny = models("qwen3_moe")
    trainer = trainer_for(tiny, train_experts=True, target_modules="switch_mlp.up_proj,switch_mlp.down_proj")
    weights, model, scale = random_weights(trainer.adapter), tiny.reference(), trainer.adapter.spec.scale
    loss, gradient = loss_and_gradient(trainer, [0, 1, 2], weights)
    matrices, found, parts = trainer.adapter.matrices(weights), trainer.adapter.matrices(gradient), {}
    for name in trainer.adapter.layers:
        experts = model.model.layers[int(name.split(".")[2])].mlp.experts
        parts[name] = (
            (experts.down_proj, slice(None)) if "down" in name else (experts.gate_up_proj, slice(96, None))
        )
        update = scale * matrices[f"{name}.lora_b"] @ matrices[f"{name}.lora_a"]
        parts[name][0].data[:, parts[name][1]] += torch.from_numpy(update)
    assert_close(loss, reference.loss_and_gradients(tiny, model, trainer, [0, 1, 2])[0])
    for name, (parameter, rows) in parts.items():
        whole = scale * parameter.grad[:, rows].numpy()
        assert np.abs(found[f"{name}.lora_a"]).max() > 1e-3
        assert_close(found[f"{name}.lora_a"], matrices[f"{name}.lora_b"].swapaxes(1, 2) @ whole)
        assert_close(found[f"{name}.lora_b"], whole @ matrices[f"{name}.lora_a"].swapaxes(1, 2))


@pytest.mark.parametrize("name", NEW)
def test_mlx_vlm_runs_the_merged_model_and_mlx_lm_the_adapter(models, train, name):
    tiny, options = models(name), {"dataset": text_rows(2), "steps": 2, "train_experts": "moe" in name}
    train(model_path=tiny.path, **options)
    export("merged")
    if tiny.family.image_processor:
        found = mlx_vlm.utils.load_model(Path("merged"))(mx.array(TOKENS), None, None).logits
    else:
        train(model_path="merged", **options, overwrite=True)
        found = mlx_lm.utils.load_adapters(mlx_lm.utils.load_model(Path("merged"))[0], "run")(
            mx.array(TOKENS)
        )
    assert_close(np.array(found), mlx_stable.load_model("run", "float32").logits(input_ids=TOKENS), 1e-3)


def test_lora_on_experts_exports_merged_and_not_to_peft(models, train):
    tiny = models("gemma4_moe")
    inputs, expected = trained(tiny, train, train_experts=True)
    export("transformers")
    assert_close(reference.logits(in_transformers(tiny, "transformers"), inputs), expected)
    assert (
        "--format transformers"
        in command("export", adapter_path="run", format="peft", output_path="p")[1]["error"]
    )


@pytest.mark.parametrize("quantize", [4, None])
def test_experts_train_in_float16(models, train, quantize):
    options = {"dataset": text_rows(2), "steps": 4, "dtype": "float16", "train_experts": True}
    train(model_path=models("qwen3_moe").path, **options, quantize=quantize, lora_dropout=0.1)
    assert losses("run")[-1] < 0.95 * losses("run")[0]
    assert export("merged", merged_precision="float32")["max_logit_difference"] < 1e-3


@pytest.mark.on_cpu
@pytest.mark.exact_memory
@pytest.mark.parametrize("way", [{}, FROM_DISK], ids=["whole", "from disk"])
@pytest.mark.parametrize("name", NEW)
def test_the_plan_bounds_the_peak(models, train, monkeypatch, name, way):
    force_plan(monkeypatch, **way)
    gc.collect()
    rows = long_rows("qwen3" if name == "qwen3_moe" else "gemma4", 200)
    options = {"steps": 2, "learning_rate": 1e-4, "train_experts": name == "qwen3_moe", "score_rows": 0}
    result = train(model_path=models(name).path, dataset=rows, **options)
    assert 1 <= result["planned_memory_bytes"] / result["peak_memory_bytes"] < 1.6


def test_flags_that_a_model_has_no_part_for_are_refused(models, train):
    with pytest.raises(mlx_stable.InputError, match="has no experts"):
        train(train_experts=True)
    with pytest.raises(mlx_stable.InputError, match="no vision tower"):
        train(model_path=models("gemma4_unified").path, train_vision=True)
