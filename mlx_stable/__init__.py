"""A stable, fast LoRA trainer for vision-language models on MLX.

The names in `__all__` are the public Python interface. Every submodule is internal.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from mlx_stable import blas
from mlx_stable.errors import InputError, UnstableTrainingError

if TYPE_CHECKING:
    from mlx_stable.inference import LoadedModel

__version__ = "0.1.0"
__all__ = ["InputError", "UnstableTrainingError", "__version__", "load_model", "train"]

blas.preload()
# Silences transformers' advice to install torch, which this package does not use.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def train(**options: Any) -> dict[str, Any]:
    """Train an adapter. Takes the flags of `mlx_stable.lora` as keywords, and returns what `--json` prints.

    `dataset` may also be a `datasets.Dataset` or a list of dicts.
    """
    from mlx_stable.training import loop

    return loop.train(options)


def load_model(
    path: str | os.PathLike[str], dtype: str = "auto", adapter_path: str | os.PathLike[str] | None = None
) -> LoadedModel:
    """Load a model, and optionally an adapter, to run the training forward with `.logits(**inputs)`."""
    from mlx_stable.inference import LoadedModel

    return LoadedModel(path, dtype, adapter_path)
