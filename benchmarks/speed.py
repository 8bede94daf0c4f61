"""An update at a 3B model's widths, and start-up. Routes that only a CPU gains from are off."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from statistics import median

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import clip_grad_norm

from benchmarks import memory, mlx_vlm_peer, random_model, scaling, shapes
from mlx_stable.core.config import Options
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.trainer import Trainer

Lines = Iterator[list[str]]


def line(name: str, own: float, other: float) -> list[str]:
    return [name, f"{own:.1f} s", f"{other:.1f} s", f"{other / own:.2f}x"]


def median_seconds(action: Callable[[], object], runs: int = 3, warm_up: bool = True) -> float:
    if warm_up:
        action()
    stamps = [time.perf_counter()]
    for _ in range(runs):
        action()
        stamps.append(time.perf_counter())
    return median(later - earlier for earlier, later in pairwise(stamps))


def wide(work: Path, _: Path | None) -> Lines:
    config = shapes.QWEN2_5_VL_3B | {
        "text_config": shapes.QWEN2_5_VL_3B["text_config"] | {"vocab_size": 17_000}
    }
    model = random_model.make(config, work / "wide", layers=4, tower_layers=4, quantized=False)
    data = memory.write_data(memory.CASES["qwen"], model, work / "cards")
    options, own = Options(model_path=model, dataset=data, cache_dir=work / "cache", steps=10), {}
    for is_first, frozen in product((True, False), (False, True)):
        name = (
            "the first epoch" if is_first else "a later epoch"
        ) + ", with `--freeze-image-tokens`" * frozen
        trainer = Trainer(Run(replace(options, freeze_image_tokens=frozen, no_feature_cache=is_first)))
        with trainer.memory.in_force(), closing(trainer.updates()) as updates:
            trainer.memory.load_decoder()
            trainer.frozen_loader.load([0, 1, 2, 3])
            own[name] = median_seconds(lambda: trainer.train_step(next(updates)))  # noqa: B023
    rows = [trainer.loader.split.tokenize(index) for index in range(4)]
    optimizer = mlx_vlm_peer.adapt(theirs := mlx_vlm_peer.load(model, common.DTYPE))
    differentiate = nn.value_and_grad(theirs, mlx_vlm_peer.loss_of(theirs, rows, with_tower=True))

    def update() -> None:
        optimizer.update(theirs, clip_grad_norm(differentiate()[1], 1)[0])
        mx.eval(theirs.trainable_parameters(), optimizer.state)

    other = median_seconds(update)
    for name, seconds in own.items():
        yield line(f"an update at 3B's widths in {name}; mlx-vlm", seconds, other)


def command_seconds(work: Path, source: Path, **options: object) -> tuple[float, float]:
    """The time of a whole `lora` command from this checkout, and of its updates alone."""
    output = work / f"run-{time.time_ns()}"
    command = [
        sys.executable,
        "-P",
        "-m",
        "mlx_stable.lora",
        *common.flags(options | {"output_path": output}),
    ]
    run = common.timed(command, work / "start.log", PYTHONPATH=str(source))
    return run.seconds, sum(
        line.get("step_seconds", 0) for line in common.read_lines(output / "metrics.jsonl")
    )


def one_update(work: Path, release: Path | None) -> Lines:
    """Each command has an empty cache. Whether torch is installed matters to the release."""
    if release is None:
        return
    model, pictures = common.small_model(work / "tiny"), scaling.photos(work / "few", 4, (512, 384))
    data = common.write_rows(work / "few", (common.chat(one, "What is this?", "Grain.") for one in pictures))

    def seconds(source: Path) -> float:
        cache = work / f"cache-{time.time_ns()}"
        return command_seconds(work, source, model_path=model, dataset=data, steps=1, cache_dir=cache)[0]

    own, other = zip(*((seconds(common.CHECKOUT), seconds(release)) for _ in range(5)), strict=True)
    yield line("a command of one update on a tiny model; the release", median(own), median(other))


def start_up(work: Path, release: Path | None) -> Lines:
    """A whole command of one update, less that update. The rows share 1,000 photos."""
    if release is None:
        return
    model, pictures = common.small_model(work / "small"), scaling.photos(work / "photos", 1000, (512, 384))
    rows = (common.chat(pictures[n % 1000], f"What is number {n}?", "Grain.") for n in range(100_000))
    options = {"model_path": model, "dataset": common.write_rows(work / "many", rows), "steps": 1}

    def seconds(cache: str, source: Path) -> float:
        whole, updates = command_seconds(work, source, cache_dir=work / cache, **options)
        return whole - updates

    other = seconds("release", release)
    for name in ("start-up at 100,000 rows", "the same, run again"):
        own = median(seconds(f"ours-{n}", common.CHECKOUT) for n in range(3))
        yield line(f"{name}; the release", own, other)


def main() -> None:
    cases = {case.__name__: case for case in (wide, one_update, start_up)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument(
        "--release", type=Path, help="a checkout of an earlier release, to compare start-up with"
    )
    given = parser.parse_args()
    common.avoid_cpu_routes()
    with tempfile.TemporaryDirectory() as work:
        lines = (one for name in given.only for one in cases[name](Path(work), given.release))
        common.show(["case; the other", "ours", "the other", "ratio"], lines)


if __name__ == "__main__":
    main()
