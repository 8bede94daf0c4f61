"""--freeze-image-tokens: which runs may use it, what it saves, and whether its adapter holds up."""

import math
from dataclasses import replace

import numpy as np

from mlx_stable.adapters.base import Trainable
from mlx_stable.adapters.lora import linear_weights
from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.core.options import TrainingOptions
from mlx_stable.core.wording import plural
from mlx_stable.memory.plan import Strategy
from mlx_stable.models.base import Model
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.prefixes import PrefixSource
from mlx_stable.training.objectives.base import Objective
from mlx_stable.training.scorer import mean_metrics

FLAG = "--freeze-image-tokens"
WORTH_MENTIONING = 0.8
_RATIO, _MARGIN = 1.2, 0.05
"""The ordinary loss disagrees with the frozen loss if it is higher by both this ratio and this margin."""


def can_freeze(family: type[Model]) -> bool:
    return not (family.is_fallback or family.two_way_prompt)


def obstacle(adapter: Trainable, rows: np.ndarray) -> str | None:
    """Why these rows or this adapter rule out frozen image tokens, if they do."""
    if not rows["images"].any():
        return "these rows have no images"
    if adapter.reaches_images:
        return "this adapter trains the vision tower or the projector, which only image tokens reach"
    if not rows["prefix"].any():
        return "every row has an answer to learn before its last image"
    return None


def frozen_updates(options: TrainingOptions, total: int) -> int:
    """How many updates freeze image tokens. The rest are --unfrozen-finish's."""
    if not options.freeze_image_tokens:
        return 0
    finish = options.unfrozen_finish or 0
    if (ordinary := math.ceil(finish * total) if finish < 1 else int(finish)) >= total:
        raise InputError(
            f"--unfrozen-finish {finish:g} leaves none of the run's {plural(total, 'update')} "
            f"frozen. Lower it, or leave out {FLAG}."
        )
    return total - ordinary


def work_left(adapter: Trainable, loader: Loader) -> float | None:
    """The share of the decoder's arithmetic that a frozen update does, once its prefixes are cached."""
    model, rows = adapter.model, loader.split.stats.rows
    if not can_freeze(type(model)) or obstacle(adapter, rows):
        return None
    frozen = rows[rows["prefix"] > 0]
    tower = model.tower_work(loader.split.tokenize(int(frozen["index"][0])).images[0].plan)
    # An image's cross-attention keys and values, costed in tokens. Needing no input gradient halves that.
    an_image = sum(
        model.cross_attended_tokens(layer, 1, tower) * linear_weights(layer.cross_attn.k_proj)
        for layer in model.layers
        if "cross_attn" in layer
    ) / linear_weights(*model.layers)
    saved = frozen["prefix"].sum() + an_image * frozen["images"].sum()
    return float(1 - saved / (rows["tokens"].sum() + an_image * rows["images"].sum()))


def describe(share: float | None, strategy: Strategy, frozen: int, total: int) -> str:
    """The sentence about frozen image tokens that follows the memory plan."""
    if share is None or (not frozen and share > WORTH_MENTIONING):
        return ""
    if not frozen:
        return f" {FLAG} would leave about {share:.0%} of the decoder's work."
    finish = f", until the last {plural(total - frozen, 'update')}" if frozen < total else ""
    return (
        f" Image tokens are frozen, which leaves about {share:.0%} of the decoder's work, "
        f"{plural(strategy.frozen_rows_at_once, 'row')} at a time{finish}."
    )


def remark_on_rows(rows: np.ndarray) -> None:
    if count := int((rows["image_is_last"] & (rows["prefix"] > 0)).sum()):
        message = (
            f"The image comes after the question in {plural(count, 'row')}, so the question is "
            "frozen too, and only the answer's tokens are trained through. Put the image first to avoid that."
        )
        events.warn(message, "image_last", rows=count)
    if count := int(((rows["images"] > 0) & (rows["prefix"] == 0)).sum()):
        message = f"An answer comes before the last image in {plural(count, 'row')}. Those are not frozen."
        events.note(message, "not_frozen", rows=count)


def compare(objective: Objective, loader: Loader, prefixes: PrefixSource, most_rows: int) -> None:
    """Score the installed adapter as it was trained, and as every other tool will run it."""
    stats = loader.split.stats
    if not (rows := stats.part(stats.rows["prefix"] > 0).spread(most_rows)):
        return
    ordinary = mean_metrics(objective, loader, rows, "Scoring on all tokens")["loss"]
    frozen = mean_metrics(objective, replace(loader, prefixes=prefixes), rows, "Scoring as trained")["loss"]
    figures = [f"{loss:.4f}" if loss is not None else "not finite" for loss in (ordinary, frozen)]
    message = (
        f"On {plural(len(rows), 'row')}, the adapter's loss is {figures[0]} on all tokens, as other "
        f"tools run it, and {figures[1]} with image tokens frozen."
    )
    details = {"loss": ordinary, "frozen_loss": frozen}
    if ordinary is None or (frozen is not None and ordinary > max(_RATIO * frozen, frozen + _MARGIN)):
        fix = f"These disagree. Train again without {FLAG}, or try --unfrozen-finish 0.2."
        events.warn(f"{message} {fix}", "frozen_disagrees", **details)
    else:
        events.note(message, "frozen_agrees", **details)
