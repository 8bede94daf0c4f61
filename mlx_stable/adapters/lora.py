"""The layers of LoRA and DoRA."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_stable.models import autograd
from mlx_stable.models.cpu_products import add_product, dense_weight, matrix_shape

LINEARS = (nn.Linear, nn.QuantizedLinear)


@dataclass(frozen=True)
class LoraSpec:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    """The full names of the adapted modules."""
    dora: bool = False
    rslora: bool = False
    full_tensors: tuple[str, ...] = ()
    """Full names of weights that are trained as they are, without a low-rank update."""

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


class LoraLinear(nn.Module):
    """A frozen linear layer plus a float32 low-rank update, with mlx-vlm's parameter names."""

    matrices: tuple[str, ...] = ("lora_a", "lora_b")

    def __init__(self, linear: nn.Module, spec: LoraSpec) -> None:
        super().__init__()
        self.linear = linear
        self.lora_a, self.lora_b = map(mx.zeros, self._shapes(spec.rank))
        self.scale, self.dropout = spec.scale, spec.dropout
        self._dropout_key: mx.array | None = None
        self.is_on = True

    def _shapes(self, rank: int) -> list[tuple[int, ...]]:
        inputs, outputs = matrix_shape(self.linear)
        return [(inputs, rank), (rank, outputs)]

    def _dropped(self, wide: mx.array, key: mx.array | None) -> mx.array:
        if key is None:
            return wide
        # An explicit key gives the same mask on a recomputation, a retry and a resume.
        return wide * mx.random.bernoulli(1 - self.dropout, wide.shape, key=key) / (1 - self.dropout)

    @property
    def weight(self) -> mx.array:
        """Some of mlx-vlm's forward passes read a projection's dtype from `weight`."""
        return self.linear.weight

    def __call__(self, x: mx.array) -> mx.array:
        if not self.is_on:
            return self.linear(x)
        x, low, b, *rest = self._project_down(x, *(self[name] for name in self.matrices))
        linear = self.linear
        if "scales" not in linear and not rest and x.dtype == linear.weight.dtype != mx.float32:
            # Add inside the product: a product already rounded to 16 bits would swallow a small update.
            return add_product(linear, x, (low @ b + linear.get("bias", 0)).astype(x.dtype))
        base = linear(x)
        if base.dtype != mx.float32 and not rest:
            return _add_update(base, low, b)
        return self.rescale(mx.addmm(base.astype(mx.float32), low, b), *rest).astype(base.dtype)

    def _project_down(self, x: mx.array, *matrices: mx.array) -> list[mx.array]:
        """Returns `x`, its product with A, and the other matrices. The backward pass keeps only `x`."""
        key = self._dropout_key
        dropped = partial(self._dropped, key=key)

        def scaled_product(left: mx.array, right: mx.array) -> mx.array:
            return mx.addmm(mx.array(0.0), left, right, alpha=self.scale)  # One kernel, not two.

        @autograd.CustomFunction
        def passing(x: mx.array, a: mx.array, *others: mx.array) -> tuple[mx.array, ...]:
            return x, scaled_product(dropped(x.astype(mx.float32)), a), *others

        @passing.vjp
        def gradient(primals: Any, cotangents: Any, _: Any) -> tuple[Any, ...]:
            through_base, of_low, *others = cotangents
            again: Any = mx.depends(list(primals[:2]), [of_low])
            x, a = again
            of_a = scaled_product(_as_rows(dropped(x.astype(mx.float32))).T, _as_rows(of_low))
            if key is None and x.dtype == mx.float32:
                of_x = mx.addmm(through_base, of_low, a.T, alpha=self.scale)
            else:
                of_x = through_base + dropped(scaled_product(of_low, a.T)).astype(x.dtype)
            # MLX would leave the matrices' gradients for last, and keep every layer's cotangents until then.
            return mx.depends(of_x, [of_a, *others]), of_a, *others

        return passing(x, *matrices)

    def rescale(self, adapted: mx.array, *_: mx.array) -> mx.array:
        return adapted

    def merged_weight(self, rows: slice, after: Any = ()) -> mx.array:
        return dense_weight(self.linear, rows, after) + self.scale * (self.lora_b.T[rows] @ self.lora_a.T)


def _as_rows(x: mx.array) -> mx.array:
    return x.reshape(-1, x.shape[-1])


@autograd.CustomFunction
def _add_update(base: mx.array, low: mx.array, b: mx.array) -> mx.array:
    return mx.addmm(base.astype(mx.float32), low, b).astype(base.dtype)


@_add_update.vjp
def _add_update_gradient(primals: Any, cotangent: mx.array, _: Any) -> tuple[mx.array, ...]:
    # MLX's own gradient would widen the cotangent and narrow it again for `base`.
    _, low, b = primals
    wide = cotangent.astype(mx.float32)
    return cotangent, wide @ b.T, _as_rows(low).T @ _as_rows(wide)


class DoraLinear(LoraLinear):
    """LoRA sets the direction of each output's weights, and `m` their length."""

    matrices = ("lora_a", "lora_b", "m")

    def __init__(self, linear: nn.Module, spec: LoraSpec) -> None:
        super().__init__(linear, spec)
        self._squared_lengths = mx.square(dense_weight(linear)).sum(axis=1)
        self.m = mx.sqrt(self._squared_lengths)
        mx.eval(self.m, self._squared_lengths)

    def rescale(self, adapted: mx.array, *lengths: mx.array) -> mx.array:
        bias = self.linear.get("bias", 0)
        return (adapted - bias) * self._gains(*lengths) + bias

    def merged_weight(self, rows: slice, after: Any = ()) -> mx.array:
        return super().merged_weight(rows, after) * self._gains(self.m)[rows, None]

    def _gains(self, lengths: mx.array) -> mx.array:
        # Expanding the square gives the lengths from rank-sized products, without a merged matrix.
        a, b = mx.stop_gradient(self.lora_a), self.scale * mx.stop_gradient(self.lora_b)
        through_base = self.linear(a.T) - self.linear.get("bias", 0)
        squared = self._squared_lengths + (b * (2 * through_base + a.T @ a @ b)).sum(axis=0)
        return lengths * mx.rsqrt(mx.maximum(squared, 1e-24))


class LoraExperts(LoraLinear):
    """A pair of matrices for each expert, in mlx-lm's shapes."""

    def _shapes(self, rank: int) -> list[tuple[int, ...]]:
        count = self.linear.num_experts
        return [(count, rank, self.linear.input_dims), (count, self.linear.output_dims, rank)]

    def __call__(self, x: mx.array, indices: Any = None, sorted_indices: bool = False) -> mx.array:
        base = self.linear(x, indices, sorted_indices)
        if not self.is_on:
            return base
        update = self._dropped(x.astype(mx.float32), self._dropout_key)
        for matrix in (self.lora_a, self.lora_b):
            update = mx.gather_mm(
                update, matrix.swapaxes(1, 2), rhs_indices=indices, sorted_indices=sorted_indices
            )
        return (base + self.scale * update).astype(x.dtype)

    def merged_weight(self, rows: slice, after: Any = ()) -> mx.array:
        return dense_weight(self.linear, rows, after) + self.scale * (self.lora_b[rows] @ self.lora_a[rows])


def base_of(module: nn.Module) -> nn.Module:
    return module.linear if isinstance(module, LoraLinear) else module


def outer_modules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Sorted `named_modules`, without the linear layers inside adapted layers."""
    named = sorted(root.named_modules(), key=lambda pair: pair[0])
    wrapped = {id(module.linear) for _, module in named if isinstance(module, LoraLinear)}
    return [(name, module) for name, module in named if id(module) not in wrapped]


def linear_weights(*modules: nn.Module) -> int:
    """The multiply-adds that one token costs in the linear layers under these modules."""
    parts = (part for module in modules for part in module.modules())
    return sum(math.prod(matrix_shape(part)) for part in parts if isinstance(part, LINEARS))
