"""Tells apart the errors that MLX raises, and turns those that a user can act on into messages."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlx_stable.core.errors import InputError, UnstableTrainingError

WATCHDOG_ADVICE = (
    'macOS can stop a long GPU job while the display is on ("Impacting Interactivity"). '
    "Turn the display off with `pmset displaysleepnow`; --resume continues from the last checkpoint."
)


def is_out_of_memory(error: Exception) -> bool:
    return "Insufficient Memory" in str(error) or "malloc]" in str(error)


def is_watchdog(error: Exception) -> bool:
    return "Impacting Interactivity" in str(error)


def is_rejection(error: Exception) -> bool:
    """Whether the device may have refused a kernel. MLX raises RuntimeError and ValueError for that."""
    if isinstance(error, InputError | UnstableTrainingError) or is_out_of_memory(error) or is_watchdog(error):
        return False
    return isinstance(error, RuntimeError | ValueError)


@contextmanager
def explained(memory_fix: str = "lower --max-memory-gb") -> Iterator[None]:
    """Raise an `InputError` if the device runs out of memory, or macOS stops the job."""
    try:
        yield
    except RuntimeError as error:
        if is_watchdog(error):
            raise InputError(WATCHDOG_ADVICE) from error
        if is_out_of_memory(error):
            raise InputError(
                f"The device ran out of memory ({error}). Close other programs, or {memory_fix}, "
                "and try again."
            ) from error
        raise
