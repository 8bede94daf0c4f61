"""Tensors to write to a GGUF file. A matrix's values are computed only while it is being written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_stable.adapters.lora import LoraLinear, base_of, outer_modules
from mlx_stable.models.cpu_products import dense_weight, matrix_shape


@dataclass(frozen=True)
class Origin:
    """The module that a matrix comes from."""

    path: str
    base: nn.Module
    """The module without its adapter."""
    order: np.ndarray
    """The module's rows that the tensor holds."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    rows: Callable[[slice], np.ndarray]
    """Computes a slice of rows, in float32."""
    may_be_rounded: bool
    origin: Origin | None = None


def in_memory(name: str, values: mx.array | np.ndarray, may_be_rounded: bool = False) -> Tensor:
    wide = np.array(values.astype(mx.float32) if isinstance(values, mx.array) else values, np.float32)
    return Tensor(name, wide.shape, wide.__getitem__, may_be_rounded)


def own_weights(root: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules under `root` that have a weight, with their full paths."""
    for name, module in outer_modules(root):
        if "weight" in base_of(module):
            yield f"{prefix}.{name}", module


def of_module(name: str, path: str, module: nn.Module, order: np.ndarray | None = None) -> Iterator[Tensor]:
    """The weight of a linear layer, embedding or norm, with any adapter merged in, and its bias."""
    base = base_of(module)
    order = np.arange(len(base.weight)) if order is None else order
    if base.weight.ndim == 1:
        yield in_memory(f"{name}.weight", base.weight)
    else:
        dense: Callable[..., mx.array] = (
            module.merged_weight if isinstance(module, LoraLinear) else partial(dense_weight, module)
        )
        yield Tensor(
            f"{name}.weight",
            (len(order), matrix_shape(base)[0]),
            lambda rows: np.array(dense(mx.array(order[rows]))),
            True,
            Origin(path, base, order),
        )
    if "bias" in base:
        yield in_memory(f"{name}.bias", base.bias[mx.array(order)])
