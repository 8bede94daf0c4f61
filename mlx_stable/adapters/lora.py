"""LoRA layers, and the single float32 vector that holds all their weights."""

import math
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np


@dataclass(frozen=True)
class LoraSpec:
    rank: int
    scale: float
    dropout: float
    targets: tuple[str, ...]
    """Full module names."""


def matrix_shape(linear: nn.Module) -> tuple[int, int]:
    """Inputs and outputs of a linear layer, quantized or not."""
    outputs, inputs = linear.weight.shape
    return (inputs * 32 // linear.bits if isinstance(linear, nn.QuantizedLinear) else inputs), outputs


class LoraLinear(nn.Module):
    """A frozen linear layer plus a float32 low-rank update, with mlx-vlm's parameter names."""

    def __init__(self, linear: nn.Module, spec: LoraSpec) -> None:
        super().__init__()
        inputs, outputs = matrix_shape(linear)
        self.linear = linear
        self.lora_a = mx.zeros((inputs, spec.rank))
        self.lora_b = mx.zeros((spec.rank, outputs))
        self.scale, self.dropout = spec.scale, spec.dropout
        self._dropout_key: mx.array | None = None

    def __call__(self, x: mx.array) -> mx.array:
        base, wide = self.linear(x), x.astype(mx.float32)
        # An explicit key gives the same mask on a recomputation, a retry and a resumed run.
        if self._dropout_key is not None:
            kept = mx.random.bernoulli(1 - self.dropout, x.shape, key=self._dropout_key)
            wide = wide * kept / (1 - self.dropout)
        return mx.addmm(base.astype(mx.float32), self.scale * (wide @ self.lora_a), self.lora_b).astype(
            base.dtype
        )


class Adapter:
    """The LoRA layers of one model.

    Training sees their weights as one vector, so clipping, the finiteness test and AdamW each cost a few
    kernels and not a few for each of hundreds of matrices.
    """

    def __init__(self, model: nn.Module, spec: LoraSpec) -> None:
        self.spec = spec
        modules = dict(model.named_modules())
        self.layers = {name: LoraLinear(modules[name], spec) for name in spec.targets}
        for name, layer in self.layers.items():
            parent, _, attribute = name.rpartition(".")
            setattr(modules[parent], attribute, layer)
        self.shapes = {
            f"{name}.{matrix}": layer[matrix].shape
            for name, layer in self.layers.items()
            for matrix in ("lora_a", "lora_b")
        }
        self._boundaries = np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1].tolist()

    def initial_weights(self, seed: int) -> mx.array:
        """PEFT's initialisation: A is uniform and B is zero, so training starts from the base model."""
        random = np.random.default_rng(seed)
        return self.join(
            {
                name: random.uniform(-1, 1, shape) / math.sqrt(shape[0])
                if name.endswith("_a")
                else np.zeros(shape)
                for name, shape in self.shapes.items()
            }
        )

    def join(self, matrices: dict[str, np.ndarray]) -> mx.array:
        return mx.array(np.concatenate([matrices[name].ravel() for name in self.shapes], dtype=np.float32))

    def split(self, vector: mx.array) -> dict[str, mx.array]:
        pieces = zip(self.shapes.items(), mx.split(vector, self._boundaries), strict=True)
        return {name: piece.reshape(shape) for (name, shape), piece in pieces}

    def install(self, weights: mx.array) -> None:
        """Make the model use `weights`, with dropout off."""
        self.bind(self.split(weights), None)

    def bind(self, matrices: dict[str, mx.array], dropout_key: mx.array | None) -> None:
        keys = None
        if dropout_key is not None and self.spec.dropout > 0:
            keys = mx.random.split(dropout_key, len(self.layers))
        for index, (name, layer) in enumerate(self.layers.items()):
            layer.lora_a, layer.lora_b = matrices[f"{name}.lora_a"], matrices[f"{name}.lora_b"]
            layer._dropout_key = None if keys is None else keys[index]
