"""What a GPU waits for and a CPU hides: the time to build an update's graph, and the waits for the device.

The device is reported as a Mac, so the run takes a Mac's choices. SmolVLM-256M's decoder is made narrow,
which changes no graph.
"""

import argparse
import io
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, redirect_stdout
from itertools import islice, product
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest.mock import patch

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

import mlx_stable
from benchmarks.kernels import as_on_metal
from benchmarks.peers import trash_photos
from mlx_stable.core.config import Options
from mlx_stable.training import compiling
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.trainer import Trainer
from tests import chips

DECODER_WEIGHTS = 106_168_320
PASSES, SCORED = 200, 60


def build_times(trainer: Trainer, fused: bool) -> tuple[list[float], int]:
    """The milliseconds from a loaded batch to its lazy gradient, without first traces, and their count.

    With `fused`, one operation stands in for each of Metal's fused kernels, which a CPU's MLX spells out.
    """
    backward, times, traces = trainer.step.backwards["plain"], [], 0
    for rows in islice(trainer.sampler.updates(), PASSES):
        batch, before = trainer.loader.load(rows), set(backward.traces)
        with as_on_metal() if fused else nullcontext():
            started = time.perf_counter()
            totals = backward(trainer.state.weights, batch, 1.0, mx.random.key(0))
            elapsed = 1000 * (time.perf_counter() - started)
        del totals
        is_trace = not before.issuperset(backward.traces)
        times, traces = times + [elapsed] * (not is_trace), traces + is_trace
    return times, traces


@contextmanager
def counting_waits() -> Iterator[list[None]]:
    """Counts each time that Python asks for an array which has not been sent to the device."""
    waits: list[None] = []

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*given: Any, **named: Any) -> Any:
            if arrays := [one for _, one in tree_flatten(given) if isinstance(one, mx.array)]:
                mx.export_to_dot(graph := io.StringIO(), *arrays)
                waits.extend([None] * ("label" in graph.getvalue()))
            return function(*given, **named)

        return run

    methods = [(mx.array, name) for name in ("item", "tolist", "__bool__", "__float__", "__int__")]
    with ExitStack() as stack:
        for owner, name in [(mx, "eval"), (np, "array"), *methods]:
            stack.enter_context(patch.object(owner, name, counted(getattr(owner, name))))
        yield waits


def waits_in_an_update(options: Options) -> int:
    trainer = Trainer(Run(options))
    with trainer.memory.in_force(), closing(trainer.updates()) as updates:
        trainer.loader.load(range(len(trainer.sampler.rows)))
        trainer.train_step(next(updates))
        with counting_waits() as waits:
            trainer.train_step(next(updates))
    return len(waits)


def waits_in_a_scored_row(model: Path, rows: list[dict[str, Any]], work: Path) -> float:
    """The difference between two sizes of `eval` leaves out what happens once, such as loading."""

    def count(some: list[dict[str, Any]], limit: int) -> int:
        options = {
            "dtype": "float32",
            "max_new_tokens": limit,
            "cache_dir": work,
            "output_path": work / "eval",
        }
        with counting_waits() as waits:
            mlx_stable.evaluate(model_path=model, dataset=some, task="label", **options)
        return len(waits)

    count(rows, 1)  # Fills the feature cache.
    return (count(rows, 3) - count(rows[::5], 2)) / (len(rows) - len(rows[::5]))


def measure(data: Path) -> list[list[object]]:
    asked = json.loads((data / "vqa-rad/train.json").read_text())
    scans = [
        common.chat(data / "vqa-rad/images" / r["image_name"], r["question"], str(r["answer"])) for r in asked
    ]
    photos = trash_photos(data / "trashnet", SCORED)
    trash = [common.chat(image, common.TRASH_PROMPT, label) for image, label in photos]
    with tempfile.TemporaryDirectory() as folder:
        model, lines = common.small_model(Path(folder) / "model", 128, 30), []
        usual: dict[str, Any] = {"model_path": model, "cache_dir": folder}
        for fused, choice in product((False, True), ("off", "auto")):
            with patch.object(compiling, "linear_weights", lambda *_: DECODER_WEIGHTS):
                trainer = Trainer(Run(Options(**usual, dataset=scans, compile=choice)))
            trainer.memory.load_decoder()
            times, traces = build_times(trainer, fused)
            found = f"median {median(times):.1f} ms, mean {mean(times):.1f} ms, and {traces} traces"
            how = f"`--compile {choice}`" + ", with Metal's fused operations" * fused
            lines.append([f"building {PASSES} updates' graphs on VQA-RAD, {how}", found])
        lines.append(
            ["waits in an update", waits_in_an_update(Options(**usual, dataset=trash[:8], dtype="float32"))]
        )
        lines.append(["waits in a scored row", f"{waits_in_a_scored_row(model, trash, Path(folder)):.2f}"])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with trashnet/ and vqa-rad/")
    data = parser.parse_args().data
    with patch.multiple(mx, **chips.patches("Apple M3")), redirect_stdout(sys.stderr):
        lines = measure(data)
    common.show(["case, with the device reported as a Mac", "result"], lines, "bfloat16")


if __name__ == "__main__":
    main()
