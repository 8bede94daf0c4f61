"""Everything that changes as a run goes on. A checkpoint is exactly this."""

from dataclasses import dataclass, field

import mlx.core as mx

from mlx_stable.training.optimizer import OptimizerState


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
    best_score: float | None = None
    best_step: int | None = None
    validations_without_gain: int = 0

    @property
    def is_sound(self) -> bool:
        """Whether the current weights are fit to be saved in place of older ones."""
        return not (self.failures_in_a_row or self.explosions_in_a_row)


@dataclass
class State:
    optimizer_state: OptimizerState
    progress: Progress
    trusted_weights: mx.array
    """The latest weights that were seen to give a sound loss: those after `trusted_step` updates."""
    best_weights: mx.array
    """Those after `best_step` updates, once there is one."""

    @classmethod
    def start(cls, weights: mx.array, loss_scale: float) -> "State":
        return cls(OptimizerState.start(weights), Progress(loss_scale=loss_scale), weights, weights)

    @property
    def weights(self) -> mx.array:
        return self.optimizer_state.weights

    def adapter_weights(self) -> tuple[mx.array, int]:
        """The best weights by validation, or else the latest sound ones, with their step."""
        if self.progress.best_step is not None:
            return self.best_weights, self.progress.best_step
        if self.progress.is_sound:
            return self.weights, self.progress.step
        return self.trusted_weights, self.progress.trusted_step

    def accept(self, updated: OptimizerState, loss: float, has_exploded: bool) -> None:
        """Take an update. `loss` is that of the weights before it."""
        progress = self.progress
        progress.first_loss = loss if progress.first_loss is None else progress.first_loss
        progress.lowest_loss = loss if progress.lowest_loss is None else min(loss, progress.lowest_loss)
        progress.explosions_in_a_row = progress.explosions_in_a_row + 1 if has_exploded else 0
        if not has_exploded:
            self.trusted_weights, progress.trusted_step = self.weights, progress.step
        self.optimizer_state, progress.loss, progress.failures_in_a_row = updated, loss, 0
        progress.step, progress.position = progress.step + 1, progress.position + 1

    def skip(self) -> None:
        self.progress.failures_in_a_row += 1
        self.progress.position += 1

    def vectors(self) -> dict[str, mx.array]:
        return self.optimizer_state._asdict() | {
            "trusted_weights": self.trusted_weights,
            "best_weights": self.best_weights,
        }

    @classmethod
    def of(cls, vectors: dict[str, mx.array], progress: Progress) -> "State":
        optimizer_state = OptimizerState(*(vectors[name] for name in OptimizerState._fields))
        return cls(optimizer_state, progress, vectors["trusted_weights"], vectors["best_weights"])
