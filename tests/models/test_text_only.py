"""Gemma 3's text models, and vision-language models that mlx-lm converted without their tower."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import peft
import pytest
import transformers as tf
from mlx_lm.tuner.utils import load_adapters
from safetensors.numpy import load_file, save_file

import mlx_stable
from mlx_stable.adapters import files
from mlx_stable.adapters.record import TrainingRecord
from mlx_stable.models.folder import ModelFolder
from tests import reference
from tests.export.test_export import TOKENS, export
from tests.helpers import assert_close, command, make_trainer, text_rows
from tests.models.test_parity import bound
from tests.tiny import edit_json

PUBLISHED_KEYS = {
    "gemma3_text": {"final_logit_softcapping": None},
    "gemma4": {"global_head_dim": 32, "num_global_key_value_heads": 2},
    "qwen3_5": {"full_attention_interval": 2, "tie_word_embeddings": True},
    "mistral3": {"tie_word_embeddings": True},
}
"""What mlx-lm relies on, which the published configs say and the tiny ones do not."""


def converted(tiny, target=Path("converted")):
    """By mlx-lm's own code, with the image processor's settings left behind."""
    config = json.loads((tiny.older_path / "config.json").read_text()) | {"vocab_size": len(tiny.tokenizer)}
    config |= {"mm_tokens_per_image": 256} if tiny.name == "gemma3" else {}
    config.get("text_config", config).update(PUBLISHED_KEYS.get(tiny.name, {}))
    model, config = mlx_lm.utils.load_model(tiny.older_path, model_config=config)
    shutil.copytree(tiny.older_path, target, ignore=shutil.ignore_patterns("model*"))
    mlx_lm.utils.save_model(target, model)
    mlx_lm.utils.save_config(config, target / "config.json")
    return target


def in_mlx_lm(path, adapter=None):
    model = mlx_lm.utils.load_model(Path(path))[0]
    return np.array((load_adapters(model, adapter) if adapter else model)(mx.array(TOKENS)))


def in_torch(model):
    return reference.logits(model, tf.BatchEncoding({"input_ids": TOKENS.tolist()}, tensor_type="pt"))


def trained_logits(train, path):
    train(model_path=path, dataset=text_rows(2), steps=1)
    return mlx_stable.load_model("run").logits(input_ids=TOKENS)


@pytest.mark.parametrize("name", ["gemma3", "gemma3_text", "gemma4", "qwen3_5", "mistral3"])
def test_a_conversion_trains_and_goes_back_to_mlx_lm_and_peft(models, train, name):
    tiny = models(name)
    expected = trained_logits(train, path := converted(tiny))
    assert np.abs(expected - in_mlx_lm(path)).max() > 0.1
    export("merged"), export("peft")
    for found in (in_mlx_lm(path, "run"), in_mlx_lm("merged")):
        assert_close(found, expected, 0.02 if "gemma3" in name else 1e-3)  # It rounds Gemma 3's scale.
    if name != "gemma3_text":  # Its tiny model caps the logits, and test_export.py covers it.
        whole = peft.PeftModel.from_pretrained(tiny.reference(), "peft")
        assert_close(in_torch(whole), expected, bound(name))
    if name == "gemma3":
        export("transformers")
        assert_close(in_torch(tf.Gemma3ForCausalLM.from_pretrained("transformers")), expected)
    elif name == "qwen3_5":
        result = command("export", adapter_path="run", format="transformers", output_path="whole")[1]
        assert "no vision tower" in result["error"]


def test_the_weights_decide_whether_there_is_a_tower(models, colours):
    def takes_images(path):
        return ModelFolder.open(str(path)).family.takes_images

    whole, path = models("gemma3").older_path, converted(models("gemma3"))
    shutil.copy(whole / "config.json", path)
    status, result = command("check", model_path=path, dataset=colours)
    assert (status, "reads only text" in json.dumps(result)) == (2, True)

    # Before the weights are downloaded, the index says, or failing that the config.
    (path / "model.safetensors").rename("decoder.safetensors")
    assert not takes_images(path)
    (path / "model.safetensors.index.json").unlink()
    assert takes_images(path)
    # The tower may be in a shard that is yet to come.
    Path("decoder.safetensors").rename(path / "model-00001-of-00002.safetensors")
    assert takes_images(path)
    edit_json(path / "config.json", lambda config: config.pop("vision_config"))
    assert not takes_images(path)


def test_a_text_model_and_its_adapter_load_under_mlx_vlms_names(models, train):
    """They are also the names under which the first release trained and merged Gemma 3's text models."""

    def prefix_names(file):
        save_file({f"language_model.{name}": value for name, value in load_file(file).items()}, file)

    def prefix_keys(config):
        saved = config["lora_parameters"]
        saved["keys"] = [f"language_model.{name}" for name in saved["keys"]]

    path = shutil.copytree(models("gemma3_text").path, Path("model"))
    expected = trained_logits(train, path)
    prefix_names(path / "model.safetensors"), prefix_names("run/adapters.safetensors")
    edit_json(Path("run/adapter_config.json"), prefix_keys)
    export("transformers")
    assert_close(in_torch(tf.Gemma3ForCausalLM.from_pretrained("transformers")), expected)
    # What a resumed run reads, and then writes over.
    adapter = make_trainer(model_path=path, dataset=text_rows(2)).adapter
    files.save_adapter(Path("run"), adapter, files.read_weights(Path("run"), adapter), TrainingRecord())
    assert_close(mlx_stable.load_model(path, adapter_path="run").logits(input_ids=TOKENS), expected)
