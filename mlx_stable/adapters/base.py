"""What is trained: a LoRA adapter, or the model's own weights. The rest of the package sees only this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import mlx.core as mx
import mlx.nn as nn

from mlx_stable.adapters.record import TrainingRecord
from mlx_stable.core.config import Options
from mlx_stable.models.base import Model
from mlx_stable.models.weights import Arrays

Snapshot = TypeVar("Snapshot")


class TrainingBytes(NamedTuple):
    state: int
    """What stays in memory between updates."""
    gradients: int
    """What a backward pass adds."""
    optimizer: int
    """What the optimizer's step adds."""


class Trainable(ABC, Generic[Snapshot]):
    """The trained tensors of one model. A snapshot stands for their values at one point in a run."""

    noun: ClassVar[str]
    """What a run leaves in its folder."""
    too_large: ClassVar[tuple[str, str]]
    """For a message that it does not fit in memory: the subject, and the fix."""
    is_updated_in_place: ClassVar[bool] = False
    """If so, memory holds only the latest snapshot, and gradients exist a layer at a time."""

    base: Snapshot
    """The snapshot under which the model is the base model."""
    installed: Snapshot

    def __init__(self, model: Model, places: dict[str, tuple[nn.Module, str]], undo: ExitStack) -> None:
        """`places` has each trained tensor's module and key. Closing `undo` restores the base model."""
        self.model, self._places, self._undo = model, places, undo
        self.shapes = {name: owner[key].shape for name, (owner, key) in places.items()}
        for owner, key in places.values():
            owner.unfreeze(keys=[key], recurse=False)  # Gradient checkpointing follows only unfrozen tensors.
            undo.callback(owner.freeze, keys=[key], recurse=False)

    @classmethod
    @abstractmethod
    def new(cls, model: Model, options: Options) -> Self:
        """Ready for the first update of a run."""

    @classmethod
    def defaults(cls, of_task: Mapping[str, Any]) -> Mapping[str, Any]:
        """The options whose usual defaults do not suit this kind of training."""
        return of_task

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def reaches_images(self) -> bool:
        """Whether training changes what the feature cache would hold."""
        return any(map(self.model.is_visual, self.shapes))

    @abstractmethod
    def install(self, weights: Snapshot) -> None:
        """Make the model use these weights, with dropout off."""

    @abstractmethod
    def tensors(self, weights: Snapshot) -> Arrays:
        """By name. The weights must be installed."""

    @abstractmethod
    def digest(self, weights: Snapshot) -> str:
        """Equal for snapshots that give the same model, and empty for the base model."""

    @abstractmethod
    def training_bytes(self, ranks: int, extra_copies: int) -> TrainingBytes:
        """`extra_copies` are further values for each weight, such as the best by validation."""

    @contextmanager
    def using(self, weights: Snapshot) -> Iterator[None]:
        previous = self.installed
        try:
            if weights is not previous:
                self.install(weights)
            yield
        finally:
            self.install(previous)

    def turned_off(self) -> AbstractContextManager[None]:
        """The base model, to the last bit."""
        return self.using(self.base)

    def assign(self, tensors: Arrays) -> None:
        for name, tensor in tensors.items():
            owner, key = self._places[name]
            owner[key] = tensor

    def bind(self, tensors: Arrays, dropout_key: mx.array | None) -> None:
        """Put tensors that are being differentiated into the model, with any dropout on."""
        self.assign(tensors)

    def widened(self, tensors: Arrays) -> Arrays:
        """The tensors in the dtype in which to take their gradients."""
        return tensors

    def detach(self) -> None:
        """Leave the base model as it was."""
        self._undo.close()


class SavedWeights(ABC):
    """What a run of ours or another tool wrote."""

    facts: ClassVar[tuple[str, ...]] = ()
    """For the table of refused combinations."""
    tags: ClassVar[tuple[str, ...]] = ()
    """For a model card."""

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        """`path` is a file whose content changes whenever the weights do."""
        self.path, self.config, self.record = path, config, TrainingRecord.from_json(config)

    @property
    def fixed_options(self) -> dict[str, Any]:
        """The options that these weights settle, which no flag may contradict."""
        return {}

    @abstractmethod
    def attach(self, model: Model) -> Trainable: ...

    @abstractmethod
    def describe(self, is_merged: bool) -> str:
        """The start of a model card's first sentence, which the base model's name ends."""
