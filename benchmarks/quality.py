"""Whether real SmolVLM learns, on TrashNet. These take minutes each, and are not timed."""

import argparse
import csv
import io
import json
import random
import sys
from contextlib import chdir, redirect_stdout
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import mlx_stable
from benchmarks.common import MODEL, TRASH_PROMPT
from benchmarks.peers import scan_questions, trash_photos
from mlx_stable.core.config import Options
from mlx_stable.models.precision import DTYPES, on_cpu

USUAL = {"model_path": MODEL, "no_image_splitting": True, "overwrite": True}
LABELS = ["cardboard", "glass", "metal", "paper", "plastic", "trash"]


def labels(data: Path, output: Path) -> None:
    """The defaults, scored by eval."""
    mlx_stable.train(**USUAL, dataset=data, prompt=TRASH_PROMPT, output_path=output)
    scoring = {"adapter_path": output, "dataset": data, "max_new_tokens": 16}
    run, _ = common.ours(output, "eval", **scoring, cache_dir=Options().cache_path)
    scores = json.loads(run.output)
    common.show(
        ["exact match", "before", "after"],
        [["validation", scores["base"]["exact_match"], scores["exact_match"]]],
    )


def agreement(data: Path, output: Path) -> None:
    """After `labels`: every other way to run that adapter, against eval. No setting is changed by hand."""
    photos = [
        str(data / row["image"]) for row in csv.DictReader((data / "validation.csv").read_text().splitlines())
    ]
    expected = [row["prediction"] for row in common.read_lines(output / "eval/predictions.jsonl")]

    def run(name: str, *arguments: object) -> dict[str, Any]:
        words = [sys.executable, "-m", f"mlx_stable.{name}", "--json", "--adapter-path", output, *arguments]
        return json.loads(common.timed(words, output / f"{name}.log").output)

    def by_snippet(kind: str) -> list[str]:
        """The card's own code, with its lines about the photo run again for each."""
        run("export", "--format", kind, "--output-path", output / kind, "--overwrite")
        code = (output / kind / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
        setup, answering = code.split("\n\nimage = ")
        with chdir(output / kind):
            exec(setup, scope := dict[str, Any]())
        if kind == "merged" and on_cpu():  # The same values. In bfloat16, a CPU takes over a minute a photo.
            scope["model"].set_dtype(DTYPES["float32"])
        answers = []
        for photo in photos:
            with redirect_stdout(io.StringIO()) as printed:
                exec("image = " + answering.replace('"photo.jpg"', repr(photo)), scope)
            answers.append(printed.getvalue().strip())
        return answers

    ways = {
        # These two come first, since importing mlx-vlm replaces transformers' processors.
        "transformers on the `transformers` export": lambda: by_snippet("transformers"),
        "PEFT on the `peft` export": lambda: by_snippet("peft"),
        "`predict`": lambda: [row["answer"] for row in run("predict", *photos)["predictions"]],
        "`generate`": lambda: mlx_stable.load_model(output).generate(images=[[photo] for photo in photos]),
        "mlx-vlm on the `merged` export": lambda: by_snippet("merged"),
    }
    rows = ([name, sum(map(str.__eq__, answer(), expected))] for name, answer in ways.items())
    common.show(["", f"the same as `eval`, of {len(photos)}"], rows)


def suspects(data: Path, output: Path) -> None:
    """Twenty training labels are changed at random, with each of three seeds."""
    photos = list(csv.DictReader((data / "train.csv").read_text().splitlines()))

    def found(seed: int) -> int:
        chance = random.Random(seed)
        flipped = chance.sample(range(len(photos)), 20)
        rows = [{"image": str(data / row["image"]), "label": row["label"]} for row in photos]
        for place in flipped:
            rows[place]["label"] = chance.choice([name for name in LABELS if name != rows[place]["label"]])
        options = {"model_path": MODEL, "prompt": TRASH_PROMPT, "cache_dir": Options().cache_path}
        with chdir(common.write_rows(output, rows)):
            run, _ = common.ours(
                Path(), "check", **options, dataset="train.jsonl", no_image_splitting=True, suspects=True
            )
        return sum(one["row"] - 1 in flipped for one in json.loads(run.output)["suspects"])

    common.show(["seed", "of 20, among the 40 most suspect"], ([seed, found(seed)] for seed in range(3)))


def augmentation(data: Path, output: Path) -> None:
    """The first ten photos of each class, with and without two views of each, on three seeds."""
    photos = list(csv.DictReader((data / "train.csv").read_text().splitlines()))
    rows = [
        {"image": data / row["image"], "label": label}
        for label in LABELS
        for row in [row for row in photos if row["label"] == label][:10]
    ]
    options = {"prompt": TRASH_PROMPT, "learning_rate": 1e-3, "epochs": 6, "freeze_image_tokens": True}

    def right(seed: int, augment: str) -> str:
        mlx_stable.train(**USUAL, **options, dataset=rows, seed=seed, augment=augment, output_path=output)
        scores = mlx_stable.evaluate(adapter_path=output, dataset=data, max_new_tokens=4)
        return f"{round(scores['accuracy'] * scores['rows'])}, loss {scores['loss']:.3f}"

    lines = [[seed, right(seed, "none"), right(seed, "flip,crop,colour,rotate")] for seed in range(3)]
    common.show(["seed", "right of 60, untouched", "with views"], lines)


def unfamiliar(data: Path, output: Path) -> None:
    """`output` holds an adapter from `lora TRASHNET --auto`. Other sets give 50 evenly spaced images."""

    def spread(folder: str) -> list[Path]:
        found = sorted(file for file in (data.parent / folder).iterdir() if file.suffix.lower() == ".jpg")
        return found[:: round(len(found) / 50)][:50]

    validation = csv.DictReader((data / "validation.csv").read_text().splitlines())
    sets = {
        "TrashNet's validation photos": [data / row["image"] for row in validation],
        "playing cards": spread("cards/train"),
        "VQA-RAD": spread("vqa-rad/images"),
    }

    def marked(photos: list[Path]) -> str:
        words = [sys.executable, "-m", "mlx_stable.predict", "--json", "--adapter-path", output, *photos]
        rows = json.loads(common.timed(words, output / "predict.log").output)["predictions"]
        return f"{sum('unfamiliar' in (row['review'] or '') for row in rows)} of {len(rows)}"

    common.show(["", "unfamiliar"], ([name, marked(photos)] for name, photos in sets.items()))


def preference(data: Path, output: Path) -> None:
    """The right label against a wrong one, on 104 photos with the defaults."""

    def pairs(photos: list[tuple[Path, str]]) -> list[dict[str, Any]]:
        wrong = [
            LABELS[(LABELS.index(label) + 1 + number % 5) % 6] for number, (_, label) in enumerate(photos)
        ]
        return [
            {"image": image, "prompt": TRASH_PROMPT, "chosen": label, "rejected": other}
            for (image, label), other in zip(photos, wrong, strict=True)
        ]

    held_out = [
        (data / row["image"], row["label"])
        for row in csv.DictReader((data / "validation.csv").read_text().splitlines())
    ]
    lines = []
    for objective in ("dpo", "orpo"):
        log: list[dict[str, Any]] = []
        mlx_stable.train(
            **USUAL,
            dataset=pairs(trash_photos(data, 104)),
            validation_dataset=pairs(held_out),
            objective=objective,
            samples=0,
            output_path=output / objective,
            callbacks=[log.append],
        )
        scores = [line for line in log if line.get("event") == "validation"]
        lines.append(
            [
                objective,
                *(
                    f"{line['validation_reward_accuracy']:.1%}, margin {line['validation_reward_margin']:.3f}"
                    for line in scores
                ),
            ]
        )
    common.show(["validation reward accuracy", "before", "epoch 1", "epoch 2", "epoch 3"], lines)


def grpo(data: Path, output: Path) -> None:
    """One epoch, from the rewards alone."""
    options = {"objective": "grpo", "max_new_tokens": 6, "epochs": 1, "samples": 0}
    result = mlx_stable.train(**USUAL, **options, dataset=data, prompt=TRASH_PROMPT, output_path=output)
    scores = [result["scores"][side]["exact_match"] for side in ("base", "adapter")]
    common.show(["exact match", "before", "after"], [["validation", *scores]])


def float16(data: Path, output: Path) -> None:
    """One image in each run, since a CPU is very slow in half precision."""
    ((photo, label),) = trash_photos(data, 1)
    runs = {
        "two new VQA-RAD questions a step": {
            "dataset": scan_questions(data.parent / "vqa-rad", 1),
            "image_root": data.parent / "vqa-rad",
            "batch_size": 2,
        },
        "one TrashNet photo, repeated": {
            "dataset": [{"image": photo, "label": label}],
            "prompt": TRASH_PROMPT,
        },
    }
    lines = []
    for (title, options), dtype in product(runs.items(), ("float32", "float16")):
        log: list[dict[str, Any]] = []
        mlx_stable.train(**USUAL, **options, dtype=dtype, steps=5, output_path=output, callbacks=[log.append])
        lines.append([f"{title}, {dtype}", *(f"{line['loss']:.3f}" for line in log if "step" in line)])
    common.show(["loss at step", *"12345"], lines)


def main() -> None:
    known = labels, agreement, suspects, augmentation, unfamiliar, preference, grpo, float16
    cases = {case.__name__: case for case in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("data", type=Path, help="a folder with trashnet/, vqa-rad/ and cards/")
    parser.add_argument("output", type=Path, help="a folder for the runs")
    arguments = parser.parse_args()
    cases[arguments.case](arguments.data.resolve() / "trashnet", arguments.output)


if __name__ == "__main__":
    main()
