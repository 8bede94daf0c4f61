"""Which questions get constrained answers, and the grammar of such an answer with its reasoning."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mlx_stable.data.columns import PROMPT_FIELD
from mlx_stable.data.reasoning import MARKUP
from mlx_stable.tasks import grammars
from mlx_stable.tasks.base import Task
from mlx_stable.tasks.json_fields import JsonFields
from mlx_stable.tasks.schemas import Schema

ANY_PROMPT = "{any}"
_GAP = r"[ \n]{0,4}"
"""White space that may stand between reasoning and the answer."""


@dataclass(frozen=True)
class AnswerForm:
    task: Task
    prompts: Sequence[str]
    """The adapter's own prompts, spelled as for --prompt. A column's name in braces stands for any text."""
    reasons: bool = False
    """Whether reasoning may come before the answer."""

    @classmethod
    def from_json(cls, saved: Any, task: Task | None) -> "AnswerForm | None":
        if not (
            task and task.grammar() and isinstance(saved, dict) and isinstance(saved.get("prompts"), list)
        ):
            return None
        return cls(task, tuple(map(str, saved["prompts"])), saved.get("reasons") is True)

    def to_json(self) -> dict[str, Any]:
        return {"prompts": list(self.prompts), "reasons": self.reasons}

    @property
    def schema(self) -> Schema | None:
        return self.task.schema if isinstance(self.task, JsonFields) else None

    def applies_to(self, question: str) -> bool:
        return bool(self._questions.fullmatch(" ".join(question.split())))

    @cached_property
    def _questions(self) -> re.Pattern[str]:
        def pattern(prompt: str) -> str:
            prompt, pieces, start = " ".join(prompt.replace("<image>", "").split()), [], 0
            for field in PROMPT_FIELD.finditer(prompt):
                pieces += [
                    re.escape(prompt[start : field.start()]),
                    ".*" if field[1] else re.escape(field[0][0]),
                ]
                start = field.end()
            return "".join([*pieces, re.escape(prompt[start:])])

        return re.compile("|".join(map(pattern, self.prompts)))

    def grammar(self, lead: str = "", trail: str = "") -> str:
        """`lead` and `trail` are the text that the chat template has the model write around an answer."""
        if not self.reasons:
            return f"start: answer\n{self.task.grammar(re.escape(lead), re.escape(trail))}"
        if any(closing in lead for _, closing in MARKUP):  # The prompt has opened the thought.
            start, thought = "thought", f"(?s:.*){grammars.any_of(closing for _, closing in MARKUP)}"
        else:
            frames = (f"{re.escape(opening)}(?s:.*){re.escape(closing)}" for opening, closing in MARKUP)
            start, thought = "thought?", f"{_GAP}(?:{'|'.join(frames)})"
        answer = self.task.grammar(_GAP, re.escape(trail))
        return f"start: {start} answer\nthought[lazy]: {grammars.terminal(thought)}\n{answer}"
