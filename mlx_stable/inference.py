"""What `mlx_stable.load_model` returns."""

import os
from typing import Any

import numpy as np

from mlx_stable.adapters.files import SavedAdapter
from mlx_stable.models.folder import ModelFolder
from mlx_stable.models.loading import load_weights


class LoadedModel:
    """A model behind the training forward."""

    def __init__(
        self, path: str | os.PathLike[str], dtype: str, adapter_path: str | os.PathLike[str] | None
    ) -> None:
        saved = None if adapter_path is None else SavedAdapter.open(os.fspath(adapter_path))
        self._model = load_weights(
            ModelFolder.open(os.fspath(path)), dtype, saved.quantization if saved else None
        )
        if saved:
            saved.attach(self._model)

    def logits(self, **inputs: Any) -> np.ndarray:
        """Float32 logits of shape (rows, tokens, vocabulary) for what a transformers processor returns.

        Padding may be on either side. Its logits are zero.
        """
        return self._model.logits({name: np.asarray(v) for name, v in inputs.items() if v is not None})
