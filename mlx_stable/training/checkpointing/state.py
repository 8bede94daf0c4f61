"""Everything that changes during a run. A checkpoint holds this state and the optimizer's moments."""

from dataclasses import asdict, dataclass, field
from typing import Any, Generic, NamedTuple

from mlx_stable.adapters.base import Snapshot

INITIAL_LOSS_SCALE, LARGEST_LOSS_SCALE = 2.0**12, 2.0**20
STEPS_BEFORE_GROWTH = 200
_OF_A_TIME_LIMIT = ("cut", "validation_rows")


class Cut(NamedTuple):
    """A run shortened by --time-limit: from `step` to `end`, it goes through the rest of its schedule."""

    step: int
    place: float
    """The step of the full schedule that `step` stands for."""
    end: int

    def place_of(self, step: int, total: int) -> float:
        return self.place + (step - self.step) * (total - self.place) / max(self.end - self.step, 1)


@dataclass
class Progress:
    """Data order and dropout depend only on the seed and `position`, so no random state is saved."""

    step: int = 0
    """Updates made."""
    position: int = 0
    """Updates made or skipped, which gives the place in the data."""
    loss: float | None = None
    first_loss: float | None = None
    usual_loss: float | None = None
    """An estimate of the starting weights' loss. A loss far above it is checked for divergence."""
    lowest_loss: float | None = None
    loss_scale: float = 1.0
    steps_at_this_scale: int = 0
    promoted: list[str] = field(default_factory=list)
    """Blocks that run in float32."""
    faulty_rows: list[int] = field(default_factory=list)
    failures_in_a_row: int = 0
    explosions_in_a_row: int = 0
    trusted_step: int = 0
    validated_step: int | None = None
    baseline_loss: float | None = None
    best_loss: float | None = None
    best_score: float | None = None
    best_step: int | None = None
    validations_without_gain: int = 0
    cut: Cut | None = None
    validation_rows: int | None = None
    """How many rows are validated, if --time-limit left no room for all."""

    def __post_init__(self) -> None:
        self.cut = Cut(*self.cut) if self.cut else None  # JSON gives a list.

    @property
    def format_version(self) -> int:
        """Earlier releases can resume any run that no time limit has changed."""
        return 2 if self.cut or self.validation_rows else 1

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value or name not in _OF_A_TIME_LIMIT}

    def grow_loss_scale(self, dtype_name: str) -> None:
        """Called after each good update. Without a loss scale, float16 rounds small gradients to zero."""
        self.steps_at_this_scale += 1
        if dtype_name == "float16" and self.steps_at_this_scale >= STEPS_BEFORE_GROWTH:
            self.loss_scale, self.steps_at_this_scale = min(2 * self.loss_scale, LARGEST_LOSS_SCALE), 0

    @property
    def is_sound(self) -> bool:
        """Whether the current weights are fit to be saved in place of older ones."""
        return not (self.failures_in_a_row or self.explosions_in_a_row)


@dataclass
class State(Generic[Snapshot]):
    progress: Progress
    weights: Snapshot
    trusted_weights: Snapshot
    """The latest weights that were seen to give a sound loss: those after `trusted_step` updates."""
    best_weights: Snapshot
    """The weights after `best_step` updates, once there is such a step."""

    @classmethod
    def start(cls, weights: Snapshot, dtype_name: str) -> "State[Snapshot]":
        progress = Progress(loss_scale=INITIAL_LOSS_SCALE if dtype_name == "float16" else 1.0)
        return cls(progress, weights, weights, weights)

    def adapter_weights(self) -> tuple[Snapshot, int]:
        """The best weights by validation, or else the latest sound ones, with their step."""
        if self.progress.best_step is not None:
            return self.best_weights, self.progress.best_step
        if self.progress.is_sound:
            return self.weights, self.progress.step
        return self.trusted_weights, self.progress.trusted_step

    def accept(self, weights: Snapshot, loss: float, has_exploded: bool) -> None:
        """Take an update's new weights. `loss` was measured before the update."""
        progress = self.progress
        progress.first_loss = loss if progress.first_loss is None else progress.first_loss
        progress.lowest_loss = loss if progress.lowest_loss is None else min(loss, progress.lowest_loss)
        progress.explosions_in_a_row = progress.explosions_in_a_row + 1 if has_exploded else 0
        if not has_exploded:
            self.trusted_weights, progress.trusted_step = self.weights, progress.step
        self.weights, progress.loss = weights, loss
        progress.failures_in_a_row = 0
        progress.step, progress.position = progress.step + 1, progress.position + 1

    def skip(self) -> None:
        self.progress.failures_in_a_row += 1
        self.progress.position += 1
