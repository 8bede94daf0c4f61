"""A stable, fast LoRA trainer for vision-language models on MLX.

The names in `__all__` are the public Python interface. Every submodule is internal.
"""

import os

from mlx_stable.api import evaluate, load_model, train
from mlx_stable.core import blas, events
from mlx_stable.core.errors import InputError, UnstableTrainingError
from mlx_stable.core.results import EvalResult, TrainResult
from mlx_stable.terminal import display

__version__ = "0.3.0"
__all__ = [
    "EvalResult",
    "InputError",
    "TrainResult",
    "UnstableTrainingError",
    "__version__",
    "evaluate",
    "load_model",
    "train",
]

blas.preload()
events.default_listeners.append(display.show)
# On an M5, MLX would otherwise round float32 products to TF32, which has only half precision's digits.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
# Silences transformers' advice to install torch, which this package does not use.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
