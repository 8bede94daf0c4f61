"""Makes a model compute with the matrices in GGUF files, which it reads a block at a time."""

from collections import defaultdict

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten

from mlx_stable.export.gguf.files import StoredTensor, row_blocks
from mlx_stable.export.gguf.tensors import Origin, Tensor
from mlx_stable.models.base import Model
from mlx_stable.models.weights import Weights

_Parts = list[tuple[Origin, StoredTensor]]


class _StoredLinear(nn.Module):
    def __init__(self, parts: _Parts) -> None:
        super().__init__()
        self._tensors = [tensor for _, tensor in parts]
        self._places = mx.array(np.argsort(np.concatenate([origin.order for origin, _ in parts])))
        self.weight = mx.zeros((len(self._places), 0))  # The model reads only the number of rows.
        self.bias = parts[0][0].base.get("bias", mx.array(0.0))

    def __call__(self, x: mx.array) -> mx.array:
        return self.as_linear(x) + self.bias

    def as_linear(self, x: mx.array) -> mx.array:
        pieces = []
        for tensor in self._tensors:
            for rows in row_blocks(tensor.shape):
                pieces.append(x @ mx.array(tensor.rows(rows)).T)
                mx.eval(pieces[-1])
        return mx.concatenate(pieces, axis=-1)[..., self._places]


class _StoredEmbedding(_StoredLinear):
    def __call__(self, x: mx.array) -> mx.array:
        ids, places = np.unique(np.array(x), return_inverse=True)
        rows = np.concatenate([self._tensors[0].rows(slice(index, index + 1)) for index in ids.tolist()])
        return mx.array(rows[places.reshape(x.shape)])


def use_stored_matrices(model: Model, tensors: list[Tensor], stored: dict[str, StoredTensor]) -> None:
    """Replace the model's matrices with the stored ones. The model loses its adapter permanently."""
    parts: dict[str, _Parts] = defaultdict(list)
    for tensor in tensors:
        if tensor.origin:
            parts[tensor.origin.path].append((tensor.origin, stored[tensor.name]))
    modules = [
        (path, (_StoredEmbedding if own[0][0].base is model.embedding else _StoredLinear)(own))
        for path, own in parts.items()
    ]
    model.module.update_modules(tree_unflatten(modules))
    model.weights = Weights()
