"""Defaults that depend on what is trained. They give way to any option that the user sets."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from mlx_stable import console
from mlx_stable.config import Options, flag
from mlx_stable.models.base import Model
from mlx_stable.tasks.base import Task
from mlx_stable.training import freezing

_OF_FULL_FINE_TUNING: dict[str, Any] = {
    "learning_rate": 1e-5,
    "save_every": 500,
    "save_minutes": 30.0,
    "keep_checkpoints": 1,
}


def with_defaults(options: Options, task: Task, family: type[Model], settled: Collection[str]) -> Options:
    defaults = task.defaults if options.objective == "sft" else {}
    if options.full_fine_tuning:
        defaults = _OF_FULL_FINE_TUNING
    taken = {*settled, *(["epochs"] if "steps" in settled else [])}
    may_reach_images = options.train_vision or options.train_projector or options.adapter_path
    if may_reach_images or freezing.family_obstacle(family):
        taken.add("freeze_image_tokens")
    if chosen := {name: value for name, value in defaults.items() if name not in taken}:
        listed = " ".join(
            flag(name) if value is True else f"{flag(name)} {value:g}" for name, value in chosen.items()
        )
        console.note(f"For this kind of training, the defaults are {listed}.")
    return replace(options, **chosen)
