"""Every family against transformers and PEFT, in float32."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_stable
from tests import reference
from tests.helpers import assert_close, loss_and_gradient, make_trainer, mixed_rows, random_weights
from tests.tiny.families import FAMILIES, RELATIVES, VISION_FAMILIES


def bound(name):
    """Qwen3.5 magnifies rounding: transformers' own float32 gradients are 4e-4 from its float64 ones."""
    return 5e-4 if name.startswith("qwen3_5") else 1e-4


def trainer_for(tiny, path=None, **options):
    rows = mixed_rows(with_images=bool(tiny.family.image_processor))
    return make_trainer(model_path=path or tiny.path, dataset=rows, **options)


def assert_same_gradients(trainer, gradient, expected, tolerance=1e-4):
    found = reference.as_peft(trainer, mx.array(gradient))
    assert max(np.abs(matrix).max() for matrix in expected.values()) > 1e-2
    for name, matrix in expected.items():
        assert np.abs(found[name] - matrix).max() <= tolerance, name


@pytest.mark.parametrize("layout", ["path", "older_path"])
@pytest.mark.parametrize("name", FAMILIES | RELATIVES)
def test_logits_equal_transformers(models, name, layout):
    tiny = models(name)
    ours, theirs = mlx_stable.load_model(getattr(tiny, layout), "float32"), tiny.reference()
    examples = trainer_for(tiny).loader.split.examples
    # Text comes after the images, so that any state kept from them would show.
    for rows in ([0], [1], [0, 1, 3], [2]):
        inputs = reference.encode(tiny, [examples[index] for index in rows])
        real = inputs["attention_mask"].numpy() > 0
        assert_close(ours.logits(**inputs)[real], reference.logits(theirs, inputs)[real], bound(name))


@pytest.mark.parametrize("layout", ["path", "older_path"])
@pytest.mark.parametrize("name", FAMILIES | RELATIVES)
def test_loss_and_gradients_equal_peft(models, name, layout):
    tiny = models(name)
    trainer = trainer_for(tiny, getattr(tiny, layout))
    weights = random_weights(trainer.adapter)
    adapted = reference.with_adapter(tiny.reference(), trainer, weights)
    with reference.pillow_resize():
        for rows in ([0], [1], [0, 1, 2, 3], [2]):
            loss, gradient = loss_and_gradient(trainer, rows, weights)
            expected_loss, expected = reference.loss_and_gradients(tiny, adapted, trainer, rows)
            assert_close(loss, expected_loss)
            assert_same_gradients(trainer, gradient, expected, bound(name))


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_gradients_in_the_tower_and_projector_equal_peft_with_checkpointing(models, name):
    tiny = models(name)
    trainer = trainer_for(tiny, train_vision=True, train_projector=True, gradient_checkpointing=True)
    weights = random_weights(trainer.adapter, size=0.03)
    adapted = reference.with_adapter(tiny.reference(), trainer, weights)
    with reference.pillow_resize():
        loss, gradient = loss_and_gradient(trainer, [0, 1, 2, 3], weights)
    expected_loss, expected = reference.loss_and_gradients(tiny, adapted, trainer, [0, 1, 2, 3])
    assert trainer.loader.features.cache is None
    assert_close(loss, expected_loss)
    assert_same_gradients(trainer, gradient, expected)


@pytest.mark.parametrize(
    "variant",
    [{"dora": True}, {"rslora": True}, {"target_modules": "q_proj,v_proj"}, {"lora_layers": 1}],
    ids=str,
)
def test_adapter_variants_equal_peft(models, variant):
    tiny = models("qwen2")  # It has biases, which DoRA must leave unscaled.
    trainer = trainer_for(tiny, **variant)
    weights = random_weights(trainer.adapter)
    loss, gradient = loss_and_gradient(trainer, [0, 1, 2], weights)
    adapted = reference.with_adapter(tiny.reference(), trainer, weights)
    expected_loss, expected = reference.loss_and_gradients(tiny, adapted, trainer, [0, 1, 2])
    assert_close(loss, expected_loss)
    assert_same_gradients(trainer, gradient, expected)


@pytest.mark.parametrize("name", ["idefics3", "mllama", "qwen3_5", "gemma3", "gemma4", "paligemma"])
def test_a_later_token_never_changes_an_earlier_logit(models, name):
    tiny = models(name)
    model, examples = mlx_stable.load_model(tiny.path, "float32"), trainer_for(tiny).loader.split.examples
    for index in (0, 2):
        inputs = reference.encode(tiny, [examples[index]])
        before = model.logits(**inputs)
        inputs["input_ids"][0, -3] += 1
        after = model.logits(**inputs)
        assert_close(after[0, :-3], before[0, :-3], 1e-6)
        assert np.abs(after[0, -3:] - before[0, -3:]).max() > 1e-2


def test_left_padding_gives_the_same_logits(models):
    tiny = models("qwen2_vl")
    model, examples = mlx_stable.load_model(tiny.path, "float32"), trainer_for(tiny).loader.split.examples
    left, right = (reference.encode(tiny, [examples[0], examples[1]], side) for side in ("left", "right"))
    real = [model.logits(**inputs)[inputs["attention_mask"].numpy() > 0] for inputs in (left, right)]
    assert_close(*real, 1e-6)
