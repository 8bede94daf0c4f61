"""A small Qwen3.5 with random weights, in widths that Metal has kernels for."""

from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mlx_stable.core import storage
from mlx_stable.models.folder import ModelFolder

_CONTROLS = ["<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role[0] }}:{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>a:{% endif %}"
)
_DECODER = {
    "vocab_size": len(_CONTROLS) + 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
    "eos_token_id": 0,
}
_TOWER = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "out_hidden_size": 64,
    "num_heads": 1,
    "patch_size": 4,
    "num_position_embeddings": 16,
}


def write_made_up_model(folder: Path) -> None:
    folder.mkdir()
    vocabulary = [*_CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {
            "model_type": "qwen3_5",
            "text_config": _DECODER,
            "vision_config": _TOWER,
            "image_token_id": _CONTROLS.index("<|image_pad|>"),
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": _CONTROLS[0],
            "chat_template": _TEMPLATE,
        },
        "preprocessor_config.json": {"patch_size": 4, "min_pixels": 256, "max_pixels": 1024},
    }
    for name, content in files.items():
        storage.write_json(folder / name, content)
    opened = ModelFolder.open(str(folder))
    mx.random.seed(0)
    weights = dict(tree_flatten(opened.family.build(opened.config).parameters()))
    mx.save_safetensors(folder / "model.safetensors", weights)
