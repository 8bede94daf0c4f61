"""Wrappers that shape the backward pass, and `no_grad`, under which they cost nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx

_needs_gradient = ContextVar("needs_gradient", default=True)
needs_gradient = _needs_gradient.get


@contextmanager
def no_grad() -> Iterator[None]:
    """Promise that nothing built inside is differentiated. Metal then has fused kernels for more cases."""
    before = _needs_gradient.set(False)
    try:
        yield
    finally:
        _needs_gradient.reset(before)


class CustomFunction:
    """Like `mx.custom_function`: decorate a function with this, and its gradient with `vjp`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def vjp(self, gradient: Callable[..., Any]) -> None:
        self._gradient = gradient

    def __call__(self, *arrays: Any) -> Any:
        if not needs_gradient():
            return self._function(*arrays)
        wrapped = mx.custom_function(self._function)
        wrapped.vjp(self._gradient)
        return wrapped(*arrays)


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The backward pass runs `function` again, so none of its intermediates is kept."""
    return mx.checkpoint(function) if needs_gradient() else function
