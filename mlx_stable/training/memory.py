"""Plans the batch for the longest rows, before step 1. On a Mac, running out means swapping or a reboot."""

from dataclasses import dataclass

import mlx.core as mx
import psutil

from mlx_stable import console
from mlx_stable.config import Options
from mlx_stable.errors import InputError
from mlx_stable.models.folder import ModelFolder
from mlx_stable.training.cost import StepCost
from mlx_stable.training.ranks import Ranks

LARGEST_AUTOMATIC_BATCH = 32
"""Past this a laptop's GPU is already full, and a larger batch only means fewer updates."""
_SAFE_FRACTION = 0.85


@dataclass(frozen=True)
class Plan:
    batch_size: int
    rows_at_once: int
    """Over all ranks. It is the batch size, unless the model cannot run a batch."""
    recompute: bool
    estimated_bytes: int
    budget_bytes: int


def budget(options: Options) -> int:
    if options.max_memory_gb is not None:
        return int(options.max_memory_gb * 1e9)
    recommended = mx.device_info().get("max_recommended_working_set_size")
    return int(recommended or _SAFE_FRACTION * psutil.virtual_memory().total)


def require_room_for_weights(options: Options, folder: ModelFolder) -> None:
    """A floor, checked before loading: float32 files may halve, and quantizing shrinks them further."""
    stored = sum(file.stat().st_size for file in folder.weight_files)
    is_wide = (folder.config.get("dtype") or folder.config.get("torch_dtype")) == "float32"
    size = stored / (1 + is_wide) * (options.quantize or 16) / 16
    if size > budget(options):
        raise InputError(
            f"The model's weights alone need {console.gigabytes(size)}, and "
            f"{console.gigabytes(budget(options))} of memory is safe to use. "
            "Pass --quantize 4, choose a smaller model, or raise --max-memory-gb."
        )


def plan(options: Options, cost: StepCost, rows: int, ranks: Ranks, one_row_at_a_time: bool = False) -> Plan:
    room, can_recompute = budget(options), cost.model.has_fast_paths
    if options.gradient_checkpointing and not can_recompute:
        raise InputError("--gradient-checkpointing needs a family in docs/models.md. Leave it out.")
    ways = [True] if options.gradient_checkpointing else [False, True][: 1 + can_recompute]

    def needed(batch_size: int, recompute: bool) -> int:
        return cost.peak_bytes(1 if one_row_at_a_time else -(-batch_size // ranks.size), recompute)

    def largest(limit: int, recompute: bool) -> int:
        return next((size for size in range(limit, 0, -1) if needed(size, recompute) <= room), 0)

    def planned(batch_size: int, recompute: bool) -> Plan:
        at_once = ranks.size if one_row_at_a_time else batch_size
        return Plan(batch_size, at_once, recompute, needed(min(batch_size, rows), recompute), room)

    if options.batch_size == "auto":
        # Recomputation costs half as much work again, which a larger batch does not win back.
        for recompute in ways:
            if size := min(ranks.gather(largest(min(LARGEST_AUTOMATIC_BATCH, rows), recompute))):
                return planned(size, recompute)
        wanted = 1
    elif needed(wanted := min(options.batch_size, rows), ways[0]) <= room:
        return planned(options.batch_size, ways[0])

    checkpointing = " --gradient-checkpointing" * can_recompute
    if needed(wanted, ways[-1]) <= room:
        fix = f"Pass{checkpointing}, or --batch-size auto"
    elif size := largest(wanted, ways[-1]):
        accumulation = -(-wanted * options.gradient_accumulation_steps // size)
        fix = f"Pass --batch-size {size} --gradient-accumulation-steps {accumulation}{checkpointing}"
    else:
        fix = (
            f"Even --batch-size 1{checkpointing} is too much. Pass --no-image-splitting, "
            "--max-image-size, --max-seq-length or --quantize 4, or choose a smaller model"
        )
    raise InputError(
        f"A batch of {wanted} of the longest rows ({cost.tokens:,} tokens) needs about "
        f"{console.gigabytes(needed(wanted, ways[0]))} of memory, and {console.gigabytes(room)} is safe "
        f"to use (--max-memory-gb changes that). {fix}."
    )
