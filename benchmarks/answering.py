"""Generation against mlx-vlm, and `eval` against an earlier release. Routes for a CPU alone are off."""

import argparse
import csv
import os
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import mlx_vlm

import mlx_stable
from benchmarks.common import TRASH_PROMPT
from benchmarks.peers import SETTINGS, trash_photos
from benchmarks.speed import Lines, line, median_seconds
from mlx_stable.core.config import Options
from mlx_stable.data.tables import SequenceTable
from mlx_stable.session import answering
from mlx_stable.session.generation import generate
from mlx_stable.session.session import Session

ANSWERS, TOKENS = 32, 64
STORIES = [f"{number} birds sit on a wall. Tell a long story about them." for number in range(ANSWERS)]


def never_stopping(model: Any, prompts: Any, _: Any, *rest: Any) -> Any:
    return generate(model, prompts, (), *rest)


@dataclass
class Bench:
    work: Path
    trashnet: Path
    release: Path | None

    @cached_property
    def model(self) -> Path:
        return common.real_model(self.work)

    @cached_property
    def adapter(self) -> Path:
        if not (folder := self.work / "adapter").exists():
            rows = [
                common.chat(image, TRASH_PROMPT, label) for image, label in trash_photos(self.trashnet, 12)
            ]
            settings = SETTINGS | {"learning_rate": 1e-3, "epochs": 3}
            mlx_stable.train(model_path=self.model, dataset=rows, output_path=folder, **settings)
        return folder

    @cached_property
    def cached_photos(self) -> list[dict[str, str]]:
        """TrashNet's validation rows, once their features are in the cache."""
        table = csv.DictReader((self.trashnet / "validation.csv").read_text().splitlines())
        rows = [{"image": str(self.trashnet / row["image"]), "label": row["label"]} for row in table]
        session = Session(Options(model_path=self.model, prompt=TRASH_PROMPT))
        loader = session.loader(session.checked(session.questions(SequenceTable("photos", Path(), rows))))
        for index in range(len(rows)):
            loader.load([index])
        return rows

    def race(
        self, name: str, questions: list[str], images: list[str] | None, adapter: Path | None
    ) -> list[str]:
        """Neither side may stop before the limit."""
        ours = mlx_stable.load_model(self.model, adapter_path=adapter)
        with patch.object(answering, "generate", never_stopping):
            own = median_seconds(lambda: ours.generate(questions, images, max_new_tokens=TOKENS))
        theirs, processor = mlx_vlm.load(str(self.model), adapter_path=adapter and str(adapter))
        processor.tokenizer.stopping_criteria.eos_token_ids.clear()

        def peer() -> None:
            done = mlx_vlm.batch_generate(theirs, processor, images, prompts=questions, max_tokens=TOKENS)
            assert done.stats.generation_tokens == ANSWERS * TOKENS, done.stats

        other = median_seconds(peer, 1, warm_up=False) if images else median_seconds(peer)
        return line(f"{ANSWERS} answers of {TOKENS} tokens{name}; mlx-vlm's `batch_generate`", own, other)


def text(bench: Bench) -> Lines:
    """Questions without images, so that the vision tower does not hide the decoding."""
    yield bench.race("", STORIES, None, None)


def adapter(bench: Bench) -> Lines:
    yield bench.race(", with an adapter", STORIES, None, bench.adapter)


def photos(bench: Bench) -> Lines:
    images = [row["image"] for row in bench.cached_photos[:ANSWERS]]
    yield bench.race(f" about {ANSWERS} cached photos", ["Describe this photo."] * ANSWERS, images, None)


def scoring(bench: Bench) -> Lines:
    """Whole commands, on a warm feature cache."""
    if bench.release is None:
        return
    data = common.write_rows(bench.work / "validation", bench.cached_photos)
    flags = common.flags({"adapter_path": bench.adapter, "dataset": data, "prompt": TRASH_PROMPT})

    def seconds(source: Path, forgets: bool = False) -> float:
        for file in Options().cache_path.glob("results-*") if forgets else ():
            file.unlink()
        output = bench.work / ("release-scores" if source == bench.release else "our-scores")
        command = [sys.executable, "-P", "-m", "mlx_stable.eval", *flags, "--output-path", output]
        return common.timed(command, output.with_suffix(".log"), PYTHONPATH=str(source)).seconds

    other, name = seconds(bench.release), f"`eval` of {len(bench.cached_photos)} cached photos"
    yield line(f"{name}; the release", median(seconds(common.CHECKOUT, True) for _ in range(3)), other)
    yield line("the same, run again", median(seconds(common.CHECKOUT) for _ in range(3)), other)


def main() -> None:
    cases = {case.__name__: case for case in (text, adapter, photos, scoring)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with trashnet/")
    parser.add_argument("work", type=Path, help="a folder for the model, an adapter and the cache")
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--release", type=Path, help="a checkout of release 0.2.0, to compare `eval` with")
    given = parser.parse_args()
    common.avoid_cpu_routes()
    bench = Bench(given.work.resolve(), given.data.resolve() / "trashnet", given.release)
    os.environ["XDG_CACHE_HOME"] = str(bench.work / "cache")
    lines = (one for name in given.only for one in cases[name](bench))
    common.show(["case; the other", "ours", "the other", "ratio"], lines)


if __name__ == "__main__":
    main()
