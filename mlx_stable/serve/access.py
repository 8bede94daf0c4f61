"""Who may call a server of ours, and how much they may send."""

import os
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlx_stable.core.errors import InputError

LOCAL_HOST = "127.0.0.1"
KEY_VARIABLE = "MLX_STABLE_API_KEY"
MOST_REQUEST_BYTES = 32 * 10**6


@dataclass(frozen=True)
class Access:
    host: str = LOCAL_HOST
    """The address to listen on."""
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def from_flags(cls, host: str | None, api_key: str | None) -> "Access":
        """The key may come from the environment, where other users of the machine cannot see it."""
        if api_key == "":
            raise InputError("--api-key is empty. Give a key, or leave the flag out.")
        access = cls(host or LOCAL_HOST, api_key or os.environ.get(KEY_VARIABLE) or None)
        if access.api_key and not all("!" <= character <= "~" for character in access.api_key):
            raise InputError("The API key must be ASCII without spaces, since it travels in a header.")
        if not (access.api_key or access.is_local):
            raise InputError(
                f"--host {host} lets other machines call, so it needs a key. "
                f"Pass --api-key, or set {KEY_VARIABLE}."
            )
        return access

    @property
    def is_local(self) -> bool:
        return _is_loopback(self.host)

    def accepts_key(self, headers: Headers) -> bool:
        if self.api_key is None:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(
            key.strip().encode(), self.api_key.encode()
        )


def plain_refusal(status: int, message: str) -> Response:
    """An error in the shape that FastAPI gives an `HTTPException`."""
    return JSONResponse({"detail": message}, status)


@dataclass
class Gate:
    """Middleware that checks Host, Origin, the key and the size: `app.add_middleware(Gate, access=...)`."""

    app: ASGIApp
    access: Access
    refusal: Callable[[int, str], Response] = plain_refusal
    most_bytes: int = MOST_REQUEST_BYTES
    keyless_paths: Collection[str] = ()
    """Paths that need no API key. The other checks still apply to them."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
        elif fault := self._fault(scope["path"], Headers(scope=scope)):
            await self.refusal(*fault)(scope, receive, send)
        else:
            await self.app(scope, self._bounded(receive), send)

    def _fault(self, path: str, headers: Headers) -> tuple[int, str] | None:
        host = headers.get("host", "").lower()
        # A web page can point its own name at this machine. On other addresses, the key keeps it out.
        if self.access.is_local and not _is_loopback(_name_in(host)):
            return 403, f"The Host header must name this machine, as {LOCAL_HOST} or localhost."
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return 403, "The Origin header names another site, and other web pages may not call this server."
        if not (path in self.keyless_paths or self.access.accepts_key(headers)):
            return 401, "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
        length = headers.get("content-length", "")
        return (413, self._too_large) if length.isdecimal() and int(length) > self.most_bytes else None

    def _bounded(self, receive: Receive) -> Receive:
        """A chunked body declares no length, so its bytes are counted as they arrive."""
        count = 0

        async def counting() -> Message:
            nonlocal count
            message = await receive()
            count += len(message.get("body", b""))
            if count > self.most_bytes:
                raise HTTPException(413, self._too_large)
            return message

        return counting

    @property
    def _too_large(self) -> str:
        return f"The request is over the limit of {self.most_bytes / 1e6:g} MB. Send a smaller photo."


def _name_in(host_header: str) -> str:
    try:
        return "" if "@" in host_header else urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False
