"""How a step runs. Every plan gives the same loss and gradient, up to rounding and dropout's masks."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from mlx_stable.core.wording import gigabytes, plural

Way = Literal["plain", "checkpointing", "layer_by_layer"]
_WAYS = {"checkpointing": "recomputing layers", "layer_by_layer": "a layer at a time"}


@dataclass(frozen=True)
class Strategy:
    rows_at_once: int
    """Rows in one pass, on each rank."""
    backward: Way = "plain"
    keeps_tower: bool = True
    """Whether the tower stays loaded to encode images, or is read from disk a block at a time."""
    encodes_first: bool = False
    """Every image goes into the feature cache before the decoder is loaded. The tower is then released."""
    parts_on_disk: int = 0
    """How many decoder parts are read from disk on use: the embedding, the head, then layers."""
    # The fields below only use spare room, so comparisons ignore them.
    frozen_rows_at_once: int = field(default=1, compare=False)
    frozen_backward: Way | None = field(default=None, compare=False)
    """The backward pass for rows with frozen image tokens. None means `backward`."""
    images_at_once: int = field(default=1, compare=False)
    answers_at_once: int = field(default=1, compare=False)
    prompts_at_once: int = field(default=1, compare=False)

    def as_recorded(self, recorded: dict[str, Any]) -> "Strategy":
        """The strategy in run.json. Earlier releases had one more field, and called "plain" "whole"."""
        known = {name: value for name, value in recorded.items() if name in asdict(self)}
        known.update({name: "plain" for name, value in known.items() if value == "whole"})
        return replace(self, **known)

    def way(self, frozen: bool) -> Way:
        return (frozen and self.frozen_backward) or self.backward

    def without_extras(self) -> "Strategy":
        return replace(self, images_at_once=1, answers_at_once=1, prompts_at_once=1)


@dataclass(frozen=True)
class Plan:
    batch_size: int
    strategy: Strategy
    planned_bytes: int
    """An upper bound on MLX's peak memory."""
    limit_bytes: int | None
    """Where MLX must stop queueing work, to stay within `planned_bytes`. None if it cannot get near that."""
    budget_bytes: int
    bytes_on_disk: int
    relative_time: float
    """A step's estimated time, relative to a step with unlimited memory."""
    answers_per_row: int = 0
    """Sampled answers trained on for each row. If any, the strategy's rows are one prompt's answers."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self.strategy)

    def describe(self, ranks: int = 1) -> str:
        strategy = self.strategy
        steps = [f"batches of {self.batch_size}"]
        if self.answers_per_row:
            steps.append(f"{self.answers_per_row} answers a row, trained {strategy.rows_at_once} at a time")
        elif strategy.rows_at_once * ranks < self.batch_size:
            steps.append(f"{plural(strategy.rows_at_once, 'row')} at a time")
        if strategy.encodes_first:
            steps.append("images encoded first")
        if not strategy.keeps_tower:
            steps.append("the vision tower read from disk")
        if strategy.backward in _WAYS:
            steps.append(_WAYS[strategy.backward])
        if strategy.parts_on_disk:
            steps.append(f"{gigabytes(self.bytes_on_disk)} of the decoder read from disk")
        extra = self.relative_time - 1
        cost = "at full speed" if extra < 0.01 else f"for an estimated {extra:.0%} more time"
        memory = f"up to {gigabytes(self.planned_bytes)} of {gigabytes(self.budget_bytes)}"
        memory += " by a rough bound" if self.limit_bytes is None else ""
        return f"Plan: {', '.join(steps)}; {memory}, {cost}."
