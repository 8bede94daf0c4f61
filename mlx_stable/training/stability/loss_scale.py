"""Float16's dynamic loss scale. Without it, small gradients round to zero."""

from mlx_stable.training.checkpointing.state import Progress

INITIAL = 2.0**12
LARGEST = 2.0**20
STEPS_BEFORE_GROWTH = 200


def initial(dtype_name: str) -> float:
    return INITIAL if dtype_name == "float16" else 1.0


def count_good_step(progress: Progress, dtype_name: str) -> None:
    progress.steps_at_this_scale += 1
    if dtype_name == "float16" and progress.steps_at_this_scale >= STEPS_BEFORE_GROWTH:
        progress.loss_scale, progress.steps_at_this_scale = min(2 * progress.loss_scale, LARGEST), 0
