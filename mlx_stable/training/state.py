"""Everything that changes as a run goes on. A checkpoint is exactly this."""

from dataclasses import dataclass, field

import mlx.core as mx

from mlx_stable.training.optimizer import Parameters


@dataclass
class Progress:
    """Data order and dropout are functions of the seed and `position`, so that is all the random state."""

    step: int = 0
    """Updates made."""
    position: int = 0
    """Updates' worth of data used. It runs ahead of `step` when an update is skipped."""
    loss: float | None = None
    first_loss: float | None = None
    usual_loss: float | None = None
    """What the starting weights make of this data, as far as is known. A loss far above it gets a look."""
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
    best_step: int | None = None
    validations_without_gain: int = 0


@dataclass
class State:
    parameters: Parameters
    progress: Progress
    trusted_weights: mx.array
    """The latest weights that were seen to give a sound loss: those after `trusted_step` updates."""
    best_weights: mx.array
    """Those after `best_step` updates, once there is one."""

    def vectors(self) -> dict[str, mx.array]:
        return self.parameters._asdict() | {
            "trusted_weights": self.trusted_weights,
            "best_weights": self.best_weights,
        }

    @classmethod
    def of(cls, vectors: dict[str, mx.array], progress: Progress) -> "State":
        parameters = Parameters(*(vectors[name] for name in Parameters._fields))
        return cls(parameters, progress, vectors["trusted_weights"], vectors["best_weights"])
