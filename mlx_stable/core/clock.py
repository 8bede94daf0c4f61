"""The clock that runs are timed by, and lengths of time as users write them."""

import re
import time

from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import excerpt

_NUMBER = r"(\d{1,9}(?:\.\d+)?|\.\d+)"
_DURATION = re.compile(rf"(?:{_NUMBER}h)?(?:{_NUMBER}m(?:in)?)?(?:{_NUMBER}s)?")
_UNIT_SECONDS = (3600, 60, 1)


def now() -> float:
    """Seconds on a clock that is never set back, and that stands still while the machine sleeps."""
    return time.monotonic()


def limit_seconds(text: str) -> float:
    """The seconds in a value of --time-limit."""
    given = text.strip().lower()
    if re.fullmatch(_NUMBER, given):
        raise InputError(f"--time-limit is {given}, which has no unit. Write {given}s, {given}m or {given}h.")
    match = _DURATION.fullmatch(re.sub(r"\s*(min|[hms])\s*", r"\1", given))
    parts = zip(match.groups(), _UNIT_SECONDS, strict=True) if match else ()
    if not (seconds := sum(float(count) * unit for count, unit in parts if count)):
        raise InputError(
            f"--time-limit is {excerpt(text)}. It must be a time above zero, such as 90s, 20m, 1.5h or 1h30m."
        )
    return seconds
