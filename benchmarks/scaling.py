"""How time and memory hold up with large photos, many rows and long runs, on a small random model."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import mlx.core as mx
import numpy as np
import psutil
from PIL import Image

from benchmarks.common import chat, write_rows
from mlx_stable.core.config import Options
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.trainer import Trainer

Lines = Iterator[list[str]]


def photos(folder: Path, count: int, size: tuple[int, int]) -> list[Path]:
    """Grainy, so that they take as long to decode as a camera's do."""
    folder.mkdir()
    random, paths = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(count)]
    grain = random.integers(0, 160, (size[1], size[0], 3), np.uint8)
    for path in paths:
        grain[:8, :8] = random.integers(0, 256, (8, 8, 3))
        Image.fromarray(grain).save(path, quality=92)
    return paths


def waiting(work: Path, model: Path) -> Lines:
    data = write_rows(
        work / "large", (chat(path, "What?", "Grain.") for path in photos(work / "12mp", 16, (4032, 3024)))
    )
    usual = {
        "model_path": model,
        "dataset": data,
        "no_feature_cache": True,
        "max_image_size": 512,
        "steps": 24,
    }
    for workers in (0, 2):
        _, lines = common.ours(work, **usual, workers=workers)
        waited, total = (sum(line[key] for line in lines) for key in ("data_wait_seconds", "step_seconds"))
        ratio = f"; a step takes {(total - waited) / waited:.1f}x as long as loading" * (workers == 0)
        yield [
            f"12-megapixel JPEGs, cache off, `--workers {workers}`",
            f"waits {waited / total:.1%} of the time{ratio}",
        ]


def many_rows(work: Path, model: Path) -> Lines:
    pictures = photos(work / "small", 10_000, (512, 384))
    data = write_rows(work / "each", (chat(path, "What?", "Grain.") for path in pictures))
    first, second = (common.ours(work, "check", model_path=model, dataset=data)[0].seconds for _ in range(2))
    yield ["`check` of 10,000 photos (512 x 384)", f"{first:.1f} s, then {second:.1f} s"]
    for count in (10_000, 100_000):
        rows = (
            chat(pictures[number % 10_000], f"What is number {number}?", "Grain.") for number in range(count)
        )
        run, lines = common.ours(
            work, model_path=model, dataset=write_rows(work / "many", rows), steps=20, no_feature_cache=True
        )
        steps = [line["step_seconds"] for line in lines]
        figures = f"start-up {run.seconds - sum(steps):.1f} s, step {median(steps):.2f} s"
        yield [f"{count:,} rows", f"{figures}, resident memory {run.resident_bytes / 1e6:.0f} MB"]


def predicting(work: Path, _: Path) -> Lines:
    model = common.small_model(work / "quick", side=64)
    for count in (1_000, 10_000):
        photos(folder := work / f"new-{count}", count, (128, 96))
        options = {"model_path": model, "prompt": "What?", "max_new_tokens": 2}
        flags = common.flags(options | {"output_path": f"{folder}.csv", "cache_dir": work / "cache"})
        run = common.timed([sys.executable, "-m", "mlx_stable.predict", *flags, folder], work / "predict.log")
        yield [f"`predict` on {count:,} photos", f"resident memory {run.resident_bytes / 1e6:.0f} MB"]


def long_run(work: Path, model: Path) -> Lines:
    lengths = np.random.default_rng(0).integers(8, 250, 2000)
    rows = [chat(None, "so " * int(length), "yes " * int(length % 7 + 1)) for length in lengths]
    options = Options(model_path=str(model), dataset=rows, steps=500, compile="on", cache_dir=str(work))
    trainer, resident, traces, made = Trainer(Run(options)), [], set(), 0
    kept = trainer.step.backwards["plain"].traces
    with trainer.memory.in_force():
        for step, update in enumerate(islice(trainer.updates(), 500), 1):
            before = set(kept)
            trainer.train_step(update)
            traces |= set(kept)
            made += len(set(kept) - before)
            if step % 100 == 0:
                resident.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
        peak = mx.get_peak_memory()
    yield ["500 compiled steps of 20 to 270 tokens", f"resident MB at each 100th step: {', '.join(resident)}"]
    yield ["their shapes", f"{len(traces)} in all, {len(kept)} kept, {made} traces made"]
    yield [
        "their peak MLX memory",
        f"{peak / 1e6:.0f} MB, planned {trainer.memory.planned_bytes / 1e6:.0f} MB",
    ]


def main() -> None:
    cases = {case.__name__: case for case in (waiting, many_rows, predicting, long_run)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    chosen = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        model = common.small_model(work / "model")
        common.show(["case", "result"], (line for name in chosen for line in cases[name](work, model)))


if __name__ == "__main__":
    main()
