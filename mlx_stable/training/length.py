"""How long a run is: its updates, which of them freeze image tokens, and what ends it sooner."""

from dataclasses import dataclass

from mlx_stable.core.options import TrainOptions
from mlx_stable.training import freezing
from mlx_stable.training.checkpointing.state import Cut, Progress


@dataclass(frozen=True)
class Length:
    total: int
    frozen: int
    counts_steps: bool
    """--steps counts the updates made, while --epochs counts the data used."""
    patience: int | None

    @classmethod
    def from_options(cls, options: TrainOptions, updates_per_epoch: int) -> "Length":
        total = options.total_updates(updates_per_epoch)
        return cls(
            total, freezing.frozen_updates(options, total), bool(options.steps), options.early_stopping
        )

    def uncut_left(self, progress: Progress) -> int:
        return self.total - (progress.step if self.counts_steps else progress.position)

    def left(self, progress: Progress) -> int:
        uncut = self.uncut_left(progress)
        return min(uncut, progress.cut.end - progress.step) if progress.cut else uncut

    def is_cut(self, progress: Progress) -> bool:
        return self.left(progress) < self.uncut_left(progress)

    def has_stalled(self, progress: Progress) -> bool:
        return self.patience is not None and progress.validations_without_gain >= self.patience

    def is_finished(self, progress: Progress) -> bool:
        return self.left(progress) <= 0 or self.has_stalled(progress)

    def cut_to(self, progress: Progress, updates: int) -> Cut:
        """The cut that runs through the rest of the schedule in this many updates."""
        return Cut(progress.step, self._place(progress, progress.step), progress.step + updates)

    def is_frozen(self, progress: Progress, position: int) -> bool:
        """Whether the update at `position` freezes image tokens. A cut keeps the finish's share."""
        skipped = progress.position - progress.step
        reached = self._place(progress, position - skipped + 1) + skipped
        return self.frozen == self.total or reached <= self.frozen

    def frozen_among(self, progress: Progress, updates: int) -> float:
        """How many would be frozen, if this many updates were left."""
        place = self._place(progress, progress.step)
        return updates * max(self.frozen - place, 0) / max(self.total - place, 1e-9)

    def was_frozen(self, progress: Progress, step: int) -> bool:
        """Whether all the updates up to `step` froze image tokens."""
        if progress.cut and step < progress.cut.step:  # Earlier cuts are not kept, so interpolate.
            return progress.cut.place * step <= self.frozen * progress.cut.step
        return self.frozen == self.total or self._place(progress, step) <= self.frozen

    def _place(self, progress: Progress, step: int) -> float:
        return progress.cut.place_of(step, self.total) if progress.cut else step
