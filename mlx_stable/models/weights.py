"""Keeps a model's weights in memory or on disk, and reads those on disk for as long as they are needed.

A module that is not loaded holds lazy arrays which would give the right values. So using it at the wrong
time costs memory, and never correctness.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TypeVar

import mlx.core as mx
import mlx.nn as nn

from mlx_stable.core import events
from mlx_stable.models.precision import FLOAT16_MAX

Arrays = dict[str, mx.array]
Reader = Callable[[], tuple[list[mx.array], Arrays]]
"""Returns fresh lazy arrays: the tensors as stored, and the module's arrays made from them."""

_Result = TypeVar("_Result")


@dataclass(eq=False)
class Leaf:
    """The arrays that one module holds itself."""

    module: nn.Module
    open_arrays: Reader
    dtype: mx.Dtype | None
    """The dtype for floating-point arrays. None leaves them as stored."""
    is_resident: bool
    is_pinned: bool = False
    """Whether the leaf is resident under any plan: it is small, trained or cannot be read again."""
    is_loaded: bool = False
    _stored: list[mx.array] = field(default_factory=list)
    _uncast: Arrays = field(default_factory=dict)
    _is_checked: bool = False

    def release(self) -> None:
        self._stored, self._uncast = self.open_arrays()
        self.stored_bytes = sum(tensor.nbytes for tensor in self._stored)
        self.is_loaded = False
        self._cast()

    def reset(self, open_arrays: Reader, is_pinned: bool) -> None:
        """Take the module's arrays from this source from now on."""
        self.open_arrays, self.is_pinned = open_arrays, is_pinned
        self.is_resident |= is_pinned
        self.release()
        if is_pinned:
            self.load()

    def start_reading(self) -> None:
        mx.async_eval(self._stored)

    def load(self) -> None:
        # Read the tensors in a separate eval: on Metal, a disk read inside a command buffer can time out.
        mx.eval(self._stored)
        if self.dtype is not None and self.dtype == mx.float16 and not self._is_checked:
            wider = [value for value in self._uncast.values() if value.dtype in (mx.bfloat16, mx.float32)]
            if any(mx.abs(value).max().astype(mx.float32) > FLOAT16_MAX for value in wider):
                self.dtype = mx.float32
                self._cast()
        names = list(self._uncast)
        self._stored, self._uncast = [], {}
        mx.eval([self.module[name] for name in names])
        self.is_loaded = self._is_checked = True

    def _cast(self) -> None:
        for name, value in self._uncast.items():
            is_float = mx.issubdtype(value.dtype, mx.floating)
            self.module[name] = value.astype(self.dtype) if is_float and self.dtype is not None else value
        self.nbytes = sum(self.module[name].nbytes for name in self._uncast)


class Weights:
    def __init__(self, leaves: Iterable[Leaf] = ()) -> None:
        self._leaves = {id(leaf.module): leaf for leaf in leaves}
        self._inside: dict[int, tuple[nn.Module, list[Leaf]]] = {}

    def leaves(self, modules: Iterable[nn.Module]) -> list[Leaf]:
        found: dict[Leaf, None] = {}
        for module in modules:
            if id(module) not in self._inside:
                inside = [self._leaves[id(part)] for part in module.modules() if id(part) in self._leaves]
                self._inside[id(module)] = module, inside
            found |= dict.fromkeys(self._inside[id(module)][1])
        return list(found)

    def leaf_of(self, module: nn.Module) -> Leaf:
        return self._leaves[id(module)]

    def keep(self, modules: Iterable[nn.Module]) -> None:
        """From now on, these modules stay in memory once they have been read, and no others do."""
        kept = set(self.leaves(modules))
        for leaf in self._leaves.values():
            leaf.is_resident = leaf.is_pinned or leaf in kept
            if leaf.is_loaded and not leaf.is_resident:
                leaf.release()

    def pin(self, module: nn.Module, undo: ExitStack) -> None:
        """Keep a module in memory while its weights are trained. Closing `undo` restores the file's."""
        if leaf := self._leaves.get(id(module)):
            undo.callback(leaf.reset, leaf.open_arrays, leaf.is_pinned)
            leaf.is_pinned = leaf.is_resident = True
            leaf.load()

    @property
    def unpinned_bytes(self) -> int:
        """The bytes of loaded weights that a plan may send back to disk."""
        return sum(leaf.nbytes for leaf in self._leaves.values() if leaf.is_loaded and not leaf.is_pinned)

    def load_resident(self, modules: Iterable[nn.Module]) -> None:
        waiting = [leaf for leaf in self.leaves(modules) if leaf.is_resident and not leaf.is_loaded]
        with events.phase("Loading the model", sum(leaf.nbytes for leaf in waiting)) as bar:
            for leaf in waiting:
                leaf.load()
                bar.advance(leaf.nbytes)

    def run(
        self, modules: Sequence[nn.Module], compute: Callable[[], _Result], upcoming: Sequence[nn.Module] = ()
    ) -> _Result:
        """`compute()` with `modules` loaded. The `upcoming` modules are read from disk meanwhile.

        If a module must be released afterwards, the result is evaluated first.
        """
        waiting = [leaf for leaf in self.leaves(modules) if not leaf.is_loaded]
        borrowed = [leaf for leaf in waiting if not leaf.is_resident]
        try:
            for leaf in waiting:
                leaf.load()
            for leaf in self.leaves(upcoming):
                if not leaf.is_loaded:
                    leaf.start_reading()
            result = compute()
            if borrowed:
                mx.eval(result)
            return result
        finally:
            for leaf in borrowed:
                leaf.release()
