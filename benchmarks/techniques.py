"""What each technique is worth, by adding them one at a time to a naive twin of the step."""

import argparse
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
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

from mlx_stable.config import Options
from mlx_stable.data import images
from mlx_stable.diagnostics import device, timing
from mlx_stable.models import ops
from mlx_stable.models.decoder import Inputs
from mlx_stable.pipeline import pixels
from mlx_stable.training.forward import Forward
from mlx_stable.training.guard import Guard, warn_only
from mlx_stable.training.job import Job
from mlx_stable.training.ranks import Ranks

APART, TOGETHER = [0, 4, 8, 12], [0, 1, 2, 3]
"""Rows on four images, and rows on one."""


def fastest(action: Callable[[], Any], repeats: int = 3) -> float:
    """After one warm-up. The least time is the one with the least of other programs in it."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def hand_written_norm(self: nn.RMSNorm, x: mx.array) -> mx.array:
    return x * mx.rsqrt(mx.square(x).mean(axis=-1, keepdims=True) + self.eps) * self.weight


def whole_logits(self: Forward, inputs: Inputs, *_: Any) -> mx.array:
    logits = self.model.project(self.model.hidden_states(inputs))
    every = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return every[inputs["predictors"], inputs["targets"]]


def whole_last_layer(self: Forward, inputs: Inputs, *_: Any) -> mx.array:
    logits = self.model.project(self.model.hidden_states(inputs)[inputs["predictors"]])
    return -nn.losses.cross_entropy(logits, inputs["targets"])


def step_seconds(job: Job, rows: list[int]) -> float:
    state, batch = job.initial_state(), job.loader.load(rows)
    return fastest(lambda: job.step(state, rows, [batch]))


def ladder(job: Job) -> Iterator[list[str]]:
    placed, recipe = job.loader.split.tokenize(0).images[0], job.bench.tokenizer.recipe
    content = images.read_bytes(placed.image.source)
    picture, processor = (
        images.decode(content, ""),
        Idefics3ImageProcessorPil.from_pretrained(job.bench.folder.path),
    )
    tiles = pixels.preprocess(picture, placed.plan, recipe)
    seconds = {"decode": 4 * fastest(lambda: images.decode(content, ""))}

    def tower() -> float:
        return 4 * fastest(lambda: mx.eval(job.model.encode_image(tiles, placed.plan)), 2)

    def row(name: str, **changed: float) -> list[str]:
        seconds.update(changed)
        cells = [seconds["decode"] + seconds["preprocess"], seconds["tower"], seconds["step"]]
        return [name, *(f"{value:.2f}" for value in (*cells, sum(cells)))]

    job.step.gradients.pack = False
    with ExitStack() as naive:
        naive.enter_context(patch.object(Forward, "log_probs", whole_logits))
        with patch.object(ops, "_slow_exp", lambda _: False):
            with patch.object(nn.RMSNorm, "__call__", hand_written_norm):
                by_processor = 4 * fastest(lambda: processor([Image.fromarray(picture)]))
                yield row("naive twin", preprocess=by_processor, tower=tower(), step=step_seconds(job, APART))
            yield row("+ `nn.RMSNorm`", step=step_seconds(job, APART))
        yield row("+ `exp` through `power` (x86 CPU only)", tower=tower(), step=step_seconds(job, APART))
        ours = 4 * fastest(lambda: mx.eval(pixels.preprocess(picture, placed.plan, recipe)))
        yield row("+ MLX preprocessing", preprocess=ours)
        yield row(
            "+ feature cache, once it is warm",
            decode=fastest(lambda: job.loader.load(APART)),
            preprocess=0,
            tower=0,
        )
        naive.enter_context(patch.object(Forward, "log_probs", whole_last_layer))
        yield row("+ logits at supervised positions", step=step_seconds(job, APART))
    yield row("+ last layer's MLP at supervised positions", step=step_seconds(job, APART))
    job.step.gradients.pack = True
    yield row("+ no padding, and text before the image once", step=step_seconds(job, APART))
    yield row("+ `--group-by-image`", step=step_seconds(job, TOGETHER))


def side_measurements(job: Job) -> Iterator[list[str]]:
    usual, state, batch = step_seconds(job, APART), job.initial_state(), job.loader.load(APART)
    flops = timing._flops(job, batch) / device.matmul_peak(job.model.precision.compute_dtype)
    yield ["the step over its matrix products at peak speed", f"{usual / flops:.2f}x"]
    for name, change in {
        "`--lora-layers 15`: no backward pass below layer 15": {"lora_layers": 15},
        "`--gradient-checkpointing`": {"gradient_checkpointing": True},
        "`--compile on`, after its first step": {"compile": "on"},
    }.items():
        other = Job.prepare(replace(job.options, **change), date.today(), Ranks(1))
        yield [name, f"{step_seconds(other, APART) / usual:.2f}x the step's time"]
    building = fastest(lambda: job.step.batch_totals(state, APART, batch, 0))
    yield [
        "building the graph, the most that `mx.async_eval` could hide",
        f"{building / usual:.1%} of a step",
    ]

    outcome, weights = job.step(state, APART, [batch]), state.parameters.weights
    gradient, plain = mx.random.normal(weights.shape), AdamW(2e-4, bias_correction=True)
    guard = Guard(job, state, warn_only)

    def guarded() -> None:
        parameters, _, applied = job.step.optimizer.apply(state.parameters, gradient * 0.5, mx.array(1.0), 1)
        mx.eval(*parameters, applied)
        guard._accept(outcome)
        guard.require_stable()

    bare = fastest(
        lambda: mx.eval(plain.apply_gradients(clip_grad_norm({"w": gradient}, 1)[0], {"w": weights})), 20
    )
    yield [
        "the guard, over an unguarded AdamW update",
        f"{(fastest(guarded, 20) - bare) / usual:.2%} of a step",
    ]

    placed, buffer = job.loader.split.tokenize(0).images[0], io.BytesIO()
    photo = np.array(Image.open(placed.image.source.content).convert("RGB").resize((4032, 3024)), np.int16)
    grainy = np.clip(photo + np.random.default_rng(0).normal(0, 6, photo.shape), 0, 255).astype(np.uint8)
    Image.fromarray(grainy).save(buffer, "JPEG", quality=90)
    reduced, recipe = Image.open(buffer), job.bench.tokenizer.recipe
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
        job = Job.prepare(options, date.today(), Ranks(1))
        common.show(
            ["seconds for 4 VQA-RAD rows", "to pixels", "vision tower", "step", "update"], ladder(job)
        )
        common.show(["also measured", ""], side_measurements(job))


if __name__ == "__main__":
    main()
