"""Tool definitions and calls, in any common spelling -> the one form that chat templates take."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data.drafts import Draft
from mlx_stable.data.example import ToolCall
from mlx_stable.data.fields import Ledger
from mlx_stable.data.values import as_json, as_list, as_text, is_blank, unpacked


def read_tools(value: Any) -> tuple[Mapping[str, Any], ...]:
    tools = []
    for item in _objects(value, "the tools"):
        tool = _without_padding(json.loads(as_json(item, "a tool")))
        if not isinstance(tool.get("function"), dict):
            tool.pop("type", None)
            tool = {"type": "function", "function": tool}
        if not isinstance(tool["function"].get("name"), str):
            raise BadRow(f"the tool {excerpt(item)} has no name. Give it one.")
        tools.append(tool)
    return tuple(tools)


def read_calls(value: Any, ledger: Ledger) -> list[ToolCall]:
    calls = []
    for item in _objects(value, "a turn's tool calls"):
        call = outer = ledger.open(item, "on a tool call")
        outer.used |= {"type", "index"}
        if isinstance(outer.values.get("function"), dict):
            call = ledger.open(outer.take("function"), "on a tool call")
        name, given = call.take("name"), call.take("arguments", "parameters", "input", "args")
        arguments = {} if is_blank(given) else unpacked(given)
        if is_blank(name) or not isinstance(name, str) or not isinstance(arguments, dict):
            raise BadRow(f"the tool call {excerpt(item)} is incomplete. Give it a name and JSON arguments.")
        identifier = as_text(outer.take("id", "call_id"), "a call's id")
        calls.append(ToolCall(str(name), json.loads(as_json(arguments, "a tool call")), identifier))
    return calls


def pair_replies(drafts: list[Draft]) -> None:
    """Give each call an id, and each reply its call. Some templates need ids; Mistral's, 9 characters."""
    waiting: list[ToolCall] = []
    for place, turn in enumerate(drafts):
        if turn.role == "assistant":
            turn.calls = [
                replace(call, id=call.id or f"call{place:03d}{number:02d}")
                for number, call in enumerate(turn.calls)
            ]
            waiting = list(turn.calls)
        elif turn.role == "tool":
            (stated,) = turn.calls
            alike = [c for c in waiting if c.id == stated.id] or [c for c in waiting if c.name == stated.name]
            if call := next(iter(alike or waiting), None):
                waiting.remove(call)
                turn.calls = [call]


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = unpacked(value)
    is_one = isinstance(value, dict) and not isinstance(value.get("name", value.get("function")), list)
    items = [unpacked(item) for item in ([value] if is_one else as_list(value, what))]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{what} are {excerpt(value)}. Make them a list of JSON objects.")
    return items


def _without_padding(value: Any) -> Any:
    """Drop nulls: Arrow pads each object with the keys of all the others."""
    if isinstance(value, dict):
        return {k: _without_padding(v) for k, v in value.items() if v is not None or k == "default"}
    return value
