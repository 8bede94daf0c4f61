"""How checkpoints store experts. MLX stacks each projection; transformers fuses two, or has one for each."""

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
    """Where one projection of all the experts is."""

    names: tuple[str, ...]
    half: int | None = None
    """Of a fused tensor."""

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
    """By the tree's names. What they are made of is removed from `stored`, which maps ours to the files'."""
    stacks, singles = dict[str, Stack](), defaultdict[str, dict[int, str]](dict)
    for found in filter(None, map(_STORED.fullmatch, list(stored))):
        owner, fused, number, projection = found.groups()
        homes = f"{owner}.switch_glu", owner.removesuffix("experts") + "switch_mlp"
        if (home := next(filter(has_module, homes), None)) is None:
            continue
        name = stored.pop(found.string)
        if fused == "gate_up_proj":
            stacks |= {
                f"{home}.{part}_proj.weight": Stack((name,), n) for n, part in enumerate(("gate", "up"))
            }
        else:
            singles[f"{home}.{fused or projection}.weight"][int(number or 0)] = name
    return stacks | {ours: Stack(tuple(own[n] for n in sorted(own))) for ours, own in singles.items()}


def fused(home: str, gate: mx.array, up: mx.array, down: mx.array) -> dict[str, mx.array]:
    """The experts at `home` as transformers 5 has them."""
    owner = home.removesuffix(".switch_glu").replace(".switch_mlp", ".experts")
    return {f"{owner}.gate_up_proj": mx.concatenate([gate, up], axis=1), f"{owner}.down_proj": down}
