"""What each technique is worth, by adding them one at a time to a naive twin of the step."""

import argparse
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import AdamW, clip_grad_norm
from PIL import Image
from transformers import Idefics3ImageProcessorPil

from mlx_stable.core.config import Options
from mlx_stable.data import images
from mlx_stable.models import ops
from mlx_stable.models.base import Model
from mlx_stable.models.decoder import Inputs
from mlx_stable.probe import device, flops, timing
from mlx_stable.processing import pixels
from mlx_stable.training import backward
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.trainer import Trainer
from mlx_stable.training.update import Update

APART, TOGETHER = [0, 4, 8, 12], [0, 1, 2, 3]
"""Rows on four images, and rows on one."""


def race(actions: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each action's least time, after a warm-up. They take turns, so that a slow minute hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(rounds + 1):
        for name, action in actions.items():
            started = time.perf_counter()
            action()
            times[name].append(time.perf_counter() - started)
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def fastest(action: Callable[[], Any], rounds: int = 5) -> float:
    return race({"": action}, rounds)[""]


def hand_written_norm(self: nn.RMSNorm, x: mx.array) -> mx.array:
    return x * mx.rsqrt(mx.square(x).mean(axis=-1, keepdims=True) + self.eps) * self.weight


HIDDEN_STATES = Model.hidden_states


def whole_last_layer(self: Model, inputs: Inputs, only: mx.array, *_: Any) -> mx.array:
    return HIDDEN_STATES(self, inputs)[only]


def whole_logits(self: Model, inputs: Inputs, only: mx.array, *_: Any) -> mx.array:
    logits = self.project(HIDDEN_STATES(self, inputs))
    return (logits - mx.logsumexp(logits, axis=-1, keepdims=True))[only]


def pick_targets(_: Model, log_probs: mx.array, targets: mx.array) -> mx.array:
    return log_probs[mx.arange(len(targets)), targets]


def patched(action: Callable[[], Any], *changes: tuple[Any, str, Any]) -> Callable[[], None]:
    def run() -> None:
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(patch.object(*change))
            action()

    return run


def stepping(trainer: Trainer, rows: list[int]) -> Callable[[], Any]:
    trainer.memory.load_decoder()
    update = timing.ResidentUpdate(rows, [trainer.loader.fetch(rows)], trainer.loader)
    return partial(trainer.step, trainer.state, update)


def ladder(trainer: Trainer) -> Iterator[list[str]]:
    placed, recipe = trainer.loader.split.tokenize(0).images[0], trainer.loader.split.tokenizer.recipe
    content = images.read_bytes(placed.image.source)
    picture = images.decode(content, "")
    processor = Idefics3ImageProcessorPil.from_pretrained(trainer.session.folder.path)
    tiles, step = pixels.preprocess(picture, placed.plan, recipe), stepping(trainer, APART)
    plain_exp, padded = (
        (ops, "has_slow_exp", lambda _: False),
        (trainer.step.backwards["plain"], "pack", False),
    )
    naive = [padded, (Model, "hidden_states", whole_logits), (backward, "target_log_probs", pick_targets)]

    def tower() -> None:
        mx.eval(trainer.model.encode_image(tiles, placed.plan))

    for_an_image = {
        "processor": lambda: processor([Image.fromarray(images.decode(content, ""))]),
        "mlx": lambda: mx.eval(pixels.preprocess(images.decode(content, ""), placed.plan, recipe)),
        "plain tower": patched(tower, plain_exp),
        "tower": tower,
    }
    for_a_batch = {
        "naive": patched(step, *naive, plain_exp, (nn.RMSNorm, "__call__", hand_written_norm)),
        "norm": patched(step, *naive, plain_exp),
        "exp": patched(step, *naive),
        "cache": lambda: trainer.loader.load(APART),
        "logits": patched(step, padded, (Model, "hidden_states", whole_last_layer)),
        "last layer": patched(step, padded),
        "grouped": stepping(trainer, TOGETHER),
    }
    seconds = {name: len(APART) * value for name, value in race(for_an_image, 3).items()}
    seconds |= race(for_a_batch, 6) | {"none": 0}
    for name, stages in {
        "naive twin": ("processor", "plain tower", "naive"),
        "+ `nn.RMSNorm`": ("processor", "plain tower", "norm"),
        "+ `exp` through `power` (Linux CPU only)": ("processor", "tower", "exp"),
        "+ MLX preprocessing": ("mlx", "tower", "exp"),
        "+ feature cache, once it is warm": ("cache", "none", "exp"),
        "+ logits at supervised positions": ("cache", "none", "logits"),
        "+ last layer's MLP at supervised positions": ("cache", "none", "last layer"),
        "+ shared prefixes once, with `--group-by-image`": ("cache", "none", "grouped"),
    }.items():
        cells = [seconds[stage] for stage in stages]
        yield [name, *(f"{value:.2f}" for value in (*cells, sum(cells)))]


def side_measurements(trainer: Trainer) -> Iterator[list[str]]:
    state, batch = trainer.state, trainer.loader.load(APART)
    changes = {
        "`--lora-layers 15`: no backward pass below layer 15": {"lora_layers": 15},
        "`--gradient-checkpointing`": {"gradient_checkpointing": True},
        "`--compile on`, after its first step": {"compile": "on"},
    }
    others = {
        name: stepping(Trainer(Run(replace(trainer.options, **change))), APART)
        for name, change in changes.items()
    }
    seconds = race({"usual": stepping(trainer, APART)} | others, 5)
    usual = seconds.pop("usual")
    products = flops.step_flops(trainer.model, trainer.adapter, batch) / device.matmul_peak(
        trainer.model.precision.compute_dtype
    )
    yield ["the step over its matrix products at peak speed", f"{usual / products:.2f}x"]
    for name, value in seconds.items():
        yield [name, f"{value / usual:.2f}x the step's time"]
    building = fastest(lambda: trainer.step.backwards["plain"](state.weights, batch, 1.0, mx.random.key(0)))
    yield [
        "building the graph, the most that `mx.async_eval` could hide",
        f"{building / usual:.1%} of a step",
    ]

    weights = state.weights
    gradient, plain = mx.random.normal(weights.shape), AdamW(2e-4, bias_correction=True)

    def guarded() -> None:
        totals = trainer.step.empty_totals() | {"gradient": gradient, "count": mx.array(2.0)}
        outcome = trainer.step.optimizer_step(state, Update([], [], trainer.loader), totals)
        state.accept(outcome.commit(), 1.0, False)
        trainer.divergence.require_stable(state.progress, "", False)

    bare = fastest(
        lambda: mx.eval(plain.apply_gradients(clip_grad_norm({"w": gradient}, 1)[0], {"w": weights})), 20
    )
    yield [
        "the guard, over an unguarded AdamW update",
        f"{(fastest(guarded, 20) - bare) / usual:.2%} of a step",
    ]

    placed, buffer = trainer.loader.split.tokenize(0).images[0], io.BytesIO()
    photo = np.array(Image.open(placed.image.source.content).convert("RGB").resize((4032, 3024)), np.int16)
    grainy = np.clip(photo + np.random.default_rng(0).normal(0, 6, photo.shape), 0, 255).astype(np.uint8)
    Image.fromarray(grainy).save(buffer, "JPEG", quality=90)
    reduced, recipe = Image.open(buffer), trainer.loader.split.tokenizer.recipe
    reduced.draft("RGB", (2016, 1512))
    versions = (images.decode(buffer.getvalue(), ""), np.array(reduced))
    full, draft = (pixels.preprocess(version, recipe.plan((3024, 4032)), recipe) for version in versions)
    yield [
        "decoding a 12-megapixel JPEG at half size (not used)",
        f"pixels off by up to {127.5 * float(abs(full - draft).max()):.0f} levels",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with vqa-rad/")
    folder = parser.parse_args().data / "vqa-rad"
    rows = json.loads((folder / "train.json").read_text())
    names = list(dict.fromkeys(row["image_name"] for row in rows))[:4]
    chosen = [row for name in names for row in [row for row in rows if row["image_name"] == name][:4]]
    with tempfile.TemporaryDirectory() as work:
        model = str(common.real_model(Path(work)))
        options = Options(
            model_path=model, dataset=chosen, image_root=str(folder), cache_dir=work, compile="off"
        )
        trainer = Trainer(Run(options))
        common.show(
            ["seconds for 4 VQA-RAD rows", "to pixels", "vision tower", "step", "update"], ladder(trainer)
        )
        common.show(["also measured", ""], side_measurements(trainer))


if __name__ == "__main__":
    main()
