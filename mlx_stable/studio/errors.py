"""Refusals that tell the page more than a message."""

from collections.abc import Sequence

from mlx_stable.core.errors import InputError


class BadValue(InputError):
    """A value that a person typed cannot be used. `field` names its field or option."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


class NotFound(InputError):
    """There is no such photo, run or file."""


class Conflict(InputError):
    """The request does not suit the present state. `photos` are those that the page has an old copy of."""

    def __init__(self, message: str, photos: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.photos = photos
