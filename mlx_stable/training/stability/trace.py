"""Finds the first module whose output or gradient is not finite.

A trace exists only inside `tracing`, so a healthy step pays nothing for it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_stable.adapters.lora import LoraLinear, outer_modules
from mlx_stable.models import autograd
from mlx_stable.models.base import Model
from mlx_stable.models.precision import Block


@dataclass(frozen=True)
class Fault:
    module: str
    phase: str
    """Either "forward" or "backward"."""
    block: str | None = None
    """The block that holds the module. Only a block can be moved to float32."""
    input_peak: float | None = None
    input_shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        text = f"{self.module} went non-finite in the {self.phase} pass"
        if self.input_peak is None:
            return text
        return f"{text} (its input has shape {tuple(self.input_shape)} and peaks at {self.input_peak:.3g})"


@dataclass
class _Call:
    name: str
    block: "_Call | None"
    """The call of the enclosing block, if there is one."""
    is_block: bool
    input_peak: mx.array | None = None
    input_shape: tuple[int, ...] = ()

    @property
    def block_name(self) -> str | None:
        return self.name if self.is_block else self.block.name if self.block else None

    def fault(self, phase: str) -> Fault:
        peak = math.inf if self.input_peak is None else float(self.input_peak)
        finite_peak = peak if math.isfinite(peak) else None
        return Fault(self.name, phase, self.block_name, finite_peak, self.input_shape)


@dataclass
class Trace:
    forward: list[tuple[_Call, bool, mx.array]] = field(default_factory=list)
    """In order: the call, whether the value is its result or its argument, and the largest magnitude."""
    backward: list[tuple[_Call, bool, mx.array]] = field(default_factory=list)
    _block: _Call | None = None

    @property
    def peaks(self) -> list[mx.array]:
        """Evaluate the peaks together with the traced result, or they keep every activation alive."""
        return [peak for _, _, peak in self.forward + self.backward]

    def first_fault(self) -> Fault | None:
        mx.eval(self.peaks)
        for phase, events in (("forward", self.forward), ("backward", self.backward)):
            for call, is_result, peak in events:
                if not math.isfinite(float(peak)):
                    # A bad argument came from arithmetic between modules, so the block is blamed.
                    return (call if is_result else call.block or call).fault(phase)
        return None

    def fault_in(self, module: str) -> Fault:
        """A backward fault in a module that the caller has identified."""
        call = next((call for call, _, _ in self.forward if call.name == module), None)
        return call.fault("backward") if call else Fault(module, "backward")

    def block_peaks(self) -> dict[str, float]:
        """The largest magnitude that each block holds in the compute dtype on the way forward."""
        mx.eval(self.peaks)
        largest: dict[str, float] = {}
        for call, _, peak in self.forward:
            if block := call.block_name:
                largest[block] = max(largest.get(block, 0.0), float(peak))
        return largest

    def record(self, name: str, function: Any, x: Any, is_block: bool) -> Any:
        call, outer = _Call(name, self._block, is_block), self._block
        if _is_float(x):
            x = self._tap(call, x, is_output=False)
            call.input_peak, call.input_shape = self.forward[-1][2], x.shape
        self._block = call if is_block else outer
        try:
            result = function(x)
        finally:
            self._block = outer
        return self._tap(call, result, is_output=True) if _is_float(result) else result

    def _tap(self, call: _Call, x: mx.array, is_output: bool) -> Any:
        @autograd.CustomFunction
        def identity(x: mx.array) -> mx.array:
            return x

        @identity.vjp
        def watch_gradient(_: Any, cotangent: mx.array, __: Any) -> mx.array:
            self.backward.append((call, not is_output, largest_magnitude(cotangent)))
            return cotangent

        self.forward.append((call, is_output, largest_magnitude(x)))
        return identity(x)


def _is_float(x: Any) -> bool:
    return isinstance(x, mx.array) and mx.issubdtype(x.dtype, mx.floating) and x.size > 0


def largest_magnitude(x: mx.array) -> mx.array:
    # Not every backend's max carries a NaN through.
    return mx.stop_gradient(mx.where(mx.isnan(x), mx.inf, mx.abs(x)).max())


@contextmanager
def tracing(model: Model) -> Iterator[Trace]:
    """Record every block and leaf module. Only this model's own instances are touched, and then restored."""
    trace, precision = Trace(), model.precision
    leaves = [
        (name, module, type(module))
        for name, module in outer_modules(model.module)
        if isinstance(module, LoraLinear) or len(module.modules()) == 1
    ]

    def observe(name: str, block: Block, x: mx.array) -> mx.array:
        return trace.record(name, lambda x: precision.apply(name, block, x), x, is_block=True)

    for name, module, original in leaves:
        object.__setattr__(module, "__class__", _recording(original, name, trace))
    precision.observer = observe
    try:
        yield trace
    finally:
        precision.observer = None
        for _, module, original in leaves:
            object.__setattr__(module, "__class__", original)


def _recording(original: Any, name: str, trace: Trace) -> type:
    def call(self: nn.Module, x: Any = None, *rest: Any, **keywords: Any) -> Any:
        if x is None:
            return original.__call__(self, *rest, **keywords)
        return trace.record(name, lambda x: original.__call__(self, x, *rest, **keywords), x, is_block=False)

    return type(original.__name__, (original,), {"__call__": call})
