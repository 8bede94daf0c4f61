"""The public functions. Each imports what it needs when it is called, so that `--help` starts at once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from mlx_stable.core import clock, config
from mlx_stable.core.errors import InputError
from mlx_stable.core.options import EvalOptions, StrPath, TrainOptions
from mlx_stable.core.results import EvalResult, TrainResult

if TYPE_CHECKING:
    from mlx_stable.session.loaded_model import LoadedModel

_Keywords = ParamSpec("_Keywords")
_Result = TypeVar("_Result")


def _takes(
    keywords: Callable[_Keywords, Any],
) -> Callable[[Callable[..., _Result]], Callable[_Keywords, _Result]]:
    """Give a function the signature of a dataclass, for type checkers, editors and `help`."""

    def decorate(function: Any) -> Any:
        returns = inspect.signature(function).return_annotation
        function.__signature__ = inspect.signature(keywords).replace(return_annotation=returns)
        return function

    return decorate


@dataclass(frozen=True, kw_only=True)
class _TrainKeywords(TrainOptions):
    config: StrPath | None = None
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = ()


@dataclass(frozen=True, kw_only=True)
class _EvalKeywords(EvalOptions):
    config: StrPath | None = None
    output_path: StrPath | None = None


@_takes(_TrainKeywords)
def train(*, callbacks: Any = (), **options: Any) -> TrainResult:
    """Train an adapter. Takes the flags of `mlx-stable lora` as keywords, and returns what `--json` prints.

    `dataset` may also be a `datasets.Dataset` or a list of dicts. Each callback gets every line of
    metrics.jsonl as it is written.
    """
    started = clock.now()  # The imports count towards --time-limit.
    from mlx_stable.reporting.run_log import train_and_assess

    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions.")
    return train_and_assess(config.gather(options, config.names_in(TrainOptions)), callbacks, started=started)


@_takes(_EvalKeywords)
def evaluate(*, output_path: Any = None, **options: Any) -> EvalResult:
    """Score a model and its adapter. Takes the flags of `mlx-stable eval`, and returns what `--json` prints.

    The predictions and the report go to `output_path`, by default eval/ in the adapter's folder.
    """
    from mlx_stable.adapters.inherit import as_change_to_its_base
    from mlx_stable.evaluation.evaluate import score_model
    from mlx_stable.reporting import evaluation
    from mlx_stable.session.session import Session

    # A config file's output_path is the run's folder, so only the keyword counts.
    given = as_change_to_its_base(config.gather(options, config.names_in(EvalOptions)))
    config.Options(**given).require_allowed("eval")
    adapter = Path(given.get("adapter_path", ".")).expanduser()
    adapter = adapter if adapter.exists() else Path()  # An adapter from the Hub has no folder of the user's.
    chosen = config.gather({"output_path": output_path}, ["output_path"]).get("output_path")
    folder = Path(chosen or (adapter.parent if adapter.is_file() else adapter) / "eval").expanduser()
    evaluation.require_free(folder)
    session = Session.as_trained(given, truncates=True)
    return evaluation.publish(*score_model(session), session.options, folder)


def load_model(path: StrPath, dtype: str = "auto", adapter_path: StrPath | None = None) -> LoadedModel:
    """Load a model, and optionally an adapter. `path` may be an adapter itself, which names its model."""
    from mlx_stable.session.loaded_model import LoadedModel

    return LoadedModel(path, dtype, adapter_path)
