"""The names that --augment takes."""

from mlx_stable.core.errors import InputError
from mlx_stable.core.options import Names, split_names
from mlx_stable.core.wording import did_you_mean, excerpt

OPERATIONS = ("flip", "crop", "colour", "rotate")
_NONE = "none"


def operations(names: Names | None) -> tuple[str, ...]:
    """The operations in one order and spelling, however they were written."""
    given = [name.lower().replace("color", "colour") for name in split_names(names)]
    if names is None or given == [_NONE]:
        return ()
    if unknown := [name for name in given or [str(names)] if name not in OPERATIONS]:
        raise InputError(
            f"--augment cannot use {excerpt(unknown[0])}.{did_you_mean(unknown[0], OPERATIONS)} "
            f"Give any of {','.join(OPERATIONS)}, with commas, or {_NONE} alone."
        )
    return tuple(name for name in OPERATIONS if name in given)


def spelled(names: Names) -> str:
    """The option as run.json keeps it, so that a resume may write it another way."""
    return ",".join(operations(names)) or _NONE
