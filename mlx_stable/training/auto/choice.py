"""One decision of --auto."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Choice:
    name: str
    """The option's name, such as `learning_rate`."""
    value: str | float | bool
    reason: str
