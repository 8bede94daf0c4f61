"""What an objective wants of each row."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Supervision:
    pairs: bool = False
    """Each row needs a rejected answer beside the chosen answer."""
    prompts: bool = False
    """The chosen answer's prompt is supervised too."""
    judgements: bool = False
    """Answers marked as bad are kept. Other objectives leave them out."""
    questions_only: bool = False
    """Rows need no answer, since the model's own answers are learned."""
    other_columns: bool = False
    """Unused columns go to the user's reward function."""
