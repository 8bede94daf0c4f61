"""Grammars in llguidance's dialect of Lark. Each defines the rule `answer`."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

SPACINGS: dict[str, dict[str, Any]] = {
    "spaced": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    "compact": {"whitespace_flexible": False},
    "free": {"whitespace_pattern": r"[ \t\r\n]{1,40}"},
}
"""How JSON is spaced. Under a fixed spacing, the schema forces all that lies between two values."""


def any_of(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, texts))})"


def terminal(pattern: str) -> str:
    return f"/{regex_to_lark(pattern)}/" if pattern else '""'


def of_pattern(pattern: str) -> str:
    return f"answer: {terminal(pattern)}"


def of_schema(schema: Mapping[str, Any], spacing: str, before: str = "", after: str = "") -> str:
    """`before` and `after` are the patterns of the text around the JSON."""
    settings = SPACINGS[spacing] | {"coerce_one_of": True, "json_allow_general_unicode_escapes": True}
    body = json.dumps({**schema, "x-guidance": settings})
    return f"answer: {terminal(before)} body {terminal(after)}\nbody: %json {body}"


class Recogniser:
    """Tests whole texts against a grammar, with no model's tokenizer."""

    def __init__(self, grammar: str) -> None:
        self._matcher = LLMatcher(_bytes(), f"start: answer\n{grammar}", log_level=0)
        self.fault = re.sub(
            r"\Aat \S+: (failed to compile JSON schema: )?|\n(?s:.*)", "", self._matcher.get_error()
        )
        """Why llguidance cannot follow the grammar, if it cannot."""

    def fitting_part(self, text: str) -> str | None:
        """The beginning of `text` that fits the grammar, or None if the whole text fits."""
        matcher, content = self._matcher.deep_copy(), text.encode(errors="replace")
        length = matcher.try_consume_tokens(list(content))
        return (
            None
            if length == len(content) and matcher.is_accepting()
            else content[:length].decode(errors="ignore")
        )

    def accepts(self, text: str) -> bool:
        return self.fitting_part(text) is None


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])
