"""Binds a port, and runs an application on it until a signal stops it."""

import errno
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from mlx_stable.core.errors import InputError, Interrupted, stopping_signals
from mlx_stable.serve.access import LOCAL_HOST

_GRACE_SECONDS = 5


def bind(host: str, port: int) -> socket.socket:
    """A listening socket. Bind before loading a model, so that a taken port is reported at once."""
    if not 0 <= port < 2**16:
        raise InputError(f"--port is {port}. It must be from 1 to 65535, or 0 for any free port.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EADDRINUSE:
            raise InputError(
                f"Port {port} is in use. Stop the program that has it, or choose another with --port."
            ) from None
        if number == errno.EACCES:
            raise InputError(f"Port {port} is not open to this user. Choose a --port above 1023.") from None
        raise InputError(
            f"--host {host} is no address of this machine. Give one that is, or 0.0.0.0 for all of them."
        ) from None
    # Connections inherit this. Without it, a small write can wait 40 ms for the one before it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    """The address at which this machine reaches the socket, such as http://127.0.0.1:8080."""
    host, port = listener.getsockname()[:2]
    if ip_address(host).is_unspecified:
        host = "::1" if ":" in host else LOCAL_HOST
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """A quiet uvicorn. Setting `should_exit` stops it, as a test that runs it in a thread must."""

    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are left to `run`, since uvicorn would not heed SIGHUP."""
        yield


def run(app: ASGIApp, listener: socket.socket, on_stop: Callable[[], None] = lambda: None) -> None:
    """Serve until a signal arrives, and then raise `Interrupted`. Call it on the main thread.

    `on_stop` is called at the signal, and should make the requests that are under way end soon.
    """
    server = Server(app)
    received: list[int] = []

    def stop(number: int, _: FrameType | None) -> None:
        server.force_exit = server.should_exit  # A second signal waits for no request.
        server.should_exit = True
        received.append(number)
        on_stop()

    previous = {number: signal.signal(number, stop) for number in stopping_signals()}
    try:
        server.run([listener])
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise Interrupted(received[0])
