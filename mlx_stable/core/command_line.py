"""Options -> the command that gives them."""

import os
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from mlx_stable.core import config
from mlx_stable.core.options import DEFAULT_EPOCHS, TrainOptions, is_path_list

_OF_ONE_CALL = ("auto", "resume", "overwrite")


def words(name: str, value: Any) -> list[str]:
    """One option as a command's arguments. A switch that is off has none, unless it has a --no- form."""
    flag = config.flag(name)
    if isinstance(value, bool):
        return [flag] if value else ["--no-freeze-image-tokens"] if name == "freeze_image_tokens" else []
    if is_path_list(value):
        return [word for one in value for word in words(name, one)]
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def spell(values: Mapping[str, Any]) -> str:
    return shlex.join(word for name, value in values.items() for word in words(name, value))


def of_run(options: config.Options, named: Collection[str]) -> str | None:
    """The `lora` command that makes this run with nothing left to choose. None for data held in memory.

    It has the options that are `named`, and any other whose value is not the default.
    """
    for data in (options.dataset, options.validation_dataset):
        if not (isinstance(data, str | os.PathLike | None) or is_path_list(data)):
            return None
    values = {"model_path": options.model_path}
    for name in config.names_in(TrainOptions):
        value = getattr(options, name)
        # The limit on answers follows from the data, so a run derives the same one again.
        is_changed = value != config.FIELDS[name].default and name != "max_new_tokens"
        if value is not None and name not in _OF_ONE_CALL and (is_changed or name in named):
            values[name] = value
    # A task can have defaults of its own for these two, so they are always spelled out.
    length = {} if options.steps else {"epochs": options.epochs or DEFAULT_EPOCHS}
    flags = values | length | {"learning_rate": options.learning_rate}
    is_bare = not is_path_list(options.dataset) and not str(options.dataset).startswith("-")
    bare = f"{shlex.quote(str(flags.pop('dataset')))} " if is_bare else ""
    return f"mlx-stable lora {bare}{spell(flags)}"
