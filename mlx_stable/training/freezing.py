"""--freeze-image-tokens: which runs may use it, what it saves, and whether its adapter holds up."""

import math
from dataclasses import replace

import numpy as np

from mlx_stable import console
from mlx_stable.adapters import targets
from mlx_stable.adapters.lora import LoraSpec, linear_weights
from mlx_stable.errors import InputError
from mlx_stable.models.base import Model
from mlx_stable.options import TrainingOptions
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.prefixes import PrefixSource
from mlx_stable.training.callbacks import Log
from mlx_stable.training.memory.plan import Strategy
from mlx_stable.training.scorer import Scorer

FLAG = "--freeze-image-tokens"
WORTH_MENTIONING = 0.8
_RATIO, _MARGIN = 1.2, 0.05
"""The two losses disagree when the ordinary one is higher by both."""


def family_obstacle(family: type[Model]) -> str | None:
    if FLAG in family.unsupported:
        return "it needs a model of a family in docs/models.md"
    if family.two_way_prompt:
        return "in this model an image's tokens also read the prompt after them, so they are not constants"
    return None


def obstacle(model: Model, spec: LoraSpec, rows: np.ndarray) -> str | None:
    """Why this run cannot freeze image tokens, if it cannot."""
    if not rows["images"].any():
        return "these rows have no images"
    if cause := family_obstacle(type(model)):
        return cause
    if targets.reaches_images(model, spec):
        return "this adapter trains the vision tower or the projector, which only image tokens reach"
    if not rows["prefix"].any():
        return "every row has an answer to learn before its last image"
    return None


def require_possible(model: Model, spec: LoraSpec, rows: np.ndarray) -> None:
    if cause := obstacle(model, spec, rows):
        raise InputError(f"{FLAG} cannot be used: {cause}. Leave it out.")


def frozen_updates(options: TrainingOptions, total: int) -> int:
    """How many updates come before the ordinary ones of the finish."""
    if not options.freeze_image_tokens:
        return 0
    finish = options.unfrozen_finish or 0
    if (ordinary := math.ceil(finish * total) if finish < 1 else int(finish)) >= total:
        raise InputError(
            f"--unfrozen-finish {finish:g} leaves none of the run's {console.plural(total, 'update')} "
            f"frozen. Lower it, or leave out {FLAG}."
        )
    return total - ordinary


def work_left(model: Model, spec: LoraSpec, loader: Loader) -> float | None:
    """The share of the decoder's arithmetic that a frozen update does, once its prefixes are cached."""
    rows = loader.split.stats.rows
    if obstacle(model, spec, rows):
        return None
    frozen = rows[rows["prefix"] > 0]
    tower = model.tower_work(loader.split.tokenize(int(frozen["index"][0])).images[0].plan)
    # Cross-attention's keys and values, in tokens. They need no gradient for their input, which halves them.
    an_image = sum(
        model.cross_attended_tokens(layer, 1, tower) * linear_weights(layer.cross_attn.k_proj)
        for layer in model.layers
        if "cross_attn" in layer
    ) / linear_weights(*model.layers)
    saved = frozen["prefix"].sum() + an_image * frozen["images"].sum()
    return float(1 - saved / (rows["tokens"].sum() + an_image * rows["images"].sum()))


def describe(share: float | None, strategy: Strategy, frozen: int, total: int) -> str:
    """What follows the plan on its line."""
    if share is None or (not frozen and share > WORTH_MENTIONING):
        return ""
    if not frozen:
        return f" {FLAG} would leave about {share:.0%} of the decoder's work."
    finish = f", until the last {console.plural(total - frozen, 'update')}" if frozen < total else ""
    return (
        f" Image tokens are frozen, which leaves about {share:.0%} of the decoder's work, "
        f"{console.plural(strategy.frozen_rows_at_once, 'row')} at a time{finish}."
    )


def remark_on_rows(rows: np.ndarray, log: Log) -> None:
    if count := int((rows["image_is_last"] & (rows["prefix"] > 0)).sum()):
        message = (
            f"The image comes after the question in {console.plural(count, 'row')}, so the question is "
            "frozen too, and only the answer's tokens are trained through. Put the image first to avoid that."
        )
        log.warn("image_last", message, rows=count)
    if count := int(((rows["images"] > 0) & (rows["prefix"] == 0)).sum()):
        message = (
            f"An answer comes before the last image in {console.plural(count, 'row')}. Those are not frozen."
        )
        log.note("not_frozen", message, rows=count)


def compare(scorer: Scorer, prefixes: PrefixSource, most_rows: int, log: Log) -> None:
    """Score the installed adapter as it was trained, and as every other tool will run it."""
    stats = scorer.loader.split.stats
    if not (rows := stats.part(stats.rows["prefix"] > 0).spread(most_rows)):
        return
    ordinary = scorer(rows, "Scoring on all tokens")["loss"]
    frozen = replace(scorer, loader=replace(scorer.loader, prefixes=prefixes))(rows, "Scoring as trained")[
        "loss"
    ]
    figures = [f"{loss:.4f}" if loss is not None else "not finite" for loss in (ordinary, frozen)]
    message = (
        f"On {console.plural(len(rows), 'row')}, the adapter's loss is {figures[0]} on all tokens, as other "
        f"tools run it, and {figures[1]} with image tokens frozen."
    )
    details = {"loss": ordinary, "frozen_loss": frozen}
    if ordinary is None or (frozen is not None and ordinary > max(_RATIO * frozen, frozen + _MARGIN)):
        fix = f"These disagree. Train again without {FLAG}, or try --unfrozen-finish 0.2."
        log.warn("frozen_disagrees", f"{message} {fix}", **details)
    else:
        log.note("frozen_agrees", message, **details)
