"""A stable, fast LoRA trainer for vision-language models on MLX.

The names in `__all__` are the public Python interface. Every submodule is internal.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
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


def train(*, callbacks: Sequence[Callable[[dict[str, Any]], None]] = (), **options: Any) -> dict[str, Any]:
    """Train an adapter. Takes the flags of `mlx_stable.lora` as keywords, and returns what `--json` prints.

    `dataset` may also be a `datasets.Dataset` or a list of dicts. Each callback gets every line of
    metrics.jsonl as it is written.
    """
    from mlx_stable import config
    from mlx_stable.diagnostics import watchers
    from mlx_stable.training import launch

    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions.")
    given = config.gather(options, config.TRAINING_GROUPS)
    watchers.trackers(given.get("report_to"))  # A missing package should show before the model loads.
    return launch.train(given, partial(watchers.watching, callbacks))


def load_model(
    path: str | os.PathLike[str], dtype: str = "auto", adapter_path: str | os.PathLike[str] | None = None
) -> LoadedModel:
    """Load a model, and optionally an adapter, to run the training forward with `.logits(**inputs)`."""
    from mlx_stable.inference import LoadedModel

    return LoadedModel(path, dtype, adapter_path)
