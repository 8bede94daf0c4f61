"""What an objective wants of each row."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Supervision:
    pairs: bool = False
    """A rejected answer beside the chosen one."""
    prompts: bool = False
    """The chosen answer's prompt among the supervised tokens."""
    judgements: bool = False
    """Answers that are marked as bad too, which other objectives leave out."""
    questions_only: bool = False
    """A question, and no answer, since the model's own answers are learned."""
    other_columns: bool = False
    """The remaining columns, which go to a function of the user's."""
