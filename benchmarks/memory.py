"""Peak memory of a real update on random weights at real shapes: batch 4, rank 8, bfloat16."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import numpy as np
from PIL import Image

from benchmarks import random_model, shapes
from mlx_stable.config import Options
from mlx_stable.models.folder import ModelFolder

ANSWER_TOKENS = 20


@dataclass(frozen=True)
class Case:
    model: str
    tokens: int | None
    """In a row. None for a short question and whatever the photo takes."""
    size: tuple[int, int]
    photos: int = 4
    """Distinct ones. Rows share no prefix even when they share a photo, as each starts with a word of its own."""


CASES = {
    "qwen": Case("qwen2.5-vl-3b", 356, (448, 448)),
    "qwen-12mp": Case("qwen2.5-vl-3b", None, (4032, 3024), photos=1),
    "gemma": Case("gemma-3-4b", 356, (896, 896), photos=1),
    "qwen3.5": Case("qwen3.5-4b", 356, (512, 512)),
    "llama": Case("llama-3.2-vision-11b", 100, (1120, 1120), photos=1),
}


def write_data(case: Case, model: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    opened = ModelFolder.open(str(model))
    recipe, random = opened.image_recipe(Options()), np.random.default_rng(0)
    plan = recipe.plan(case.size[::-1])
    image_tokens = len(opened.tokenizer.encode(recipe.placeholder(plan))) - 1 + recipe.run_length(plan)
    asked = case.tokens - image_tokens - ANSWER_TOKENS - 4 if case.tokens else 20
    for number in range(case.photos):
        Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8)).resize(case.size).save(
            folder / f"{number}.jpg"
        )
    rows = []
    for number in range(4):
        question, answer = (
            " ".join(random.choice(random_model.WORDS, n)) for n in (asked - 1, ANSWER_TOKENS - 1)
        )
        rows.append(common.chat(folder / f"{number % case.photos}.jpg", question, answer))
        rows[-1]["messages"][0]["content"].insert(0, {"type": "text", "text": random_model.WORDS[number]})
    return common.write_rows(folder, rows)


def measure(
    name: str, work: Path, layers: int | None, budgets: list[float], steps: int
) -> Iterator[list[object]]:
    case = CASES[name]
    if not (model := work / f"{case.model}-{layers or 'all'}").exists():
        random_model.make(shapes.CONFIGS[case.model], model, layers)
    data = write_data(case, model, work / name)
    for budget in budgets:
        limit = {"max_memory_gb": budget} if budget else {}
        run, updates = common.ours(
            work, model_path=model, dataset=data, dtype="bfloat16", steps=steps, **limit
        )
        result, last = json.loads(run.output), updates[-1]
        sizes = result["planned_memory_bytes"], result["peak_memory_bytes"], run.resident_bytes
        plan = next(
            line for line in (work / "ours.log").read_text().splitlines() if line.startswith("Plan: ")
        )
        seconds = last["step_seconds"] - last["image_seconds"]
        shape = [name, layers or "all", last["input_tokens"] // 4, budget or "none"]
        yield [
            *shape,
            *(f"{size / 1e9:.2f}" for size in sizes),
            f"{seconds:.0f}",
            f"{last['loss']:.4f}",
            plan[6:],
        ]


def measure_peer(name: str, work: Path, layers: int | None) -> Iterator[list[object]]:
    model = work / f"{CASES[name].model}-{layers or 'all'}"
    for recomputes in (False, True):
        command = [sys.executable, "-m", "benchmarks.mlx_vlm_step", model, work / name, int(recomputes)]
        run = common.timed(command, work / "peer.log")
        sizes = int(run.output.split()[-1]), run.resident_bytes
        how = "mlx-vlm" + (", with gradient checkpointing" if recomputes else "")
        yield [name, layers or "all", "", "", "", *(f"{size / 1e9:.2f}" for size in sizes), "", "", how]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("work", type=Path, help="a folder for the models and the feature cache")
    parser.add_argument(
        "--gb", type=float, nargs="*", default=[0], help="--max-memory-gb of each run; 0 for none"
    )
    parser.add_argument("--layers", type=int, help="decoder layers, if not all")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument(
        "--peer", action="store_true", help="then run mlx-vlm's step on the same model and rows"
    )
    given = parser.parse_args()
    work = given.work.resolve()
    lines = measure(given.case, work, given.layers, given.gb, given.steps)
    peers = measure_peer(given.case, work, given.layers) if given.peer else ()
    header = [
        "case",
        "layers",
        "tokens",
        "limit",
        "planned",
        "MLX peak",
        "resident",
        "step, s",
        "loss",
        "plan",
    ]
    common.show(header, (line for part in (lines, peers) for line in part))


if __name__ == "__main__":
    main()
