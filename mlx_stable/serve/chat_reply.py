"""An answer in the shapes of OpenAI's chat completions, whole or streamed."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from mlx_stable.serve.chat_request import ChatRequest
from mlx_stable.serve.job import Ending, Event, Job, Token
from mlx_stable.serve.refusal import Refusal

_IMPOSSIBLE = -9999.0
"""What OpenAI writes for a probability of 0, since JSON has no infinity."""


class ChatReply:
    def __init__(self, chat: ChatRequest, job: Job) -> None:
        self._chat, self._job = chat, job
        self._heading = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": job.served.name,
        }

    def whole(self, ending: Ending) -> dict[str, Any]:
        message = {"role": "assistant", "content": ending.text, "refusal": None}
        choice = self._choice(ending.tokens, _finish_reason(ending)) | {"message": message}
        return self._heading | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": self._usage(ending),
        }

    async def stream(self, event: Event, later: AsyncIterator[Event]) -> AsyncIterator[str]:
        """Server-sent events, from the job's first event on."""
        yield self._delta({"role": "assistant", "content": ""})
        while not isinstance(event, Refusal):
            if event.text or event.tokens:
                yield self._delta({"content": event.text}, event.tokens)
            if isinstance(event, Ending):
                yield self._delta({}, finish_reason=_finish_reason(event))
                if self._chat.stream_options.include_usage:
                    yield self._chunk([], self._usage(event))
                yield "data: [DONE]\n\n"
                return
            event = await anext(later)
        yield f"data: {json.dumps(event.to_json())}\n\n"

    def _delta(
        self, delta: dict[str, str], tokens: Sequence[Token] | None = None, finish_reason: str | None = None
    ) -> str:
        return self._chunk([self._choice(tokens, finish_reason) | {"delta": delta}])

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> str:
        chunk = self._heading | {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return f"data: {json.dumps(chunk)}\n\n"

    def _choice(self, tokens: Sequence[Token] | None, finish_reason: str | None) -> dict[str, Any]:
        logprobs = None
        if self._chat.logprobs and tokens is not None:
            logprobs = {"content": list(map(self._with_alternatives, tokens)), "refusal": None}
        return {"index": 0, "logprobs": logprobs, "finish_reason": finish_reason}

    def _with_alternatives(self, token: Token) -> dict[str, Any]:
        alternatives = [self._entry(*pair) for pair in token.alternatives.items()]
        return self._entry(token.id, token.log_probability) | {"top_logprobs": alternatives}

    def _entry(self, token: int, log_probability: float) -> dict[str, Any]:
        content = self._job.served.vocabulary().bytes_of(token)
        text = content.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(_IMPOSSIBLE, log_probability), "bytes": list(content)}

    def _usage(self, ending: Ending) -> dict[str, int]:
        prompt, completion = self._job.checked.prompt_tokens, len(ending.answer.token_ids)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _finish_reason(ending: Ending) -> str:
    return "length" if ending.is_cut else "stop"
