"""Defaults that depend on what is trained. They give way to any option that the user sets."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from mlx_stable import console
from mlx_stable.config import Options, flag
from mlx_stable.tasks.base import Task

_OF_FULL_FINE_TUNING: dict[str, Any] = {
    "learning_rate": 1e-5,
    "save_every": 500,
    "save_minutes": 30.0,
    "keep_checkpoints": 1,
}


def with_defaults(options: Options, task: Task, settled: Collection[str]) -> Options:
    defaults = (
        _OF_FULL_FINE_TUNING
        if options.full_fine_tuning
        else task.defaults
        if options.objective == "sft"
        else {}
    )
    taken = {*settled, *(["epochs"] if "steps" in settled else [])}
    if options.train_vision or options.train_projector or options.adapter_path:
        taken.add("freeze_image_tokens")
    if chosen := {name: value for name, value in defaults.items() if name not in taken}:
        listed = " ".join(
            flag(name) if value is True else f"{flag(name)} {value:g}" for name, value in chosen.items()
        )
        console.note(f"For this kind of training, the defaults are {listed}.")
    return replace(options, **chosen)
