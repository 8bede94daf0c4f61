"""A LoRA adapter on a model. Its snapshots are single float32 vectors that hold all of its weights."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Self

import mlx.core as mx
import numpy as np
from mlx.utils import tree_unflatten

from mlx_stable.adapters import targets
from mlx_stable.adapters.base import Trainable, TrainingBytes
from mlx_stable.adapters.lora import DoraLinear, LoraExperts, LoraLinear, LoraSpec
from mlx_stable.core import storage
from mlx_stable.core.config import Options
from mlx_stable.models.base import Model
from mlx_stable.models.precision import is_experts
from mlx_stable.models.weights import Arrays

_STATE_COPIES = 5
"""The weights, AdamW's two moments, the summed gradient and the last sound weights."""
_OPTIMIZER_COPIES = 9


class LoraAdapter(Trainable[mx.array]):
    """One vector lets clipping, the finiteness test and AdamW each run in a few kernels."""

    noun = "adapter"
    too_large = "Training an adapter of this size", "Lower --lora-rank or --lora-layers"

    def __init__(self, model: Model, spec: LoraSpec, undo: ExitStack) -> None:
        self.spec = spec
        modules = dict(model.module.named_modules())
        kind = DoraLinear if spec.dora else LoraLinear
        self.layers = {
            name: model.weights.run(
                [modules[name]] if spec.dora else [],
                partial(LoraExperts if is_experts(modules[name]) else kind, modules[name], spec),
            )
            for name in spec.targets
        }
        places = {
            f"{name}.{key}": (layer, key) for name, layer in self.layers.items() for key in kind.matrices
        }
        for name in spec.full_tensors:
            path, _, key = name.rpartition(".")
            places[name] = modules[path], key
            model.weights.pin(modules[path], undo)
        self._whole_dtypes = {name: places[name][0][places[name][1]].dtype for name in spec.full_tensors}
        self._adapted_modules = tree_unflatten(list(self.layers.items()))
        self._base_modules = tree_unflatten([(name, modules[name]) for name in self.layers])
        model.module.update_modules(self._adapted_modules)
        undo.callback(model.module.update_modules, self._base_modules)
        super().__init__(model, places, undo)
        self._boundaries = np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1].tolist()
        pieces = [owner[key].astype(mx.float32).flatten() for owner, key in places.values()]
        self.base = self.installed = mx.concatenate(pieces)
        mx.eval(self.base)

    @classmethod
    def new(cls, model: Model, options: Options) -> Self:
        adapter = cls(model, targets.choose(model, options), ExitStack())
        adapter.install(adapter.initial_weights(options.seed))
        return adapter

    def initial_weights(self, seed: int) -> mx.array:
        """PEFT's initialisation: A is uniform and B is zero, so training starts from the base model."""
        random = np.random.default_rng(seed)
        matrices = self.matrices(self.base)
        for name, shape in self.shapes.items():
            if name.endswith(".lora_a"):
                matrices[name] = random.uniform(-1, 1, shape) / math.sqrt(shape[0 if len(shape) == 2 else -1])
        return self.join(matrices)

    def rate_multipliers(self, for_b: float) -> mx.array:
        rates = {name: for_b if name.endswith(".lora_b") else 1.0 for name in self.shapes}
        return self.join({name: np.full(self.shapes[name], rate) for name, rate in rates.items()})

    def join(self, matrices: dict[str, np.ndarray]) -> mx.array:
        return mx.array(np.concatenate([matrices[name].ravel() for name in self.shapes], dtype=np.float32))

    def tensors(self, weights: mx.array) -> dict[str, mx.array]:
        pieces = zip(self.shapes.items(), mx.split(weights, self._boundaries), strict=True)
        return {name: piece.reshape(shape) for (name, shape), piece in pieces}

    def matrices(self, vector: mx.array | np.ndarray) -> dict[str, np.ndarray]:
        pieces = zip(self.shapes.items(), np.split(np.array(vector), self._boundaries), strict=True)
        return {name: piece.reshape(shape) for (name, shape), piece in pieces}

    def install(self, weights: mx.array) -> None:
        self.installed = weights
        self.bind(self.tensors(weights), None)
        for layer in self.layers.values() if weights is self.base else ():
            layer.is_on = False

    def take_off(self) -> None:
        """Leave the model to another adapter. Unlike `detach`, this can be undone, and it reads no file."""
        self.model.module.update_modules(self._base_modules)
        base = self.tensors(self.base)
        self.assign({name: base[name].astype(dtype) for name, dtype in self._whole_dtypes.items()})

    def put_on(self) -> None:
        self.model.module.update_modules(self._adapted_modules)
        self.install(self.installed)

    def bind(self, tensors: Arrays, dropout_key: mx.array | None) -> None:
        self.assign(tensors)
        keys = None
        if dropout_key is not None and self.spec.dropout > 0:
            keys = mx.random.split(dropout_key, len(self.layers))
        for index, layer in enumerate(self.layers.values()):
            layer.is_on, layer._dropout_key = True, None if keys is None else keys[index]

    def digest(self, weights: mx.array) -> str:
        spec, matrices = self.spec, self.matrices(weights)
        has_update = any(matrix.any() for name, matrix in matrices.items() if name.endswith("lora_b"))
        if weights is self.base or not (has_update or spec.dora or spec.full_tensors):
            return ""
        return storage.digest_values(list(matrices), spec.scale, storage.digest(np.array(weights).tobytes()))

    def training_bytes(self, ranks: int, extra_copies: int) -> TrainingBytes:
        size = self.base.nbytes
        return TrainingBytes((_STATE_COPIES + extra_copies) * size, size, _OPTIMIZER_COPIES * size)
