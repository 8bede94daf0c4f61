"""Experts in files. MLX stacks each projection; transformers fuses gate and up, or saves experts singly."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

_STORED = re.compile(
    r"(.*\.experts)\.(?:(gate_up_proj|down_proj)|(\d+)\.(gate_proj|up_proj|down_proj)\.weight)"
)


@dataclass(frozen=True)
class Stack:
    """The stored tensors that hold one projection of all the experts."""

    names: tuple[str, ...]
    half: int | None = None
    """Which half of a fused tensor to take."""

    def assemble(
        self, take: Callable[[str], mx.array], shape: tuple[int, ...]
    ) -> tuple[list[mx.array], mx.array]:
        """The tensors as the files have them, and as (experts, outputs, inputs)."""
        stored = list(map(take, self.names))
        stack = stored[0] if stored[0].ndim == 3 else mx.stack(stored)
        if stack.shape[2] != shape[2]:  # Qwen3-VL's checkpoints have the inputs first.
            stack = stack.swapaxes(1, 2)
        return stored, mx.contiguous(stack if self.half is None else mx.split(stack, 2, axis=1)[self.half])


def take_stacks(stored: dict[str, str], has_module: Callable[[str], object]) -> dict[str, Stack]:
    """The stacks by tree name. Their tensors are removed from `stored`, a map of tree to file names."""
    stacks, singles = dict[str, Stack](), defaultdict[str, dict[int, str]](dict)
    for found in filter(None, map(_STORED.fullmatch, list(stored))):
        owner, fused, number, projection = found.groups()
        homes = f"{owner}.switch_glu", owner.removesuffix("experts") + "switch_mlp"
        if (home := next(filter(has_module, homes), None)) is None:
            continue
        name = stored.pop(found.string)
        if fused == "gate_up_proj":
            for half, part in enumerate(("gate", "up")):
                stacks[f"{home}.{part}_proj.weight"] = Stack((name,), half)
        else:
            singles[f"{home}.{fused or projection}.weight"][int(number or 0)] = name
    return stacks | {ours: Stack(tuple(own[n] for n in sorted(own))) for ours, own in singles.items()}


def fused(home: str, gate: mx.array, up: mx.array, down: mx.array) -> dict[str, mx.array]:
    """The experts at `home` as transformers 5 has them."""
    owner = home.removesuffix(".switch_glu").replace(".switch_mlp", ".experts")
    return {f"{owner}.gate_up_proj": mx.concatenate([gate, up], axis=1), f"{owner}.down_proj": down}
