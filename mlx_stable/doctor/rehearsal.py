"""Real updates and answers on a made-up model, with each fast path against its plain twin."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mlx_stable.core import events, ownership
from mlx_stable.core.config import Options
from mlx_stable.core.ranks import ProcessGroup
from mlx_stable.doctor.made_up_model import write_made_up_model
from mlx_stable.doctor.numerics import TOLERANCES
from mlx_stable.models import fast_paths
from mlx_stable.models.precision import on_cpu, resolve_dtype
from mlx_stable.session.answering import Request
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.trainer import Trainer

Figures = dict[str, float]

_UPDATES = 2
_COLOURS = {"R": (200, 40, 40), "B": (40, 40, 200)}
_RUNS: list[dict[str, Any]] = [
    {
        "answer_column": "chosen",
        "ignore_columns": "rejected",
        "prompt": "Which colour does this picture have?",
    },
    # One-letter answers after frozen image tokens leave attention only a few queries.
    {"objective": "dpo", "freeze_image_tokens": True, "prompt": "?"},
]


def rehearse() -> Iterator[dict[str, Any]]:
    """A check for each fast path. The path runs alone, so that a failure names its cause."""
    names = [name for name in fast_paths.NAMES if name != "compile" or not on_cpu()]
    with ownership.scratch_folder(Path(tempfile.gettempdir())) as scratch:
        write_made_up_model(scratch / "model")
        plain = _outcome(scratch, [])
        cases = {f"with {fast_paths.NAMES[name]}": [name] for name in names} | {"with every fast path": names}
        yield _check("with no fast path", plain, plain)
        for title, paths in events.track(cases.items(), "Training a made-up model"):
            yield _check(title, _outcome(scratch, paths), plain)


def _check(title: str, found: Figures | str, plain: Figures | str) -> dict[str, Any]:
    check = {"name": f"updates and answers {title}", "passed": False}
    if isinstance(found, str) or isinstance(plain, str):
        return check | {"detail": found if isinstance(found, str) else "there is no twin to compare with"}
    # In half precision a near tie can change an answer, so compare only the figures that both have.
    shared = found.keys() & plain.keys()
    if not any("answer" in name for name in shared):
        return check | {"detail": "no answer equals the plain twin's"}
    error = max(abs(found[name] / plain[name] - 1) for name in shared)
    detail = "finite" if found is plain else f"{error:.1e} from the plain twin"
    return check | {"passed": error <= 3 * TOLERANCES[resolve_dtype("auto")], "detail": detail}


def _outcome(scratch: Path, paths: list[str]) -> Figures | str:
    """The figures of every run with only these fast paths on, or a description of the failure."""
    try:
        with fast_paths.pinned(off=fast_paths.NAMES.keys() - paths), events.listening(alone=True):
            figures = {
                f"run {number}, {name}": figure
                for number, options in enumerate(_RUNS)
                for name, figure in _figures(scratch, options)
            }
            unused = set(paths) - fast_paths.taken()
    except (RuntimeError, ValueError) as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if unused:
        return f"{fast_paths.NAMES[unused.pop()]} never ran"
    return figures if np.isfinite(list(figures.values())).all() else "not finite"


def _figures(scratch: Path, options: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Each update's loss and gradient norm, and then the probabilities of the answers."""
    rows = [
        {"image": Image.new("RGB", (32, 24), colour), "chosen": name, "rejected": "G"}
        for name, colour in _COLOURS.items()
    ]
    settings = Options(
        model_path=scratch / "model",
        dataset=rows,
        cache_dir=scratch,
        no_feature_cache=True,
        steps=_UPDATES,
        compile="off" if on_cpu() else "on",
        workers=0,
        **options,
    )
    trainer = Trainer(Run(settings, group=ProcessGroup(alone=True)))
    with trainer.memory.in_force(), closing(trainer.updates()) as updates:
        for step, update in enumerate(islice(updates, _UPDATES)):
            metrics = trainer.train_step(update)
            for name in ("loss", "grad_norm"):
                yield f"{name} {step}", metrics[name] if metrics else np.nan
        for answer in trainer.session.answer(trainer.loader.split, [0, 1], Request(3, list(_COLOURS))):
            yield f"label {answer.index}", answer.probabilities.get("R", np.nan)
            yield f"answer {answer.index}: {answer.token_ids}", answer.log_probability
