"""Full fine-tuning: the model's own weights stand where an adapter would.

There is no room for copies of them. So what is passed around as "weights" is only a version: the number of
updates that made them. The latest are in memory. The base model and the saved one are read from disk.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_stable.adapters.lora import Adapter, LoraSpec
from mlx_stable.errors import InputError
from mlx_stable.models import weight_files
from mlx_stable.models.base import Model
from mlx_stable.models.precision import is_matrix
from mlx_stable.models.tensor_files import TensorFiles
from mlx_stable.models.weights import Arrays, Leaf

BASE = 0


def version(step: int) -> mx.array:
    return mx.array([step], mx.float32)


def step_of(weights: mx.array) -> int:
    return int(weights[0].item())  # type: ignore[arg-type]


class WholeWeights(Adapter):
    def __init__(self, model: Model, names: tuple[str, ...]) -> None:
        self.spec, self.layers = LoraSpec(1, 1.0, 0.0, (), whole=names), {}
        parameters = dict(tree_flatten(model.module.parameters()))
        if absent := [name for name in names if name not in parameters]:
            raise InputError(f"The base model has no {absent[0]}. Give the one that was fine-tuned.")
        self.shapes = {name: parameters[name].shape for name in names}
        self._places = {
            name: (model.find(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in names
        }
        self._leaves: dict[Leaf, dict[str, str]] = {}
        for name, (owner, key) in self._places.items():
            owner.unfreeze(keys=[key], recurse=False)
            self._leaves.setdefault(model.weights.leaf_of(owner), {})[key] = name
        self._base = {leaf: leaf.read for leaf in self._leaves}
        self._tables = {id(module) for module in (*model.input_modules, *model.output_modules)}
        self.identity_weights = self.installed = version(BASE)
        self.latest: Arrays = {}
        """In the dtypes that the forward pass uses."""
        self.latest_step: int | None = None
        self._saved: tuple[int, Path] | None = None

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def base_weights(self) -> Iterator[tuple[str, mx.array]]:
        """As the files have them, one module at a time."""
        for leaf, names in self._leaves.items():
            stored, arrays = self._base[leaf]()
            mx.eval(stored)
            yield from ((name, arrays[key]) for key, name in names.items())

    def dtype_of(self, name: str) -> mx.Dtype:
        owner, key = self._places[name]
        return owner[key].dtype

    def keep(self, name: str, value: mx.array) -> None:
        """Replace one of the latest weights. The old one goes at once."""
        self.latest[name] = value
        self.assign({name: value})

    def forget_latest(self) -> None:
        self.latest, self.latest_step = {}, None

    def is_saved_in(self, folder: Path, step: int) -> None:
        self._saved = step, folder

    def is_unsaved(self, weights: mx.array) -> bool:
        """Those that are no longer the latest were saved while they were, if they were wanted."""
        return BASE < step_of(weights) == self.latest_step != (self._saved and self._saved[0])

    def install(self, weights: mx.array) -> None:
        step, is_same, self.installed = step_of(weights), step_of(weights) == step_of(self.installed), weights
        if is_latest := step == self.latest_step:
            self.assign(self.latest)
            if all(leaf.is_pinned and leaf.is_loaded for leaf in self._leaves):
                return
        elif is_same:
            for leaf in (leaf for leaf in self._leaves if not leaf.is_loaded):
                leaf.release()  # A trace may have left its own arrays there.
            return
        find = self.latest.__getitem__ if is_latest else None if step == BASE else self._saved_tensors(step)
        for leaf, names in self._leaves.items():
            leaf.read = partial(_read, self._base[leaf], names, find) if find else self._base[leaf]
            leaf.is_pinned = is_latest or not is_matrix(leaf.module)
            # Beside the latest weights, others pass through a layer at a time.
            leaf.is_resident = leaf.is_pinned or (leaf.is_resident and not self.latest)
            leaf.release()
            if leaf.is_pinned:
                leaf.load()

    def _saved_tensors(self, step: int) -> Callable[[str], mx.array]:
        assert self._saved is not None and self._saved[0] == step
        files = TensorFiles(weight_files.find(self._saved[1]))
        if absent := self.shapes.keys() - files.files.keys():
            raise InputError(f"The model in {self._saved[1]} lacks {min(absent)}. Restore its files.")
        return files.take

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        with self.using(self.identity_weights):
            yield

    def split(self, vector: mx.array) -> Arrays:
        return {name: owner[key] for name, (owner, key) in self._places.items()}

    def matrices(self, vector: mx.array | np.ndarray) -> dict[str, np.ndarray]:
        """A vector here has one number for each tensor."""
        return dict(zip(self.shapes, np.array(vector), strict=False))

    def widened(self, matrices: Arrays) -> Arrays:
        """The gradients of the embedding and the head are long sums, so they are taken in float32."""
        return {
            name: value.astype(mx.float32) if id(self._places[name][0]) in self._tables else value
            for name, value in matrices.items()
        }


def _read(
    base: Callable[[], tuple[list[mx.array], Arrays]], names: dict[str, str], find: Callable[[str], mx.array]
) -> tuple[list[mx.array], Arrays]:
    arrays = base()[1] | {key: find(name) for key, name in names.items()}
    return list(arrays.values()), arrays
