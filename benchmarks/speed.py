"""An update at a 3B model's widths, generation, and start-up. Routes that only a CPU gains from are off."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import mlx.core as mx
import mlx.nn as nn
import mlx_vlm
from mlx.optimizers import clip_grad_norm

from benchmarks import memory, mlx_vlm_peer, random_model, scaling, shapes
from mlx_stable.core.config import Options
from mlx_stable.session.decoding import Prompt
from mlx_stable.session.generation import generate
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.trainer import Trainer

Lines = Iterator[list[str]]
ANSWERS, TOKENS = 32, 64


def line(name: str, own: float, other: float) -> list[str]:
    return [name, f"{own:.1f} s", f"{other:.1f} s", f"{other / own:.2f}x"]


def median_seconds(action: Callable[[], object], runs: int = 3) -> float:
    """After one run that does not count."""
    stamps = []
    for _ in range(runs + 1):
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
    for name, frozen in (("", False), (", with `--freeze-image-tokens`", True)):
        trainer = Trainer(Run(replace(options, freeze_image_tokens=frozen)))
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

    other = median_seconds(update, 1)
    for name, seconds in own.items():
        yield line(f"an update in a later epoch, at 3B's widths{name}; mlx-vlm", seconds, other)


def generation(work: Path, _: Path | None) -> Lines:
    """Questions without images, so that the vision tower does not hide the decoding. No answer may stop."""
    model = common.real_model(work)
    questions = [f"{number} birds sit on a wall. Tell a long story about them." for number in range(ANSWERS)]
    options = Options(
        model_path=model, dataset=[common.chat(None, q, "?") for q in questions], cache_dir=work
    )
    trainer = Trainer(Run(options))
    trainer.memory.load_decoder()

    def ours() -> None:
        prompts = (Prompt.of(trainer.model, trainer.loader.load([n]), n, TOKENS) for n in range(ANSWERS))
        done = list(generate(trainer.model, prompts, (), ANSWERS))
        assert sum(len(answer.token_ids) for answer in done) == ANSWERS * TOKENS

    with trainer.memory.in_force(), trainer.adapter.turned_off():
        own = median_seconds(ours)
    theirs, processor = mlx_vlm.load(str(model))
    processor.tokenizer.stopping_criteria.reset([0])

    def peer() -> None:
        done = mlx_vlm.batch_generate(theirs, processor, prompts=questions, max_tokens=TOKENS)
        assert done.stats.generation_tokens == ANSWERS * TOKENS, done.stats

    yield line(
        f"{ANSWERS} answers of {TOKENS} tokens; mlx-vlm's `batch_generate`", own, median_seconds(peer, 1)
    )


def start_up(work: Path, release: Path | None) -> Lines:
    """A whole command of one update, less that update. The rows share 1,000 photos."""
    if release is None:
        return
    model, pictures = common.small_model(work / "small"), scaling.photos(work / "photos", 1000, (512, 384))
    rows = (common.chat(pictures[n % 1000], f"What is number {n}?", "Grain.") for n in range(100_000))
    options = {"model_path": model, "dataset": common.write_rows(work / "many", rows), "steps": 1}

    def seconds(cache: str, source: Path) -> float:
        output = work / f"run-{time.time_ns()}"
        flags = common.flags(options | {"cache_dir": work / cache, "output_path": output})
        command = [sys.executable, "-P", "-m", "mlx_stable.lora", *flags]
        run = common.timed(command, work / "start.log", PYTHONPATH=str(source))
        return run.seconds - sum(
            line.get("step_seconds", 0) for line in common.read_lines(output / "metrics.jsonl")
        )

    other, here = seconds("release", release), Path(__file__).parents[1]
    for name in ("start-up at 100,000 rows", "the same, run again"):
        yield line(f"{name}; release 0.1.0", median(seconds(f"ours-{n}", here) for n in range(3)), other)


def main() -> None:
    cases = {case.__name__: case for case in (wide, generation, start_up)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--release", type=Path, help="a checkout of release 0.1.0, to compare start-up with")
    given = parser.parse_args()
    common.avoid_cpu_routes()
    with tempfile.TemporaryDirectory() as work:
        lines = (one for name in given.only for one in cases[name](Path(work), given.release))
        common.show(["case; the other", "ours", "the other", "ratio"], lines)


if __name__ == "__main__":
    main()
