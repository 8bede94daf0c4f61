"""The interface to what is trained: a LoRA adapter, or the model's full weights."""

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
    """Bytes that stay in memory between updates."""
    gradients: int
    """Bytes that a backward pass adds."""
    optimizer: int
    """Bytes that the optimizer's step adds."""


class Trainable(ABC, Generic[Snapshot]):
    """The trained tensors of one model. A snapshot stands for their values at one point in a run."""

    noun: ClassVar[str]
    """The word that messages use for a run's result."""
    too_large: ClassVar[tuple[str, str]]
    """The subject and the fix, for the message that training does not fit in memory."""
    is_updated_in_place: ClassVar[bool] = False
    """If true, memory holds only the latest snapshot, and gradients exist a layer at a time."""

    base: Snapshot
    """The snapshot under which the model is the base model."""
    installed: Snapshot

    def __init__(self, model: Model, places: dict[str, tuple[nn.Module, str]], undo: ExitStack) -> None:
        """`places` has each trained tensor's module and key. Closing `undo` restores the base model."""
        self.model = model
        self._places, self._undo = places, undo
        self.shapes = {name: owner[key].shape for name, (owner, key) in places.items()}
        for owner, key in places.values():
            owner.unfreeze(keys=[key], recurse=False)  # Gradient checkpointing follows only unfrozen tensors.
            undo.callback(owner.freeze, keys=[key], recurse=False)

    @classmethod
    @abstractmethod
    def new(cls, model: Model, options: Options) -> Self:
        """Attach new trainable weights to the model, for a run's first update."""

    @classmethod
    def defaults(cls, of_task: Mapping[str, Any]) -> Mapping[str, Any]:
        """Option defaults for this kind of training, given the task's."""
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
        """A snapshot's tensors by name. Full weights must be installed first."""

    @abstractmethod
    def digest(self, weights: Snapshot) -> str:
        """A hash that is shared only by snapshots of the same model, and is empty for the base model."""

    @abstractmethod
    def training_bytes(self, ranks: int, extra_copies: int) -> TrainingBytes:
        """`extra_copies` counts further copies of the weights, such as the best by validation."""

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
        """Make the model compute exactly as the base model does."""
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
        self._undo.close()


class SavedWeights(ABC):
    """Trained weights on disk, written by one of our runs or by another tool."""

    facts: ClassVar[tuple[str, ...]] = ()
    """The facts that these weights add to the check for refused combinations."""
    tags: ClassVar[tuple[str, ...]] = ()

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        """`path` is a file whose content changes whenever the weights do."""
        self.path, self.config = path, config
        self.record = TrainingRecord.from_json(config)

    @property
    def fixed_options(self) -> dict[str, Any]:
        """The options that these weights settle, which no flag may contradict."""
        return {}

    @abstractmethod
    def attach(self, model: Model) -> Trainable: ...

    @abstractmethod
    def describe(self, is_merged: bool) -> str:
        """A model card's first sentence, up to the base model's name."""
