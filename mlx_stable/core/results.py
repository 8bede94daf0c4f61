"""What the public functions return. Each is a plain dict, and is also what the command's `--json` prints."""

from typing import Any, NotRequired, TypedDict


class Gain(TypedDict):
    gain: float
    interval: list[float]
    """The two ends of a paired 95% interval."""


class Verdict(TypedDict):
    learned: bool
    """Whether the adapter is clearly better than both baselines, on rows that it was not trained on.

    An adapter that scores below the one that its run started from has not learned.
    """
    message: str
    score: str
    """The key of the score that was compared."""
    over_base: Gain
    over_constant: Gain
    over_start: Gain | None
    """The gain over the adapter that the run started from, if there was one."""
    unchanged_by_swap: float | None
    """The share of a few answers that stayed the same with another row's images."""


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
    cut_by_time_limit: bool
    seconds: float
    images_encoded: int
    cache_hits: int
    skipped_rows: int
    float32_modules: list[str]
    planned_memory_bytes: int
    peak_memory_bytes: int
    """The peak size of MLX's arrays since the plan was made."""
    output_path: str
    command: NotRequired[str | None]
    """The command that makes this run, with every choice spelled out. None for data held in memory."""
    task: str
    verdict: Verdict | None
    """None without validation rows that have answers."""
    scores: dict[str, dict[str, Any]]
    """Validation scores of "base", "adapter", "constant", and any "start" and "ridge"."""


class Scores(TypedDict):
    """A score is None when no row has an answer to compare with."""

    loss: float | None
    reward_margin: NotRequired[float | None]
    reward_accuracy: NotRequired[float | None]
    exact_match: float | None
    exact_match_interval: tuple[float, float] | None
    character_error_rate: float | None
    confusion: dict[str, dict[str, int]] | None
    anls: NotRequired[float | None]
    accuracy: NotRequired[float | None]
    macro_f1: NotRequired[float | None]
    per_class: NotRequired[dict[str, dict[str, float]] | None]
    parse_rate: NotRequired[float | None]
    field_accuracy: NotRequired[float | None]
    document_accuracy: NotRequired[float | None]
    item_precision: NotRequired[float | None]
    item_recall: NotRequired[float | None]
    item_f1: NotRequired[float | None]
    fields: NotRequired[dict[str, dict[str, float | None]] | None]
    line_items: NotRequired[dict[str, dict[str, float | None]] | None]
    precision: NotRequired[float | None]
    recall: NotRequired[float | None]
    f1: NotRequired[float | None]
    f1_ignoring_labels: NotRequired[float | None]
    mean_iou: NotRequired[float | None]
    count_error: NotRequired[float | None]


class Unchecked(TypedDict):
    """The answers that `predict --min-precision` would not mark as unsure."""

    min_precision: float
    threshold: float | None
    """Their least calibrated confidence. None if the validation rows cannot show this precision."""
    rows: int
    share: float
    precision: float | None
    """The share of them that is right, on these rows."""
    rows_needed: int
    """The fewest validation rows that can show this precision."""


class Trust(TypedDict):
    """A part is None if the adapter has no calibration, or no record of its photos."""

    unchecked: list[Unchecked] | None
    calibration_rows: int | None
    seen_in_calibration: int | None
    """Rows that the thresholds were chosen on."""
    unfamiliar: int | None


class EvalResult(Scores, Trust):
    """The scores at the top level are the adapter's, or the base model's if there is no adapter."""

    rows: int
    scored_rows: int
    seen_in_training: int | None
    """Rows that are in the adapter's training data. None if it is unknown."""
    base: Scores
    adapter: NotRequired[Scores]
    constant: Scores
    ridge: NotRequired[Scores]
    task: str
    constant_answer: str
    verdict: Verdict | None
    predictions_path: str
    report_path: str
