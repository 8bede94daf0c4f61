"""Plans the batch for the longest rows, before step 1. On a Mac, running out means swapping or a reboot."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import psutil

from mlx_stable import console
from mlx_stable.adapters.lora import Adapter
from mlx_stable.config import Options
from mlx_stable.errors import InputError
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing.sampler import Sampler
from mlx_stable.processing.stats import DatasetStats
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.training.distributed import ProcessGroup
from mlx_stable.training.memory.backward import Backward
from mlx_stable.training.memory.compiling import repays_compiling, should_compile
from mlx_stable.training.memory.cost import StepCost
from mlx_stable.training.objectives.base import Objective

LARGEST_AUTOMATIC_BATCH = 32
"""Past this a laptop's GPU is already full, and a larger batch only means fewer updates."""
_SAFE_FRACTION = 0.85


@dataclass(frozen=True)
class Plan:
    batch_size: int
    rows_at_once: int
    """On each rank."""
    gradient_checkpointing: bool
    estimated_bytes: int
    budget_bytes: int

    def backward(
        self,
        compile: str,
        objective: Objective,
        adapter: Adapter,
        stats: DatasetStats,
        sampler: Sampler,
        steps: int,
    ) -> Backward:
        is_worthwhile = repays_compiling(stats.rows, sampler, steps)
        compiled = should_compile(compile, objective.model, adapter.spec, is_worthwhile)
        return Backward(objective, adapter, self.gradient_checkpointing, compiled)

    def to_json(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "gradient_checkpointing": self.gradient_checkpointing}

    def describe(self) -> str:
        how = " with gradient checkpointing" if self.gradient_checkpointing else ""
        return f"Plan: batches of {self.batch_size}{how}, in up to {console.gigabytes(self.estimated_bytes)}."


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


def make_plan(
    options: Options, objective: Objective, adapter: Adapter, data: ValidatedData, group: ProcessGroup
) -> Plan:
    model, room, rows = objective.model, budget(options), len(data.splits["train"].stats.rows)
    cost, one_row_at_a_time = StepCost.of_worst_rows(objective, adapter, data), not model.batches_rows
    if options.gradient_checkpointing:
        model.require("--gradient-checkpointing")
    can_recompute = "--gradient-checkpointing" not in model.unsupported
    ways = [True] if options.gradient_checkpointing else [False, True][: 1 + can_recompute]

    def needed(batch_size: int, gradient_checkpointing: bool) -> int:
        return cost.peak_bytes(
            1 if one_row_at_a_time else -(-batch_size // group.size), gradient_checkpointing
        )

    def largest(limit: int, gradient_checkpointing: bool) -> int:
        return next((size for size in range(limit, 0, -1) if needed(size, gradient_checkpointing) <= room), 0)

    def planned(batch_size: int, gradient_checkpointing: bool) -> Plan:
        at_once = 1 if one_row_at_a_time else -(-batch_size // group.size)
        return Plan(
            batch_size,
            at_once,
            gradient_checkpointing,
            needed(min(batch_size, rows), gradient_checkpointing),
            room,
        )

    if options.batch_size == "auto":
        # Recomputation costs half as much work again, which a larger batch does not win back.
        for gradient_checkpointing in ways:
            if size := min(group.gather(largest(min(LARGEST_AUTOMATIC_BATCH, rows), gradient_checkpointing))):
                return planned(size, gradient_checkpointing)
        wanted = 1
    elif needed(wanted := min(options.batch_size, rows), ways[0]) <= room:
        return planned(options.batch_size, ways[0])

    checkpointing = " --gradient-checkpointing" if can_recompute else ""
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
