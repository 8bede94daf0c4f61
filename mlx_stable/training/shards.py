"""Full fine-tuning's float32 state. Each rank holds its own slice of every tensor, and no older copy."""

import math
from collections.abc import Iterable

import mlx.core as mx

from mlx_stable.adapters.whole import BASE, WholeWeights, version
from mlx_stable.models.weights import Arrays
from mlx_stable.training.distributed import ProcessGroup
from mlx_stable.training.optimizer import Optimizer, OptimizerState

BYTES_A_WEIGHT = 16
"""The master weight, two moments and the gradient."""
_MESSAGE = 2**21


class Shards:
    def __init__(self, adapter: WholeWeights, group: ProcessGroup) -> None:
        self.adapter, self.group = adapter, group
        self._states: dict[str, OptimizerState] = {}
        self._gradients: Arrays = {}
        self.is_torn = False
        """While some tensors have had an update and others have not."""
        for name, weight in adapter.base_weights():
            self.put(name, OptimizerState.start(weight.astype(mx.float32)))
        self.settle(BASE)

    def put(self, name: str, whole: OptimizerState) -> None:
        self._states[name] = OptimizerState(*map(self._own, whole))
        self.adapter.keep(name, whole.weights.astype(self.adapter.dtype_of(name)))
        mx.eval(self._states[name], self.adapter.latest[name])

    def settle(self, step: int) -> None:
        """Every tensor is now as it was after this step."""
        self.adapter.latest_step, self.is_torn = step, False
        self.adapter.install(version(step))

    def whole(self, name: str) -> OptimizerState:
        """Every rank must call it."""
        return OptimizerState(*(self._joined(name, part) for part in self._states[name]))

    def clear_gradients(self) -> None:
        self._gradients = {}

    def add(self, names: Iterable[str], gradients: Arrays, factor: mx.array | float) -> None:
        """Every rank must call it for the same names. It empties `gradients`.

        The ring back end has no `sum_scatter`, so this sums and slices.
        """
        if not (shapes := {name: self.adapter.shapes[name] for name in names}):
            return
        own = {
            name: gradients.pop(name).astype(mx.float32) * factor if name in gradients else mx.zeros(shape)
            for name, shape in shapes.items()
        }
        large = [name for name, value in own.items() if self.group.size > 1 and value.size > _MESSAGE]
        parts = {name: self._sum_in_pieces(own.pop(name)) for name in large}
        parts |= {name: self._own(total) for name, total in (own and self.group.all_sum(own)).items()}
        del own
        for name in shapes:
            self._gradients[name] = (
                self._gradients[name] + parts.pop(name) if name in self._gradients else parts.pop(name)
            )
        mx.eval([self._gradients[name] for name in shapes])

    def _sum_in_pieces(self, gradient: mx.array) -> mx.array:
        """Or an embedding table's gradient would exist three times over."""
        rows, step, pieces = self._by_rank(gradient), _MESSAGE // self.group.size, []
        del gradient
        for start in range(0, rows.shape[1], step):
            pieces.append(self._own(self.group.all_sum({"": rows[:, start : start + step]})[""]))
            mx.eval(pieces[-1])
        return mx.concatenate(pieces)

    def gradient(self, name: str) -> mx.array:
        """Summed over the update. Every rank must call it."""
        return self._joined(name, self._gradients[name])

    def gradient_norm(self, count: mx.array) -> mx.array:
        total = mx.array(0.0)
        for part in self._gradients.values():
            mx.eval(total := total + mx.square(part / count).sum())
        return mx.sqrt(self.group.all_sum({"squares": total})["squares"])

    def update(self, optimizer: Optimizer, factor: mx.array, step: int) -> None:
        """`factor` turns the summed gradient into the clipped mean."""
        self.is_torn = True
        for name, shape in self.adapter.shapes.items():
            # As in transformers, norms and biases do not decay.
            self._states[name] = optimizer.adamw(
                self._states[name],
                self._gradients.pop(name, mx.array(0.0)) * factor,
                step,
                decays=len(shape) > 1,
            )
            self.adapter.keep(
                name, self._joined(name, self._states[name].weights.astype(self.adapter.dtype_of(name)))
            )
            mx.eval(self._states[name], self.adapter.latest[name])
        self.settle(step + 1)

    def release(self) -> None:
        """Once training is over. What was saved is read from disk from here on."""
        self.adapter.install(self.adapter.identity_weights)
        self._states, self._gradients = {}, {}
        self.adapter.forget_latest()

    def _own(self, whole: mx.array) -> mx.array:
        if self.group.size == 1:
            return whole
        return mx.take(
            self._by_rank(whole), mx.array(self.group.rank), axis=0
        )  # A slice would keep the rest.

    def _by_rank(self, whole: mx.array) -> mx.array:
        flat, padding = whole.flatten(), -whole.size % self.group.size
        return (mx.pad(flat, (0, padding)) if padding else flat).reshape(self.group.size, -1)

    def _joined(self, name: str, part: mx.array) -> mx.array:
        if self.group.size == 1:
            return part
        shape = self.adapter.shapes[name]
        return self.group.all_gather(part)[: math.prod(shape)].reshape(shape)
