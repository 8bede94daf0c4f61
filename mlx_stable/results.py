"""What the public functions return. Each is a plain dict, and is also what the command's `--json` prints."""

from typing import NotRequired, TypedDict


class TrainResult(TypedDict):
    steps: int
    loss: float | None
    baseline_validation_loss: float | None
    validation_loss: float | None
    seen_in_training: int | None
    """Validation rows that are in the training data. None without validation, or if it is unknown."""
    adapter_step: int
    """The update whose weights were saved as the adapter."""
    stopped_early: bool
    seconds: float
    images_encoded: int
    cache_hits: int
    skipped_rows: int
    float32_modules: list[str]
    planned_memory_bytes: int
    peak_memory_bytes: int
    """MLX's own arrays, from the time that the plan was made."""
    output_path: str


class Scores(TypedDict):
    """A score is None when no row has an answer to compare with."""

    loss: float | None
    reward_margin: NotRequired[float | None]
    reward_accuracy: NotRequired[float | None]
    exact_match: float | None
    exact_match_interval: tuple[float, float] | None
    character_error_rate: float | None
    confusion: dict[str, dict[str, int]] | None


class EvalResult(Scores):
    """The scores at the top level are the adapter's, or the base model's if there is no adapter."""

    rows: int
    scored_rows: int
    seen_in_training: int | None
    """Rows that are in the adapter's training data. None if it is unknown."""
    base: Scores
    adapter: NotRequired[Scores]
    predictions_path: str
    report_path: str
