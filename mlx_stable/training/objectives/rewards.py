"""What a sampled answer earns: built-in rewards, and users' functions with TRL's signature."""

import asyncio
import inspect
import math
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from mlx_stable import tasks
from mlx_stable.core.errors import InputError
from mlx_stable.core.options import RewardOptions, split_columns, split_names
from mlx_stable.core.wording import did_you_mean, excerpt, plural
from mlx_stable.data import columns
from mlx_stable.data.values import with_real_numbers
from mlx_stable.processing.answer_key import fit_task, rows_without_answers
from mlx_stable.processing.split import Split
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.tasks import text_scores
from mlx_stable.tasks.base import Answer

Reward = Callable[[Split, Sequence[Answer], int], Sequence[float | None]]
"""Scores one row's answers, at a position in the run. None means that the reward does not apply."""

_BUILT_IN = ("task", *tasks.TASKS, "exact_match", "format")


class Rewards:
    def __init__(self, options: RewardOptions, data: ValidatedData) -> None:
        names = [name.strip() for name in split_columns(options.reward)] or ["task"]
        if len(set(names)) < len(names):
            raise InputError(
                "--reward names one reward twice. Give it once, and weigh it with --reward-weights."
            )
        self.functions = {name: _of_user(name) if ":" in name else _built_in(name, data) for name in names}
        self.weights = _weights(options, len(names))

    def __call__(self, split: Split, answers: Sequence[Answer], position: int) -> np.ndarray:
        """Each answer's weighted sum of rewards. As in TRL, an answer to which none applies gets NaN."""
        found = np.array([reward(split, answers, position) for reward in self.functions.values()], float).T
        return np.where(np.isnan(found).all(1), np.nan, np.nansum(found * self.weights, 1))


def _weights(options: RewardOptions, count: int) -> list[float]:
    try:
        words = [word.strip("[]") for word in split_names(options.reward_weights)]
        weights = list(map(float, words)) or [1.0] * count
    except ValueError:
        weights = []
    if len(weights) != count or not all(map(math.isfinite, weights)):
        raise InputError(
            f"--reward-weights is {excerpt(options.reward_weights)}. "
            f"Give {plural(count, 'number')}, one for each --reward, with commas."
        )
    return weights


def _built_in(name: str, data: ValidatedData) -> Reward:
    if name not in _BUILT_IN:
        hint = did_you_mean(name, _BUILT_IN) or f" Give FILE.py:FUNCTION, or one of {', '.join(_BUILT_IN)}."
        raise InputError(f"There is no reward {excerpt(name)}.{hint}")
    task = fit_task(data.splits["train"], name, is_training=False) if name in tasks.TASKS else data.task
    if name == "format":
        return lambda split, answers, _: [
            one.token_ids[-1] in split.require_tokenizer().stop_ids and task.is_well_formed(one)
            for one in answers
        ]
    for split in data.splits.values():
        if lacking := rows_without_answers(split):
            fix = "Add one, or give --reward FILE.py:FUNCTION."
            cause = f"the row has no answer, which the reward {name!r} needs. {fix}"
            raise InputError(str(split.examples.problem(lacking[0], cause)))
    if name == "exact_match":
        return lambda _, answers, __: [
            text_scores.matches(one.answer, *one.right_answers, key=task.key) for one in answers
        ]
    return lambda _, answers, __: list(map(task.reward, answers))


def _of_user(name: str) -> Reward:
    function = _load(name)

    def reward(split: Split, answers: Sequence[Answer], position: int) -> list[float | None]:
        def failure(cause: str) -> InputError:
            return InputError(str(split.examples.problem(answers[0].index, f"the reward {name} {cause}")))

        try:
            result = function(**_arguments(split, answers, position))
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except (Exception, SystemExit) as error:
            raise failure(f"raised {_describe(error)}. Mend it.") from error
        try:
            values = [None if value is None else float(value) for value in result]
        except (TypeError, ValueError):
            raise failure(f"returned {excerpt(result)}. Return a list of numbers.") from None
        if len(values) != len(answers):
            counts = f"{plural(len(values), 'value')} for {plural(len(answers), 'answer')}"
            raise failure(f"returned {counts}. Return one for each of `completions`.")
        if bad := [value for value in values if value is not None and not math.isfinite(value)]:
            raise failure(f"returned {bad[0]}. Return a finite number, or None where it does not apply.")
        return values

    return reward


def _load(name: str) -> Callable[..., Any]:
    file, _, attribute = name.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"--reward names {file}, which is not a file. Check the path.")
    sys.path.insert(0, str(path.parent))  # The file may import its neighbours, as a script would.
    try:
        names = runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        raise InputError(f"Loading {file} raised {_describe(error)}. Mend it.") from error
    finally:
        sys.path.remove(str(path.parent))
    if not callable(function := names.get(attribute)):
        hint = did_you_mean(attribute, names) or " Check its name."
        raise InputError(f"{file} has no function {excerpt(attribute)}.{hint}")
    return function


def _describe(error: BaseException) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_in_users_code = last.filename != __file__ and not isinstance(error, SyntaxError)
    place = f" at {last.filename}:{last.lineno}" if is_in_users_code else ""
    return f"{type(error).__name__} ({error}){place}"


def _arguments(split: Split, answers: Sequence[Answer], position: int) -> dict[str, Any]:
    """A reward function's arguments. As in TRL, a chat row gives chats, and any other row gives strings."""
    index, count = answers[0].index, len(answers)
    row = split.examples.table[index]
    values = {str(name): with_real_numbers(value) for name, value in row.values.items()}
    is_chat = any(
        columns.canonical(name) in (*columns.CHAT, "prompt") and isinstance(value, list)
        for name, value in values.items()
    )
    turns = [{"role": turn.role, "content": turn.text} for turn in split.examples[index].turns[:-1]]
    repeated = {name: [v] * count for name, v in values.items() if name not in ("prompt", "completion")}
    return repeated | {
        "prompts": [turns if is_chat else one.question for one in answers],
        "completions": [
            [{"role": "assistant", "content": one.answer}] if is_chat else one.answer for one in answers
        ],
        "completion_ids": [list(one.token_ids) for one in answers],
        "trainer_state": SimpleNamespace(global_step=position),
    }
