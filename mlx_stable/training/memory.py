"""Plans the batch for the longest rows, before step 1. On a Mac, running out means swapping or a reboot."""

from dataclasses import dataclass

import mlx.core as mx
import psutil

from mlx_stable import console
from mlx_stable.config import Options
from mlx_stable.errors import InputError
from mlx_stable.training.cost import StepCost

LARGEST_AUTOMATIC_BATCH = 32
"""Past this a laptop's GPU is already full, and a larger batch only means fewer updates."""
_SAFE_FRACTION = 0.85


@dataclass(frozen=True)
class Plan:
    batch_size: int
    recompute: bool
    estimated_bytes: int
    budget_bytes: int


def budget(options: Options) -> int:
    if options.max_memory_gb is not None:
        return int(options.max_memory_gb * 1e9)
    recommended = mx.device_info().get("max_recommended_working_set_size")
    return int(recommended or _SAFE_FRACTION * psutil.virtual_memory().total)


def require_room_for_weights(options: Options, size: int) -> None:
    if size > budget(options):
        raise InputError(
            f"The model's weights alone need {console.gigabytes(size)}, and {console.gigabytes(budget(options))} "
            "of memory is safe to use. Choose a 4-bit or a smaller model, or raise --max-memory-gb."
        )


def plan(options: Options, cost: StepCost, rows: int) -> Plan:
    room = budget(options)
    ways = [True] if options.gradient_checkpointing else [False, True]

    def largest(limit: int, recompute: bool) -> int:
        return next((size for size in range(limit, 0, -1) if cost.peak_bytes(size, recompute) <= room), 0)

    if options.batch_size == "auto":
        # Recomputation costs a third more work, which a larger batch does not win back.
        for recompute in ways:
            if size := largest(min(LARGEST_AUTOMATIC_BATCH, rows), recompute):
                return Plan(size, recompute, cost.peak_bytes(size, recompute), room)
        wanted = 1
    else:
        wanted = min(options.batch_size, rows)
        if (needed := cost.peak_bytes(wanted, ways[0])) <= room:
            return Plan(options.batch_size, ways[0], needed, room)

    if cost.peak_bytes(wanted, True) <= room:
        fix = "Pass --gradient-checkpointing, or --batch-size auto"
    elif size := largest(wanted, True):
        accumulation = -(-wanted * options.gradient_accumulation_steps // size)
        fix = (
            f"Pass --batch-size {size} --gradient-accumulation-steps {accumulation} --gradient-checkpointing"
        )
    else:
        fix = (
            "Even --batch-size 1 with --gradient-checkpointing is too much. Pass --no-image-splitting, "
            "--max-image-size or --max-seq-length, or choose a 4-bit or a smaller model"
        )
    raise InputError(
        f"A batch of {wanted} of the longest rows ({cost.tokens:,} tokens) needs about "
        f"{console.gigabytes(cost.peak_bytes(wanted, ways[0]))} of memory, and {console.gigabytes(room)} is safe "
        f"to use (--max-memory-gb changes that). {fix}."
    )
