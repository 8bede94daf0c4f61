"""The studio's routes. Each checks its request, calls one part, and returns JSON."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.serve.access import Access, Gate
from mlx_stable.studio import pictures, progress
from mlx_stable.studio.editing import Action, Change, GoalChange, Outcome
from mlx_stable.studio.errors import BadValue, Conflict, NotFound
from mlx_stable.studio.grid import PAGE_SIZE, Show, paged
from mlx_stable.studio.workspace import Studio

PAGE_FOLDER = Path(__file__).with_name("page")
MOST_UPLOAD_BYTES = 50 * 10**6
_MOST_ON_A_PAGE = 100
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_NO_TOKEN = (
    "This address lacks the studio's token. Open the one that the studio printed when it last started."
)

Page = Annotated[int, Query(ge=1)]


class Reply(JSONResponse):
    def render(self, content: Any) -> bytes:
        """ASCII, since a file's name need not be valid Unicode."""
        return json.dumps(content, allow_nan=False).encode()


def refusal(status: int, message: str, **details: object) -> Response:
    return Reply({"error": {"message": message, **details}}, status)


@dataclass
class Edit:
    action: Action
    photos: list[Change]


@dataclass
class NewRun:
    options: dict[str, str] = field(default_factory=dict)


@dataclass
class TokenGate:
    """Middleware that asks for the token, which the start-up address puts in a cookie."""

    app: ASGIApp
    token: str = field(repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        instead = self._instead(Request(scope)) if scope["type"] == "http" else None
        await (instead or self.app)(scope, receive, with_headers)

    def _instead(self, request: Request) -> Response | None:
        cookie = f"studio-{request.url.port}"  # A browser shares cookies between the ports of one host.
        is_home = request.url.path == "/"
        if is_home and self._is_right(request.query_params.get("token", "")):
            response = RedirectResponse("/", 303)
            response.set_cookie(cookie, self.token, httponly=True, samesite="strict")
            return response
        # A page on another port counts as the same site, and its <img> sends our cookie but no Origin.
        if not is_home and request.headers.get("sec-fetch-site") in ("same-site", "cross-site"):
            return refusal(403, "Other web pages may not call the studio.")
        has_key = Access(api_key=self.token).accepts_key(request.headers)
        if has_key or self._is_right(request.cookies.get(cookie, "")):
            return None
        return Response(_NO_TOKEN, 401, media_type="text/plain") if is_home else refusal(401, _NO_TOKEN)

    def _is_right(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(errors="replace"), self.token.encode())


def make_app(studio: Studio, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None)
    app.add_middleware(TokenGate, token=token)
    app.add_middleware(Gate, access=Access(), refusal=refusal, most_bytes=MOST_UPLOAD_BYTES)
    for router in (_label_routes(studio), _run_routes(studio), _file_routes(studio)):
        app.include_router(router)

    @app.exception_handler(InputError)
    def refuse(_: Request, error: InputError) -> Response:
        message = str(error)
        if isinstance(error, Conflict):
            stale = {"photos": list(map(studio.grid.describe, error.photos))} if error.photos else {}
            return refusal(409, message, **stale)
        details = {"field": error.field} if isinstance(error, BadValue) else {}
        return refusal(404 if isinstance(error, NotFound) else 400, message, **details)

    @app.exception_handler(RequestValidationError)
    def refuse_form(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return refusal(400, f"The request is wrong at {'.'.join(map(str, first['loc']))}: {first['msg']}.")

    @app.exception_handler(HTTPException)
    def refuse_route(_: Request, error: HTTPException) -> Response:
        return refusal(error.status_code, error.detail)

    @app.exception_handler(Exception)
    def apologise(_: Request, error: Exception) -> Response:
        return refusal(500, f"The studio failed ({type(error).__name__}). Its terminal has the details.")

    return app


def _label_routes(studio: Studio) -> APIRouter:
    router, grid = APIRouter(prefix="/api"), studio.grid

    def changed(outcome: Outcome) -> Response:
        photos = list(map(grid.describe, outcome.photos))
        return Reply({"photos": photos, "state": studio.state(), "message": outcome.message})

    @router.get("/state")
    def state() -> Response:
        return Reply(studio.state())

    @router.post("/retry")
    def retry() -> Response:
        studio.retry()
        return Reply(studio.state())

    @router.put("/setup")
    def set_goal(change: GoalChange) -> Response:
        studio.set_goal(change)
        return Reply(studio.state())

    @router.get("/photos")
    def photos(
        show: Show = "todo",
        name: Annotated[str | None, Query(alias="class")] = None,
        page: Page = 1,
        size: Annotated[int, Query(ge=1, le=_MOST_ON_A_PAGE)] = PAGE_SIZE,
        ids: str | None = None,
    ) -> Response:
        if ids is None:
            grid.refit()
            keys, place = paged(grid.ordered(show, name), page, size)
        else:
            keys, place = paged(list(filter(None, ids.split(","))), 1, _MOST_ON_A_PAGE)
        found = list(map(grid.describe, keys))
        studio.background.on_screen = keys
        studio.background.wake()
        return Reply({"photos": found, **place, "empty": None if keys else grid.nothing(show, name)})

    @router.post("/answers")
    def edit(body: Edit) -> Response:
        return changed(studio.editor.apply(body.action, body.photos))

    @router.post("/undo")
    def undo() -> Response:
        return changed(studio.editor.undo())

    @router.post("/redo")
    def redo() -> Response:
        return changed(studio.editor.redo())

    return router


def _run_routes(studio: Studio) -> APIRouter:
    router, training = APIRouter(prefix="/api"), studio.training

    @router.get("/train")
    def overview(request: Request) -> Response:
        return Reply(training.overview(request.query_params))

    @router.post("/runs")
    def start(body: NewRun | None = None) -> Response:
        return Reply(progress.describe(training.start(body.options if body else {})))

    @router.get("/runs/{name}")
    def run(name: str) -> Response:
        return Reply(progress.describe(studio.runs.named(name)))

    @router.post("/runs/{name}/stop")
    def stop(name: str) -> Response:
        return Reply(progress.describe(training.stop(name)))

    @router.post("/runs/{name}/resume")
    def resume(name: str) -> Response:
        return Reply(progress.describe(training.resume(name)))

    @router.get("/review")
    def review(
        run: str | None = None, expected: str | None = None, given: str | None = None, page: Page = 1
    ) -> Response:
        return Reply(studio.review.describe(run, (expected or None, given or None), page))

    @router.get("/compare")
    def compare(a: str, b: str) -> Response:
        return Reply(studio.comparison.describe(a, b))

    @router.get("/try")
    def trial(run: str | None = None) -> Response:
        return Reply(studio.trial.overview(run))

    @router.post("/try")
    async def answer(request: Request, run: str | None = None) -> Response:
        return Reply(await run_in_threadpool(studio.trial.answer, run, await request.body()))

    return router


def _file_routes(studio: Studio) -> APIRouter:
    """A request only picks from lists that are made here, so no part of it becomes a path."""
    router = APIRouter()
    found = (path for path in PAGE_FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES)
    files: Mapping[str, Path] = {path.relative_to(PAGE_FOLDER).as_posix(): path for path in found}

    @router.get("/")
    def home() -> Response:
        return page_file("index.html")

    @router.get("/page/{name:path}")
    def page_file(name: str) -> Response:
        if name not in files:
            raise NotFound("The page has no such file.")
        return Response(files[name].read_bytes(), media_type=_MEDIA_TYPES[files[name].suffix])

    @router.get("/images/{key}")
    def image(
        request: Request, key: str, size: Literal["small", "large"] = "small", number: int = 0
    ) -> Response:
        sources = studio.grid.photo(key).images
        if number not in range(len(sources)):
            raise NotFound("This photo has no such image.")
        source = sources[number]
        try:
            stamp = pictures.stamp(source)
            headers = {"ETag": f'"{stamp}"', "Cache-Control": "private, no-cache"}
            if request.headers.get("if-none-match") == headers["ETag"]:
                return Response(status_code=304, headers=headers)
            is_small = size == "small"
            content = (
                pictures.thumbnail(source, stamp)
                if is_small
                else pictures.as_jpeg(source, pictures.SIZES[size])
            )
        except BadRow as error:
            studio.background.faults[key] = str(error)
            raise
        return Response(content, media_type="image/jpeg", headers=headers)

    return router
