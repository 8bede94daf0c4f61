"""The server's routes."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mlx_stable import __version__
from mlx_stable.serve.access import MOST_REQUEST_BYTES, Access, Gate
from mlx_stable.serve.batcher import Batcher
from mlx_stable.serve.chat_reply import ChatReply
from mlx_stable.serve.chat_request import ChatRequest
from mlx_stable.serve.job import Ending, Event, Job
from mlx_stable.serve.photo_form import PhotoForm
from mlx_stable.serve.refusal import Refusal, json_response
from mlx_stable.serve.service import Service
from mlx_stable.session import answering

MOST_REQUESTS = 32
"""How many requests may be arriving, waiting or being answered. Each holds its images in memory."""
_SILENT_SECONDS = 30
_ROUTES = "POST /v1/chat/completions, POST /predict, GET /v1/models and GET /health"


@dataclass
class _Places:
    """Middleware that turns a request away before its body is read, if too many are under way."""

    app: ASGIApp
    most: int
    _taken: int = field(default=0, init=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self.app(scope, receive, send)
        elif self._taken >= self.most:
            message = f"The server is busy with {self.most} requests. Try again in a moment."
            await Refusal(429, message).response()(scope, receive, send)
        else:
            self._taken += 1
            try:
                await self.app(scope, receive, send)
            finally:
                self._taken -= 1


class _Mailbox:
    """Carries one job's events from the model's thread, and abandons the job when its client leaves."""

    def __init__(self, batcher: Batcher, watchers: set[asyncio.Task[None]]) -> None:
        self._batcher, self._watchers = batcher, watchers
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[Event]()

    def put(self, event: Event) -> None:
        with suppress(RuntimeError):  # The event loop has closed, as the server is stopping.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def start(self, job: Job, request: Request) -> Event:
        """Submit the job, and wait for its first event."""

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":  # It also follows a whole reply.
                pass
            self._batcher.abandon(job)
            self._events.put_nowait(Refusal(499, "The client has left."))

        self._batcher.submit(job)
        self._watchers.add(watcher := asyncio.create_task(watch()))
        watcher.add_done_callback(self._watchers.discard)
        return await self._events.get()

    async def later(self) -> AsyncIterator[Event]:
        while True:
            yield await self._events.get()


def make_app(
    service: Service, access: Access, most_requests: int = MOST_REQUESTS, most_bytes: int = MOST_REQUEST_BYTES
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(_Places, most=most_requests)
    app.add_middleware(
        Gate, access=access, refusal=_refused, most_bytes=most_bytes, keyless_paths=["/health"]
    )
    for kind in (Refusal, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    watchers: set[asyncio.Task[None]] = set()
    started = int(time.time())

    def card(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "mlx-stable"}

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok", "version": __version__} | service.batcher.load)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(card, service.models))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(card(service.find(name).name))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        chat = await service.read(
            partial(ChatRequest.parse, b"".join([part async for part in _body(request)]))
        )
        served = service.find(chat.model)
        checked = await service.read(lambda: served.check(chat.take_question()))
        if chat.logprobs:
            await service.read(served.vocabulary)
        mailbox = _Mailbox(service.batcher, watchers)
        asked = answering.Request(checked.limit, sampling=chat.sampling())
        job = Job(served, checked, asked, mailbox.put, chat.stop, chat.top_logprobs, chat.stream)
        event, reply = await mailbox.start(job, request), ChatReply(chat, job)
        if isinstance(event, Refusal):
            return event.response()
        if chat.stream:
            chunks = reply.stream(event, mailbox.later())
            return StreamingResponse(
                chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
            )
        assert isinstance(event, Ending)
        return json_response(reply.whole(event))

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        form = await PhotoForm.parse(request.headers, _body(request))
        served = service.find(form.model)
        checked = await service.read(partial(served.check, form.question))
        mailbox = _Mailbox(service.batcher, watchers)
        event = await mailbox.start(
            Job(served, checked, served.request_for_row(checked.limit), mailbox.put), request
        )
        if isinstance(event, Refusal):
            return event.response()
        assert isinstance(event, Ending)
        return json_response(await service.read(partial(served.row_for, event.answer, form.cells)))

    return app


async def _body(request: Request) -> AsyncGenerator[bytes, None]:
    """The body in parts. A client that stops sending must not keep its place."""
    parts = request.stream()
    try:
        while (part := await asyncio.wait_for(anext(parts, None), _SILENT_SECONDS)) is not None:
            yield part
    except TimeoutError:
        raise Refusal(408, f"No more of the request arrived for {_SILENT_SECONDS} seconds.") from None


def _refused(status: int, message: str) -> Response:
    return Refusal(status, message).response()


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        # Its frames hold the request's images, in a cycle that the garbage collector would find late.
        error.__traceback__ = error.__context__ = None
        return error.response()
    if isinstance(error, ClientDisconnect):
        return _refused(499, "The client has left.")
    if not isinstance(error, HTTPException):
        return _refused(500, f"The server failed on this request ({type(error).__name__}).")
    if error.status_code in (404, 405):
        return _refused(
            error.status_code, f"There is no {request.method} {request.url.path}. There are {_ROUTES}."
        )
    return _refused(error.status_code, error.detail)
