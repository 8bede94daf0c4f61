"""Opens the data that the options name, with the right way to read its rows."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from mlx_stable.adapters.inherit import saved_columns
from mlx_stable.config import Options
from mlx_stable.data.columns import canonical
from mlx_stable.data.containers import Container
from mlx_stable.data.dataset import Examples
from mlx_stable.data.locator import ImageLocator
from mlx_stable.data.objects import BoxReading
from mlx_stable.data.row_format import RowFormat
from mlx_stable.data.tables import Table
from mlx_stable.data.usual_prompt import UsualPrompt
from mlx_stable.data.values import composed
from mlx_stable.errors import InputError
from mlx_stable.options import split_columns
from mlx_stable.processing.earlier_run import recorded_task
from mlx_stable.tasks.box_styles import STYLES
from mlx_stable.tasks.detection import Detection

Purpose = Literal["train", "check", "score", "export"]


def open_examples(
    options: Options, purpose: Purpose, pairs: bool = False, box_style: str = "plain"
) -> dict[str, Examples]:
    row_format, tables = make_row_format(options, purpose, pairs), _tables(options, purpose)
    is_known = "prompt" in row_format.saved and isinstance(recorded_task(options), Detection)
    if not is_known and (found := Examples(tables["train"], row_format).box_classes) is not None:
        prompt = UsualPrompt(STYLES[box_style].prompt(row_format.classes or found)).as_option
        row_format = replace(row_format, saved={**row_format.saved, "prompt": prompt})
    return {role: Examples(table, row_format) for role, table in tables.items()}


def open_container(dataset: object, options: Options) -> Container:
    return Container(dataset, options.encoding, wants_boxes=options.task == "detection")


def make_row_format(options: Options, purpose: Purpose, pairs: bool = False) -> RowFormat:
    cache_dir = options.cache_path
    if options.image_root is not None and not Path(options.image_root).expanduser().is_dir():
        raise InputError(f"--image-root {options.image_root} is not a folder. Check the path.")
    locator = ImageLocator(
        Path(options.image_root).expanduser() if options.image_root else None,
        cache_dir / "downloads" if options.fetch_image_urls else None,
    )
    samples = options.objective == "grpo"
    return RowFormat(
        locator,
        options.prompt,
        options.answer_column,
        options.image_column,
        saved_columns(options.adapter_path),
        tuple(map(canonical, split_columns(options.ignore_columns))),
        wants_pairs=pairs,
        only_checking=purpose in ("check", "export"),
        answers_are_optional=purpose == "score" or samples,
        passes_columns_on=samples and any(":" in name for name in split_columns(options.reward)),
        needs_questions=samples,
        boxes=BoxReading(options.task, options.box_format, options.box_frame),
        classes=tuple(composed(name).strip() for name in split_columns(options.classes)),
    )


def _tables(options: Options, purpose: Purpose) -> dict[str, Table]:
    container = open_container(options.dataset, options)
    preferred = ["validation", "test"] if purpose == "score" else []
    tables = {
        "train": container.select(options.split, next(filter(container.find_split, preferred), "train"))
    }
    if options.validation_dataset is not None:
        tables["validation"] = open_container(options.validation_dataset, options).select(
            options.validation_split, "validation"
        )
    elif options.validation_split is not None:
        tables["validation"] = container.select(options.validation_split, "train")
    elif (
        purpose != "score"
        and not options.validation_fraction
        and (own := container.find_split("validation"))
        and own not in (options.split or "")
        and len(container.splits) > 1
    ):
        tables["validation"] = container.select(own, own)
    if purpose == "check" and options.split is None:
        for name in container.splits:
            if (table := container.select(name, name)) not in tables.values():
                tables.setdefault(name, table)
    for role, table in tables.items():
        if not len(table):
            raise InputError(
                f"The {role} data from {container.name} has no rows. Check the file, and any slice of it."
            )
    return tables
