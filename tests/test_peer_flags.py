import json
import re
import shlex
from pathlib import Path

import pytest

from mlx_stable import api
from mlx_stable.terminal import peer_flags
from tests.helpers import command, succeed, text_rows, write_jsonl

MLX_LM = """
model: base
train: true
fine_tune_type: dora
optimizer: adamw
optimizer_config: {adamw: {betas: [0.9, 0.999], weight_decay: 0.05}, sgd: {momentum: 1}}
data: my data
num_layers: 16
iters: 1001
grad_accumulation_steps: 4
val_batches: 25
learning_rate: 1e-5
steps_per_eval: 200
resume_adapter_file: null
test: false
grad_checkpoint: false
lora_parameters: {keys: [self_attn.q_proj, self_attn.v_proj], rank: 4, scale: 20.0, dropout: 0.1}
lr_schedule: {name: cosine_decay, warmup: 100, arguments: [3e-5, 1000, 1e-7]}
"""


@pytest.fixture
def options_of(monkeypatch):
    monkeypatch.setattr(api, "train", lambda **given: {k: v for k, v in given.items() if v})
    return lambda words: succeed("lora", *shlex.split(words))


def test_an_mlx_lm_file_is_translated_by_meaning_and_our_command_says_the_same(options_of, capsys):
    Path("lora.yaml").write_text(MLX_LM)
    options = options_of("-c lora.yaml --num-layers 8")
    assert options == {
        **{"model_path": "base", "dataset": "my data", "dora": True, "weight_decay": 0.05, "lora_layers": 8},
        **{"steps": 250, "gradient_accumulation_steps": 4, "validate_every": 50, "learning_rate": 3e-5},
        **{"lora_rank": 4, "lora_alpha": 80, "lora_dropout": 0.1, "lr_schedule": "cosine", "warmup": 100},
        "target_modules": "self_attn.q_proj,self_attn.v_proj",
    }
    printed = capsys.readouterr().err
    assert "--val-batches is not applied" in printed
    again = peer_flags.config.gather(options_of(re.search("mlx-stable lora (.*)", printed)[1]), options)
    assert again == options


def test_an_mlx_vlm_command_is_translated(options_of):
    words = "--model m --dataset d --hf-dataset-config c --iters 9 --gradient-accumulation-steps 2 --compile"
    more = (
        "--no-grad-checkpoint --target-modules a b --lr-schedule linear_schedule --train-mode dpo --task vlm"
    )
    assert options_of(f"{words} {more} --adapter-file out/adapters.safetensors --grad-clip 2") == {
        **{
            "model_path": "m",
            "dataset": "d:c",
            "steps": 5,
            "gradient_accumulation_steps": 2,
            "compile": "on",
        },
        **{"target_modules": "a,b", "lr_schedule": "linear", "objective": "dpo", "output_path": "out"},
        "max_grad_norm": 2,
    }


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--model m --adapter-path out", "--output-path"),
        ("--optimizer sgd", "AdamW"),
        ("--iters many", "--iters is 'many'"),
        ("--iters 5 --steps 6", "disagree"),
        ("--lora-parameters 3", "--lora-parameters is"),
    ],
)
def test_what_has_no_equivalent_says_what_to_use(words, advice):
    status, result = command("lora", *words.split())
    assert (status, advice in result["error"]) == (2, True), result


def test_every_option_of_mlx_lm_is_known():
    from mlx_lm.lora import CONFIG_DEFAULTS

    assert CONFIG_DEFAULTS.keys() - {*peer_flags.NAMES, *peer_flags.config.FIELDS} == {"config"}


def test_such_a_command_trains_with_their_scale(models):
    Path("data").mkdir()
    write_jsonl(Path("data/train.jsonl"), text_rows(4))
    Path("lora.yaml").write_text("lora_parameters: {rank: 2, scale: 20.0, dropout: 0.0}")
    words = [
        "--model",
        str(models("llama").path),
        "--train",
        "--data",
        "data",
        "--iters",
        "1",
        "-c",
        "lora.yaml",
    ]
    assert succeed("lora", *words)["steps"] == 1
    assert json.loads(Path("adapters/adapter_config.json").read_text())["lora_parameters"]["scale"] == 20
