"""The planner's estimates for models too large to run here. Only shapes are built, never weights."""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import mlx.core as mx
import mlx.nn as nn

from mlx_stable import storage
from mlx_stable.adapters import targets
from mlx_stable.adapters.lora import Adapter
from mlx_stable.config import Options
from mlx_stable.models.folder import ModelFolder
from mlx_stable.models.images import ImagePlan
from mlx_stable.training.memory.cost import StepCost

QWEN = {
    **{"model_type": "qwen2_5_vl", "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36},
    **{
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048},
}
LLAMA = {"model_type": "mllama"}
"""Transformers' defaults are the 11B model's."""
SUPERVISED = 20


def estimate(name: str, config: dict[str, Any], plan: ImagePlan, tokens: int) -> list[str]:
    with tempfile.TemporaryDirectory() as path:
        storage.write_json(Path(path, "config.json"), config)
        folder = ModelFolder.open(path)
    module = folder.family.build(
        folder.config
        | {"text_config": folder.config["text_config"] | {"tie_word_embeddings": config is QWEN}}
    )
    module.set_dtype(mx.bfloat16)
    nn.quantize(
        module, class_predicate=lambda path, part: hasattr(part, "to_quantized") and "language" in path
    )
    model = folder.family(module, folder.config, "bfloat16")
    tower = model.tower_work(plan)
    adapter = Adapter(module, targets.choose(model, Options()))
    cost = StepCost(model, adapter, tokens, SUPERVISED, 1, tower, fused_attention=True)
    step, image = cost.step_flops(tokens, (1, tokens), SUPERVISED, 1), cost.tower_flops(tower)
    memory = [
        cost.weight_bytes,
        cost.peak_bytes(1, False),
        cost.peak_bytes(4, False),
        cost.peak_bytes(4, True),
    ]
    work = [f"{step / 1e12:.1f}", f"{image / 1e12:.1f}", f"{(step + image) / step:.1f}x"]
    return [name, *work, *(f"{size / 1e9:.1f}" for size in memory)]


def main() -> None:
    header = ["estimate", "step, TFLOP a row", "tower, TFLOP an image", "cache's gain", "weights, GB"]
    common.show(
        [*header, "batch 1, GB", "batch 4, GB", "batch 4 with checkpointing, GB"],
        [
            estimate("Qwen2.5-VL 3B, a 448 x 448 image, 356 tokens", QWEN, ImagePlan.whole((448, 448)), 356),
            estimate("Qwen2.5-VL 3B, the same image, 2,048 tokens", QWEN, ImagePlan.whole((448, 448)), 2048),
            estimate(
                "Llama 3.2 Vision 11B, one image, 100 tokens",
                LLAMA | {"vision_config": {"image_size": 560}},
                ImagePlan.whole((560, 560)),
                100,
            ),
        ],
    )


if __name__ == "__main__":
    main()
