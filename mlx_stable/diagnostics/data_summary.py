"""What `check` says about a data set."""

import io
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin
from rich.text import Text

from mlx_stable import console, ownership, progress
from mlx_stable.data import images
from mlx_stable.errors import BadRow, InputError
from mlx_stable.processing.split import Split
from mlx_stable.processing.validate import ValidatedData, list_problems

_SHOWN_ROWS = 3
_SHOWN_CHARACTERS = 500


def summarise(data: ValidatedData) -> dict[str, Any]:
    splits = {}
    for role, split in data.splits.items():
        stats = split.stats
        figures = {"image_width": stats.images["width"], "image_height": stats.images["height"]}
        if split.tokenizer:
            figures |= {"tokens": stats.rows["tokens"], "supervised_tokens": stats.rows["supervised"]}
        splits[role] = {
            "usable_rows": len(stats.rows),
            "distinct_images": len(np.unique(stats.images["content"])),
            "statistics": {name: _spread(values) for name, values in figures.items() if len(values)},
        }
    return {
        "rows": sum(len(split.stats.rows) + len(split.stats.problems) for split in data.splits.values()),
        "images": sum(len(split.stats.images) for split in data.splits.values()),
        "problems": [asdict(problem) for problem in data.problems],
        "warnings": [asdict(warning) for warning in data.warnings],
        "splits": splits,
    }


def _spread(values: np.ndarray) -> dict[str, int]:
    quantiles = np.percentile(values, [0, 50, 95, 100], method="nearest").tolist()
    return dict(zip(("least", "median", "95th", "most"), quantiles, strict=True))


def show(data: ValidatedData, summary: dict[str, Any]) -> None:
    for role, split in summary["splits"].items():
        counts = (
            console.plural(split["usable_rows"], "usable row"),
            console.plural(split["distinct_images"], "distinct image"),
        )
        console.say(f"\n{role}: {', '.join(counts)}")
        if figures := split["statistics"]:
            header = ["", *next(iter(figures.values()))]
            console.table(
                header, ([name.replace("_", " "), *spread.values()] for name, spread in figures.items())
            )
    train = data.splits["train"]
    if len(train.stats.rows):
        console.say("\nSample rows, with what is learned in [[double brackets]]:")
    for index in train.stats.spread(_SHOWN_ROWS):
        line = Text(f"row {train.examples.problem(index, '').row}: ")
        for piece, is_learned in _pieces(train, index):
            piece = console.printable(piece).replace("\n", "\\n")
            half = _SHOWN_CHARACTERS // 2
            piece = piece if len(piece) <= _SHOWN_CHARACTERS else f"{piece[:half]} ... {piece[-half:]}"
            line.append(f"[[{piece}]]" if is_learned else piece, "bold green" if is_learned else None)
        console.stdout.print(line)
    if train.tokenizer is None:
        console.say("\nWith --model-path, tokens, truncation and the chat template are checked too.")
    for title, found in (("warning", data.warnings), ("problem", data.problems)):
        if found:
            console.say(f"\n{console.plural(len(found), title)}:\n{list_problems(found)}")
    if not data.problems:
        console.say("\nNo problems.")


def _pieces(split: Split, index: int) -> list[tuple[str, bool]]:
    if split.tokenizer is None:
        return [
            (
                f"{turn.role}: {''.join(p if isinstance(p, str) else '<image>' for p in turn.parts)} ",
                turn.role in ("assistant", "text"),
            )
            for turn in split.examples[index].turns
        ]
    row = split.tokenize(index)
    edges = np.flatnonzero(np.diff(row.supervised)) + 1
    pieces = []
    for token_ids, learned in zip(
        np.split(row.token_ids, edges), np.split(row.supervised, edges), strict=True
    ):
        runs = np.split(token_ids, np.flatnonzero(np.diff(token_ids)) + 1)
        # A long run of one token, as an image is, shows as its count.
        kept = np.concatenate([run if len(run) < 4 else run[:1] for run in runs])
        text, counts = (
            split.tokenizer.decode(kept),
            {split.tokenizer.decode(r[:1]): len(r) for r in runs if len(r) >= 4},
        )
        for token, count in counts.items():
            text = text.replace(token, f"{token}x{count}") if token.strip() else text
        pieces.append((text, bool(learned[0])))
    return pieces


def write_previews(data: ValidatedData, folder: Path) -> None:
    """`<row>-<n>.png`: upright RGB, before resizing. Other splits than the first get a subfolder."""
    for role, split in data.splits.items():
        examples, target = split.examples, folder if role == "train" else folder / Path(role).name
        used: set[int | None] = set()
        for index in progress.track(split.stats.rows["index"], "Writing previews"):
            row = examples.problem(index, "").row
            name = index + 1 if row in used else row  # Each shard of a split counts its rows from 1.
            used.add(row)
            with examples.blaming(index):
                for number, source in enumerate(examples[index].images, 1):
                    pixels = images.decode(images.read_bytes(source), source.label)
                    try:
                        target.mkdir(parents=True, exist_ok=True)
                        _write_preview(target / f"{name}-{number}.png", pixels)
                    except OSError as error:
                        raise InputError(
                            f"Cannot write to {target}: {error}. Choose another --preview."
                        ) from error


def _write_preview(path: Path, pixels: np.ndarray) -> None:
    with suppress(OSError, BadRow):  # Whoever wrote it, a file that shows the same picture serves as it is.
        if np.array_equal(images.decode(path.read_bytes(), ""), pixels):
            return
    signature, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    signature.add_text(*ownership.PREVIEW_SIGNATURE)
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1, pnginfo=signature)
    ownership.write(path, buffer.getvalue(), durable=False, option="--preview")
