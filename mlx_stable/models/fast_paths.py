"""The fast paths that a device may reject, each with a plain twin that gives the same result.

The state is global to the process, like the device: a rejected path stays off.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import combinations
from typing import TypeVar

from mlx_stable.core import events
from mlx_stable.core.device_errors import is_rejection

NAMES = {"compile": "compiling", "attention": "fused attention", "recurrence": "the fused recurrence"}

_Result = TypeVar("_Result")


@dataclass
class _State:
    off: dict[str, str] = field(default_factory=dict)
    """By name, the error with which the device rejected the path."""
    taken: set[str] = field(default_factory=set)
    may_fall_back: bool = True


_state = _State()


def take(name: str) -> bool:
    """Whether the caller may use this fast path. Only taken paths can be blamed for an error."""
    if name not in _state.off:
        _state.taken.add(name)
    return name not in _state.off


def taken() -> set[str]:
    return set(_state.taken)


def turned_off() -> dict[str, str]:
    return dict(_state.off)


def turn_off(rejected: dict[str, str]) -> None:
    """Turn off and announce paths, given with their errors by this process, a rank or a resumed run."""
    for name in sorted(rejected.keys() & NAMES.keys() - _state.off.keys()):
        _state.off[name] = rejected[name]
        events.warn(describe(name))


def describe(name: str) -> str:
    return (
        f"The device rejected {NAMES[name]} ({_state.off[name]}), so that is turned off. The work goes on "
        "more slowly, with the same result up to rounding. Please report this, with `mlx-stable doctor`."
    )


def with_fallback(work: Callable[[], _Result]) -> _Result:
    """`work()`, tried again without fast paths if the device rejects it. As few as possible stay off.

    `work` must evaluate its arrays, be safe to repeat, and exchange nothing with other ranks.
    """
    if not _state.may_fall_back:
        return work()
    before, cause = turned_off(), ""
    suspects: list[tuple[str, ...]] = [()]
    _state.may_fall_back = False  # Only the outermost call retries.
    try:
        for tried, names in enumerate(suspects, 1):
            _state.off = before | dict.fromkeys(names, cause)
            try:
                result = work()
                break
            except Exception as error:
                suspects += [more for more in _subsets(_state.taken - before.keys()) if more not in suspects]
                if tried == len(suspects) or not is_rejection(error):
                    raise
                cause = cause or " ".join(str(error).split())[:200]
    finally:
        _state.off, _state.may_fall_back = before, True
    turn_off(dict.fromkeys(names, cause))
    return result


def _subsets(names: set[str]) -> Iterator[tuple[str, ...]]:
    """The non-empty subsets, smallest first."""
    for size in range(1, len(names) + 1):
        yield from combinations(sorted(names), size)


@contextmanager
def pinned(off: Iterable[str] = (), may_fall_back: bool = False) -> Iterator[None]:
    """Start afresh with just these paths off. By default a rejection is raised, so that a check sees it."""
    global _state
    outer, _state = _state, _State(dict.fromkeys(off, "pinned"), may_fall_back=may_fall_back)
    try:
        yield
    finally:
        _state = outer
