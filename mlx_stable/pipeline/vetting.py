"""Opens the data that the options name, and surveys it. `check` reports this, and training requires it."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal

import numpy as np

from mlx_stable import console
from mlx_stable.adapters.inherit import saved_columns
from mlx_stable.config import Options
from mlx_stable.data.containers import Container
from mlx_stable.data.dataset import Examples
from mlx_stable.data.image_index import ImageIndex
from mlx_stable.data.layouts import Layout
from mlx_stable.data.locator import ImageLocator
from mlx_stable.data.tables import Table
from mlx_stable.errors import InputError, Problem
from mlx_stable.models.folder import ModelFolder
from mlx_stable.pipeline.processor_tokens import ProcessorTokenizer
from mlx_stable.pipeline.survey import Survey, survey
from mlx_stable.pipeline.tokens import RowTokenizer

_LISTED_PER_MESSAGE = 5

Purpose = Literal["train", "check", "score"]


@dataclass
class VettedData:
    examples: dict[str, Examples]
    """By role: "train" for the split that the command works on, any "validation", then any other."""
    surveys: dict[str, Survey]
    images: ImageIndex
    tokenizer: RowTokenizer | None

    @property
    def problems(self) -> list[Problem]:
        return list(dict.fromkeys(problem for found in self.surveys.values() for problem in found.problems))

    @property
    def warnings(self) -> list[Problem]:
        return [warning for found in self.surveys.values() for warning in found.warnings]

    def require_usable(self, skip_bad_rows: bool) -> None:
        """Print the warnings, and refuse the data if it has problems that may not be skipped."""
        for warning in self.warnings:
            console.warn(str(warning))
        if not self.problems:
            return
        count, listing = console.plural(len(self.problems), "row"), list_problems(self.problems)
        if not all(len(found.rows) for found in self.surveys.values()):
            raise InputError(f"{count} cannot be used, which leaves none:\n{listing}")
        if not skip_bad_rows:
            raise InputError(
                f"{count} cannot be used:\n{listing}\nMend them, or pass --skip-bad-rows to use the rest."
            )
        console.warn(f"Leaving out {count}:\n{listing}")


def list_problems(problems: list[Problem]) -> str:
    """A line for each problem. Where many rows have the very same one, the later rows share a line."""
    alike: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        alike.setdefault((problem.file, problem.message), []).append(problem)
    lines = []
    for first_few, rest in (
        (same[:_LISTED_PER_MESSAGE], same[_LISTED_PER_MESSAGE:]) for same in alike.values()
    ):
        lines += [f"  {problem}" for problem in first_few]
        if rest:
            rows = ", ".join(str(problem.row) for problem in rest[:20]) + (", ..." if len(rest) > 20 else "")
            lines.append(f"    and the same in {console.plural(len(rest), 'more row')}: {rows}")
    return "\n".join(lines)


def vet(options: Options, folder: ModelFolder | None, today: date, purpose: Purpose = "train") -> VettedData:
    """To "check" takes in every split, and to "score" just one, whose rows may lack answers."""
    cache_dir = options.cache_path
    if options.image_root is not None and not Path(options.image_root).expanduser().is_dir():
        raise InputError(f"--image-root {options.image_root} is not a folder. Check the path.")
    locator = ImageLocator(
        Path(options.image_root).expanduser() if options.image_root else None,
        cache_dir / "downloads" if options.fetch_image_urls else None,
    )
    layout = Layout(
        locator,
        options.prompt,
        options.answer_column,
        options.image_column,
        saved_columns(options.adapter_path),
        wants_pairs=options.objective != "sft",
        only_checking=purpose == "check",
        answers_are_optional=purpose == "score",
    )
    examples = {role: Examples(table, layout) for role, table in _tables(options, purpose).items()}
    tokenizer = None if folder is None else make_tokenizer(options, folder, today)
    images = ImageIndex(cache_dir)
    surveys = {role: survey(rows, images, tokenizer, options.workers) for role, rows in examples.items()}
    if options.validation_fraction and len(surveys["train"].rows):
        if (parts := surveys["train"].hold_out(options.validation_fraction, options.seed)) is None:
            raise InputError("--validation-fraction needs at least two rows that share no image. Add rows.")
        surveys["train"], surveys["validation"] = parts
        examples["validation"] = examples["train"]
    for role in list(surveys)[1:]:
        _warn_of_overlap(examples[role], surveys[role], surveys["train"])
    return VettedData(examples, surveys, images, tokenizer)


def make_tokenizer(options: Options, folder: ModelFolder, today: date) -> RowTokenizer:
    kind = RowTokenizer if folder.family.has_fast_paths else ProcessorTokenizer
    tokenizer = kind(
        folder, not options.no_image_splitting, options.max_image_size, options.max_seq_length, today
    )
    # A prompt that attends both ways can see the very tokens that it would be asked to predict.
    tokenizer.learns_prompts = options.objective == "orpo" and not folder.family.two_way_prompt
    return tokenizer


def _tables(options: Options, purpose: Purpose) -> dict[str, Table]:
    container = Container(options.dataset)
    preferred = ["validation", "test"] if purpose == "score" else []
    tables = {
        "train": container.select(options.split, next(filter(container.find_split, preferred), "train"))
    }
    if options.validation_dataset is not None:
        tables["validation"] = Container(options.validation_dataset).select(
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


def _warn_of_overlap(examples: Examples, held_out: Survey, train: Survey) -> None:
    seen = held_out.images["index"][np.isin(held_out.images["content"], train.images["content"])]
    if len(seen):
        count = console.plural(len(np.unique(seen)), "such row")
        message = (
            f"the same image is in the training data ({count}), which flatters validation scores. "
            "Remove it from one."
        )
        held_out.warnings.append(examples.problem(seen[0], message))
