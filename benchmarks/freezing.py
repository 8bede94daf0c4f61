"""What real SmolVLM learns with --freeze-image-tokens, beside ordinary LoRA. Not timed."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import mlx_stable
from benchmarks.peers import trash_photos

WAYS: dict[str, dict[str, Any]] = {
    "ordinary": {},
    "frozen": {"freeze_image_tokens": True},
    "frozen, with a finish of 10%": {"freeze_image_tokens": True, "unfrozen_finish": 0.1},
}
Rows = list[dict[str, Any]]


def trashnet(data: Path, photos: int) -> tuple[Rows, Path, str]:
    rows = [{"image": image, "label": label} for image, label in trash_photos(data / "trashnet", photos)]
    return rows, data / "trashnet/validation.csv", common.TRASH_PROMPT


def reading() -> tuple[Rows, Rows, str]:
    """Two numbers on a coloured card. The answer is the lower on the card, which the prompt does not say."""
    random, font = np.random.default_rng(0), ImageFont.load_default(72)

    def card() -> dict[str, Any]:
        image = Image.new("RGB", (512, 512), tuple(random.integers(150, 256, 3).tolist()))
        numbers = [str(number) for number in random.integers(100, 1000, 2)]
        for top, number in zip((20, 276), numbers, strict=True):
            corner = int(random.integers(20, 360)), top + int(random.integers(0, 130))
            ImageDraw.Draw(image).text(corner, number, "black", font)
        return {"image": image, "label": numbers[1]}

    return [card() for _ in range(72)], [card() for _ in range(32)], "What is the code?"


def compare(rows: Rows, unseen: Rows | Path, prompt: str, output: Path) -> Iterator[list[object]]:
    """Each adapter is the last of its run, and is scored on all tokens, as other tools run it."""
    for number, (name, options) in enumerate(WAYS.items()):
        adapter = output / str(number)
        mlx_stable.train(
            model_path=common.MODEL,
            no_image_splitting=True,
            dataset=rows,
            prompt=prompt,
            output_path=adapter,
            overwrite=True,
            **options,
        )
        scores = mlx_stable.evaluate(adapter_path=adapter, dataset=unseen, max_new_tokens=8)
        if not number:
            yield ["base model", f"{scores['base']['exact_match']:.1%}", f"{scores['base']['loss']:.3f}"]
        yield [name, f"{scores['exact_match']:.1%}", f"{scores['loss']:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["trashnet", "reading"])
    parser.add_argument("data", type=Path, help="a folder with trashnet/")
    parser.add_argument("output", type=Path, help="a folder for the runs")
    parser.add_argument("--photos", type=int, default=209, help="TrashNet's, evenly spaced; 419 is all")
    given = parser.parse_args()
    task = trashnet(given.data.resolve(), given.photos) if given.task == "trashnet" else reading()
    common.show([given.task, "exact match", "loss"], compare(*task, given.output))


if __name__ == "__main__":
    main()
