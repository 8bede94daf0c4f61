"""Training on from PEFT's adapters, whichever weights they include."""

import mlx.core as mx
import numpy as np
import peft
import pytest
from safetensors.numpy import load_file

import mlx_stable
from tests import reference
from tests.helpers import assert_close, loss_and_gradient, make_trainer, mixed_rows, succeed

KINDS = {
    "LoRA on the head": {"target_modules": ["q_proj", "lm_head"]},
    "DoRA on the head": {"target_modules": ["q_proj", "lm_head"], "use_dora": True},
    "the whole head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "the embedding": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    "all": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
}


def from_peft(tiny, kind):
    adapted = peft.get_peft_model(
        tiny.reference(), peft.LoraConfig(r=2, init_lora_weights=False, **KINDS[kind])
    )
    adapted.save_pretrained("theirs")
    rows = mixed_rows(bool(tiny.family.image_processor)) * 3
    return adapted.eval(), {"model_path": tiny.path, "adapter_path": "theirs", "dataset": rows}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["qwen2", "llama", "qwen3_5"])  # The last two have tied heads.
def test_every_weight_gets_pefts_gradient(models, name, kind, monkeypatch):
    from mlx_stable.models import log_probs

    monkeypatch.setattr(log_probs, "CHUNK_LOGITS", 1)
    adapted, options = from_peft(models(name), kind)
    trainer, rows = make_trainer(**options), list(range(12))
    with reference.pillow_resize():
        loss, gradient = loss_and_gradient(trainer, rows, trainer.adapter.installed)
    expected_loss, expected = reference.loss_and_gradients(models(name), adapted, trainer, rows)
    found = reference.as_peft(trainer, mx.array(gradient))
    assert_close(loss, expected_loss)
    assert found.keys() == expected.keys()
    for key, matrix in expected.items():
        assert np.abs(found[key]).max() > 0, key
        assert_close(found[key], matrix, 5e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen2", {}), ("llama", {}), ("llama", {"gradient_checkpointing": True, "dtype": "float16"})],
)
def test_the_head_moves_and_exports(models, train, name, options):
    _, usual = from_peft(models(name), "the whole head")
    train(**usual, **options, steps=2)
    before, after = load_file("theirs/adapter_model.safetensors"), load_file("run/adapters.safetensors")
    assert np.abs(after["lm_head.weight"] - before["base_model.model.lm_head.weight"]).max() > 1e-3
    for kind in ("merged", "transformers", "peft"):
        assert (
            succeed("export", adapter_path="run", format=kind, output_path=kind)["max_logit_difference"]
            < 1e-4
        )


def test_a_trained_embedding_is_never_compiled_out(models):
    with pytest.raises(mlx_stable.InputError, match="embedding"):
        make_trainer(**from_peft(models("qwen2"), "the embedding")[1], compile="on")
