"""The precision policy: half precision multiplies, float32 accumulates.

The residual stream, norms, rotations, reductions, the loss and everything trained are float32. Only a
*block* (an attention, an MLP, a projector, the output head) runs in the compute dtype, and only through
`Precision.run`. MLX promotes weights to the dtype of their input, so handing a block float32 is all it
takes to run it in float32.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from mlx_stable.core.errors import InputError

DTYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}
FLOAT16_MAX = 65504.0

Block = Callable[[mx.array], mx.array]
Around = Callable[[nn.Module, Block, mx.array], mx.array]

_MULTIPLIERS = (nn.Linear, nn.QuantizedLinear, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.QuantizedEmbedding)


def on_cpu() -> bool:
    return mx.default_device().type == mx.DeviceType.cpu


def device_name() -> str:
    return str(mx.device_info().get("device_name", "unknown device"))


def automatic_dtype(cpu: bool, device: str) -> str:
    if cpu:
        return "float32"
    # M1 and M2 only emulate bfloat16.
    return "float16" if re.search(r"\bM[12]\b", device) else "bfloat16"


def resolve_dtype(name: str) -> str:
    if name == "auto":
        return automatic_dtype(on_cpu(), device_name())
    if name not in DTYPES:
        raise InputError(f"Unknown dtype {name!r}. Use auto, {', '.join(DTYPES)}.")
    return name


def is_experts(module: nn.Module | None) -> bool:
    """Whether the module is one projection of a layer's experts, in mlx-lm's or mlx-vlm's class."""
    return module is not None and "weight" in module and hasattr(type(module), "num_experts")


def is_matrix(module: nn.Module) -> bool:
    """Matrices are stored in the compute dtype. Norms and gates are float32."""
    return isinstance(module, _MULTIPLIERS) or "scales" in module or is_experts(module)


class Precision:
    """Runs each block in the compute dtype, or in float32 once it has been promoted."""

    def __init__(self, model: nn.Module, dtype_name: str) -> None:
        self.dtype_name, self.compute_dtype = dtype_name, DTYPES[dtype_name]
        self.promoted: frozenset[str] = frozenset()
        self.observer: Callable[[str, Block, mx.array], mx.array] | None = None
        """An optional hook that runs every block in place of `apply`."""
        self.around: Around | None = None
        """An optional hook around each block, to load the block's weights or to measure it."""
        self._model = model
        self._named: dict[int, tuple[str, nn.Module]] = {}

    @property
    def is_usual(self) -> bool:
        return self.observer is None and self.compute_dtype == DTYPES[self.dtype_name]

    @contextmanager
    def widened(self) -> Iterator[None]:
        """Run every block in float32."""
        usual, self.compute_dtype = self.compute_dtype, mx.float32
        try:
            yield
        finally:
            self.compute_dtype = usual

    def dtype_of(self, name: str) -> mx.Dtype:
        return mx.float32 if name in self.promoted else self.compute_dtype

    def run(self, module: nn.Module, block: Block, x: mx.array) -> mx.array:
        """`block(x)`, float32 in and out. `module` holds the block's weights and gives it its name."""
        if id(module) not in self._named:  # Adapters join the tree after it is loaded.
            self._named = {id(pair[1]): pair for pair in self._model.named_modules()}
        call = partial(self.observer or self.apply, self._named[id(module)][0], block)
        return call(x) if self.around is None else self.around(module, call, x)

    @contextmanager
    def wrapping(self, around: Around) -> Iterator[None]:
        """Set the `around` hook, unless one is already set."""
        outer, self.around = self.around, self.around or around
        try:
            yield
        finally:
            self.around = outer

    def apply(self, name: str, block: Block, x: mx.array) -> mx.array:
        return block(x.astype(self.dtype_of(name))).astype(mx.float32)
