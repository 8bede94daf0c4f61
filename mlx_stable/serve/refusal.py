"""A request that gets no answer, in the shape of OpenAI's errors."""

import json
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass(eq=False)
class Refusal(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        code = self.code or _CODES.get(self.status)
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": code}}

    def response(self) -> Response:
        return json_response(self.to_json(), self.status)


def json_response(content: Any, status: int = 200) -> Response:
    # A message may quote a lone surrogate, which UTF-8 cannot hold. Its escape is valid JSON.
    body = f"{json.dumps(content, ensure_ascii=False)}\n".encode(errors="backslashreplace")
    return Response(body, status, _HEADERS.get(status), "application/json")


def of_row(cause: str) -> Refusal:
    """A `BadRow`'s message, in the words of a request."""
    if cause.startswith("truncation to") or "cannot truncate" in cause:
        message = "The prompt is longer than the model's context. Shorten it, or send fewer images."
        return Refusal(400, message, "messages", "context_length_exceeded")
    for words, ours in (("the row", "the request"), ("the embedded image", "the image")):
        cause = cause.replace(f", or remove {words}", "").replace(words, ours)
    return Refusal(400, cause[:1].upper() + cause[1:])
