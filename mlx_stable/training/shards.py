"""Full fine-tuning's float32 state. Each rank holds its own slice of every tensor, and no older copy."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx

from mlx_stable.adapters.full_weights import FullWeights, Version
from mlx_stable.core.ranks import ProcessGroup
from mlx_stable.models.weights import Arrays
from mlx_stable.training.optimizer import Moments, Optimizer

_MESSAGE_VALUES = 2**21


class TensorState(NamedTuple):
    weights: mx.array
    """The float32 master weights."""
    first_moment: mx.array
    second_moment: mx.array


class Shards:
    def __init__(self, adapter: FullWeights, group: ProcessGroup) -> None:
        self.adapter, self.group = adapter, group
        self._states: dict[str, TensorState] = {}
        self._gradients: Arrays = {}
        self.is_torn = False
        """True while some tensors have had an update and others have not."""
        for name, weights in adapter.base_weights():
            wide = weights.astype(mx.float32)
            self.put(name, TensorState(wide, *Moments.start(wide)))
        self.set_version(adapter.base)

    def put(self, name: str, tensor: TensorState) -> None:
        self._states[name] = TensorState(*map(self._own, tensor))
        self.adapter.keep(name, tensor.weights)
        mx.eval(self._states[name], self.adapter.latest[name])

    def set_version(self, version: Version) -> Version:
        self.adapter.latest_version, self.is_torn = version, False
        self.adapter.install(version)
        return version

    def gathered(self, name: str) -> TensorState:
        """One tensor's state, joined from all ranks. Every rank must call this."""
        return TensorState(*(self._joined(name, part) for part in self._states[name]))

    def clear_gradients(self) -> None:
        self._gradients = {}

    def add(self, names: Iterable[str], gradients: Arrays, factor: mx.array | float) -> None:
        """Sum `gradients` over the ranks, emptying the dict. Every rank must give the same names.

        The ring back end has no `sum_scatter`, so this sums and slices.
        """
        if not (shapes := {name: self.adapter.shapes[name] for name in names}):
            return
        own = {
            name: gradients.pop(name).astype(mx.float32) * factor if name in gradients else mx.zeros(shape)
            for name, shape in shapes.items()
        }
        large = [name for name, value in own.items() if self.group.size > 1 and value.size > _MESSAGE_VALUES]
        parts = {name: self._sum_in_pieces(own.pop(name)) for name in large}
        parts |= {name: self._own(total) for name, total in (own and self.group.all_sum(own)).items()}
        del own
        for name in shapes:
            if name in self._gradients:
                parts[name] = self._gradients[name] + parts[name]
            self._gradients[name] = parts.pop(name)
        mx.eval([self._gradients[name] for name in shapes])

    def _sum_in_pieces(self, gradient: mx.array) -> mx.array:
        """One message would make an embedding table's gradient exist three times over."""
        rows, pieces = self._by_rank(gradient), []
        step = _MESSAGE_VALUES // self.group.size
        del gradient
        for start in range(0, rows.shape[1], step):
            pieces.append(self._own(self.group.all_sum({"": rows[:, start : start + step]})[""]))
            mx.eval(pieces[-1])
        return mx.concatenate(pieces)

    def gradient(self, name: str) -> mx.array:
        """One tensor's gradient, summed over the update. Every rank must call this."""
        return self._joined(name, self._gradients[name])

    def gradient_norm(self, count: mx.array) -> mx.array:
        total = mx.array(0.0)
        for part in self._gradients.values():
            mx.eval(total := total + mx.square(part / count).sum())
        return mx.sqrt(self.group.all_sum({"squares": total})["squares"])

    def update(self, optimizer: Optimizer, factor: mx.array, step: int) -> Version:
        """`factor` turns the summed gradient into the clipped mean."""
        self.is_torn = True
        for name, shape in self.adapter.shapes.items():
            weights, *moments = self._states.pop(name)
            gradient = self._gradients.pop(name, mx.array(0.0)) * factor
            decays = len(shape) > 1  # As in transformers, norms and biases do not decay.
            weights, updated = optimizer.adamw(weights, Moments(*moments), gradient, step, decays=decays)
            self._states[name] = TensorState(weights, *updated)
            del moments, gradient
            self.adapter.keep(name, self._joined(name, weights.astype(self.adapter.latest[name].dtype)))
            mx.eval(self._states[name], self.adapter.latest[name])
        return self.set_version(Version(step + 1))

    def release(self) -> None:
        """Free the state after training. The saved weights are then read from disk."""
        self.adapter.install(self.adapter.base)
        self._states, self._gradients = {}, {}
        self.adapter.latest, self.adapter.latest_version = {}, None

    def _own(self, tensor: mx.array) -> mx.array:
        if self.group.size == 1:
            return tensor
        # Copy this rank's part: a slice would keep the other ranks' parts in memory.
        return mx.take(self._by_rank(tensor), mx.array(self.group.rank), axis=0)

    def _by_rank(self, tensor: mx.array) -> mx.array:
        flat, padding = tensor.flatten(), -tensor.size % self.group.size
        return (mx.pad(flat, (0, padding)) if padding else flat).reshape(self.group.size, -1)

    def _joined(self, name: str, part: mx.array) -> mx.array:
        if self.group.size == 1:
            return part
        shape = self.adapter.shapes[name]
        return self.group.all_gather(part)[: math.prod(shape)].reshape(shape)
