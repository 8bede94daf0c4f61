"""mlx-vlm's own model, LoRA layers, loss and optimizer, on rows that we have tokenized."""

from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import AdamW
from mlx_vlm.trainer.losses.cross_entropy import cross_entropy
from mlx_vlm.trainer.peft.utils import get_peft_model
from mlx_vlm.utils import load_model

from benchmarks.peers import TARGETS
from mlx_stable.processing.tokens import TokenizedRow


def load(model: Path, dtype: str | None = None) -> nn.Module:
    theirs = load_model(model)
    if dtype:
        theirs.set_dtype(common.DTYPES[dtype])
    return theirs


def adapt(theirs: nn.Module) -> AdamW:
    get_peft_model(theirs, TARGETS, 8, 16, 0.0, verbose=False).train()
    optimizer = AdamW(2e-4, bias_correction=True)
    optimizer.init(theirs.trainable_parameters())
    return optimizer


def loss_of(theirs: nn.Module, rows: Sequence[TokenizedRow], with_tower: bool) -> Callable[[], mx.array]:
    """The rows are of one length. `with_tower` is for Qwen, and gives it blank images of the rows' size."""
    token_ids = mx.array(np.stack([row.token_ids for row in rows]))
    supervised = mx.array(np.stack([row.supervised[1:] for row in rows]))

    def logits() -> mx.array:
        if not with_tower:
            return theirs.language_model(token_ids[:, :-1]).logits
        patch = theirs.config.vision_config.patch_size
        height, width = (side // patch for side in rows[0].images[0].plan.tile)
        dtype = theirs.vision_tower.patch_embed.proj.weight.dtype
        pixels = mx.zeros((len(rows) * height * width, 2 * 3 * patch**2), dtype)
        grids = mx.array([[1, height, width]] * len(rows))
        return theirs(token_ids[:, :-1], pixels, None, image_grid_thw=grids).logits

    return lambda: cross_entropy(logits(), token_ids[:, 1:], supervised)[0]
