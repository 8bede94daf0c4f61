"""Whole training commands, ours and the peers' in turn, on the same model, rows and settings."""

import argparse
import csv
import json
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median, median_low
from typing import Any

from benchmarks import common
from benchmarks.common import TRASH_PROMPT, chat, write_rows
from mlx_stable.core.config import Options
from mlx_stable.evaluation.evaluate import score_model
from mlx_stable.session.session import Session

SETTINGS = {"learning_rate": 2e-4, "lora_rank": 8, "lora_alpha": 16}
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WORKS = ("trashnet", "vqa-rad", "once", "dpo", "vocabulary")


@dataclass(frozen=True)
class Result:
    seconds: float
    loss: float
    """Of the finished adapter on its training rows, by our scoring: the trainers' logs count other tokens."""
    step_seconds: float = 0.0
    peak_bytes: float = 0.0


@dataclass
class Bench:
    work: Path
    model: Path
    unsloth_python: str | None
    runs: int

    def ours(
        self, data: Path, epochs: int, batch_size: int = 4, cold: bool = False, **options: Any
    ) -> Result:
        """The median of the runs. With `cold`, each starts with an empty cache."""
        options |= {"model_path": self.model, "dataset": data, "lr_schedule": "constant", "warmup": 0}
        seconds = []
        for _ in range(self.runs):
            if cold:
                shutil.rmtree(self.work / "cache", ignore_errors=True)
            run, lines = common.ours(self.work, **SETTINGS, epochs=epochs, batch_size=batch_size, **options)
            seconds.append(run.seconds)
        return Result(
            median(seconds),
            self.score(data, "ours", options.get("objective", "sft")),
            median(line["step_seconds"] for line in lines),
            lines[-1]["peak_memory_bytes"],
        )

    def mlx_vlm(self, data: Path, epochs: int, batch_size: int = 4, objective: str = "sft") -> Result:
        log = self.work / "progress.jsonl"
        log.unlink(missing_ok=True)
        options = {
            **{"model": self.model, "data": data, "epochs": epochs, "batch_size": batch_size, **SETTINGS},
            **{"algorithm": objective, "optimizer": "adamw", "weight_decay": 0, "bias_correction": True},
            **{"grad_clip": 1, "steps_per_report": 1, "max_seq_length": 4096, "no_grad_checkpoint": True},
            **{"progress_file": log, "output_path": self.work / "mlx-vlm"},
        } | ({"train_on_completions": True} if objective == "sft" else {})
        command = [
            sys.executable,
            "-m",
            "mlx_vlm.train",
            *common.flags(options),
            "--target-modules",
            *TARGETS,
        ]
        run = common.timed(command, self.work / "mlx-vlm.log")
        lines = [line for line in common.read_lines(log) if line["event"] == "train"]
        steps = median(line["step_time"] for line in lines)
        return Result(
            run.seconds, self.score(data, "mlx-vlm", objective), steps, 1e9 * lines[-1]["peak_memory"]
        )

    def peers(self, data: Path, epochs: int) -> dict[str, Result]:
        results = {"mlx-vlm": self.mlx_vlm(data, epochs)}
        if self.unsloth_python:
            job = json.dumps(
                {
                    "model": str(self.model),
                    "data": str(data),
                    "epochs": epochs,
                    "output": str(self.work / "unsloth"),
                    "dtype": common.DTYPE,
                    **SETTINGS,
                }
            )
            command = [self.unsloth_python, Path(__file__).with_name("unsloth_peer.py"), job]
            run = common.timed(command, self.work / "unsloth.log", UNSLOTH_ZOO_DISABLE_GPU_INIT="1")
            results["unsloth-zoo"] = Result(run.seconds, self.score(data, "unsloth"))
        return results

    def score(self, data: Path, trainer: str, objective: str = "sft") -> float:
        options = Options(
            model_path=str(self.model),
            dataset=data,
            adapter_path=str(self.work / trainer),
            objective=objective,
            max_new_tokens=1,
            cache_dir=str(self.work / "scoring"),
        )
        return score_model(Session(options))[0].scores["adapter"]["loss"]


def line(name: str, own: Result, peers: dict[str, Result]) -> list[str]:
    def cell(result: Result) -> str:
        return f"{result.seconds:.1f} s (loss {result.loss:.2f})"

    ratio = min(peer.seconds for peer in peers.values()) / own.seconds
    return [name, cell(own), *map(cell, peers.values()), f"{ratio:.1f}x"]


def trash_photos(folder: Path, count: int) -> list[tuple[Path, str]]:
    """Evenly spaced through train.csv."""
    rows = list(csv.DictReader((folder / "train.csv").read_text().splitlines()))
    return [(folder / row["image"], row["label"]) for row in rows[:: len(rows) // count][:count]]


def scan_questions(folder: Path, scans: int) -> list[dict[str, Any]]:
    """The rows of VQA-RAD's first images that have the median number of questions."""
    rows = json.loads((folder / "train.json").read_text())
    counts = Counter(row["image_name"] for row in rows)
    usual = median_low(counts.values())
    names = [name for name, count in counts.items() if count == usual][:scans]
    return [row for row in rows if row["image_name"] in names]


def whole_commands(bench: Bench, arguments: argparse.Namespace) -> Iterator[list[str]]:
    if {"trashnet", "once"} & set(arguments.only):
        photos = trash_photos(arguments.data / "trashnet", arguments.photos)
        trash = write_rows(
            bench.work / "trash", (chat(image, TRASH_PROMPT, label) for image, label in photos)
        )
    if "trashnet" in arguments.only:
        cold, warm, peers = bench.ours(trash, 3, cold=True), bench.ours(trash, 3), bench.peers(trash, 3)
        yield line(f"TrashNet, {len(photos)} photos, 3 epochs, empty cache", cold, peers)
        yield line("the same, run again", warm, peers)
        replace(bench, runs=1).ours(trash, 1, freeze_image_tokens=True)  # Fills the cache of prefixes.
        frozen = bench.ours(trash, 3, freeze_image_tokens=True)
        yield line("run again, with `--freeze-image-tokens`", frozen, peers)
    if "vqa-rad" in arguments.only:
        rows = scan_questions(arguments.data / "vqa-rad", arguments.scans)
        names = {row["image_name"] for row in rows}
        rows = rows[: len(rows) // 4 * 4]  # mlx-vlm drops a short last batch.
        chats = (
            chat(arguments.data / "vqa-rad/images" / r["image_name"], r["question"], str(r["answer"]))
            for r in rows
        )
        data = write_rows(bench.work / "vqa", chats)
        peers = bench.peers(data, 1)
        for name, options in {
            f"VQA-RAD, {len(rows)} questions on {len(names)} images, 1 epoch, empty cache": {},
            "the same with `--group-by-image`": {"group_by_image": True},
        }.items():
            yield line(name, bench.ours(data, 1, cold=True, **options), peers)
    if "once" in arguments.only:
        own = bench.ours(trash, 1, cold=True, no_feature_cache=True)
        yield line(f"TrashNet, {len(photos)} photos seen once, cache off", own, bench.peers(trash, 1))


def steps(bench: Bench, arguments: argparse.Namespace) -> Iterator[list[str]]:
    def cells(name: str, own: Result, peer: Result) -> list[str]:
        both = [
            f"{r.step_seconds:.1f} s, {r.peak_bytes / 1e9:.2f} GB, loss {r.loss:.2f}" for r in (own, peer)
        ]
        return [
            name,
            *both,
            f"{own.step_seconds / peer.step_seconds:.2f}",
            f"{own.peak_bytes / peer.peak_bytes:.2f}",
        ]

    if "dpo" in arguments.only:
        pairs = [
            {
                "images": [str(image.resolve())],
                "prompt": TRASH_PROMPT,
                "chosen": label,
                "rejected": "glass" if label == "paper" else "paper",
            }
            for image, label in trash_photos(arguments.data / "trashnet", 6)
        ]
        data = write_rows(bench.work / "pairs", pairs)
        own = bench.ours(data, 1, 2, objective="dpo", no_feature_cache=True)
        yield cells("DPO, 2 TrashNet pairs a step, cache off", own, bench.mlx_vlm(data, 1, 2, "dpo"))
    if "vocabulary" in arguments.only:
        small = Bench(bench.work, common.small_model(bench.work / "wide", 256, 4, 152_064), None, 1)
        data = write_rows(bench.work / "long", [chat(None, "Go", "one two three four " * 509)] * 2)
        name = "4 layers of width 256, 152k vocabulary, 2,048 tokens, all but the first few supervised"
        yield cells(name, small.ours(data, 1, 1), small.mlx_vlm(data, 1, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with trashnet/ and vqa-rad/")
    parser.add_argument("--unsloth-python", help="the Python of an environment that has unsloth-zoo")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--photos", type=int, default=12, help="TrashNet photos; a multiple of 4")
    parser.add_argument(
        "--scans", type=int, default=4, help="VQA-RAD images, of those with the median number of questions"
    )
    parser.add_argument("--runs", type=int, default=3, help="of ours, whose median counts")
    arguments = parser.parse_args()
    common.avoid_cpu_routes()
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(Path(work), common.real_model(Path(work)), arguments.unsloth_python, arguments.runs)
        peers = ["mlx-vlm", *["unsloth-zoo"] * bool(arguments.unsloth_python)]
        header = ["whole command", "ours", *peers, "against the faster"]
        for titles, rows in (
            (header, whole_commands(bench, arguments)),
            (
                ["median step and peak MLX memory", "ours", "mlx-vlm", "time ratio", "memory ratio"],
                steps(bench, arguments),
            ),
        ):
            common.show(titles, rows)


if __name__ == "__main__":
    main()
