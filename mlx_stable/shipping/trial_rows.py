"""The rows that an export is judged on. An adapter may hardly move any others."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import numpy as np

from mlx_stable.adapters.files import SavedAdapter
from mlx_stable.config import Options
from mlx_stable.data.example import Example, Turn
from mlx_stable.data.image_index import ImageIndex
from mlx_stable.errors import BadRow, InputError
from mlx_stable.models.folder import ModelFolder
from mlx_stable.pipeline import earlier_run, sample
from mlx_stable.pipeline.tokens import RowTokenizer, TokenizedRow
from mlx_stable.pipeline.vetting import make_tokenizer, open_examples

ROWS = 4
_CANDIDATES = 64


@dataclass(frozen=True)
class TrialRows:
    tokenizer: RowTokenizer
    rows: list[TokenizedRow]
    description: str


def choose(options: Options, folder: ModelFolder, adapter: SavedAdapter) -> TrialRows | None:
    """From --dataset, or the run's data, or the text that run.json kept of it. None if there is none."""
    if options.dataset is not None:
        return _from_data(options, folder, "rows of --dataset")
    if (run := earlier_run.read_run(adapter)) is None:
        return None
    with suppress(InputError, KeyError):
        then = replace(earlier_run.run_options(run), adapter_path=options.adapter_path, cache_dir=None)
        if then.dataset is not None and Path(then.dataset).exists():
            return _from_data(then, folder, "training rows")
    with suppress(InputError, KeyError, TypeError, ValueError):
        tokenizer, image = make_tokenizer(options, folder, date.today()), sample.image()
        examples = [
            Example(tuple(Turn(role, tuple(part or image.source for part in parts)) for role, parts in turns))
            for turns in run["sample_rows"]
        ]
        rows = [tokenizer.tokenize(example, [image] * len(example.images)) for example in examples]
        return TrialRows(tokenizer, rows, "the text of training rows")
    return None


def _from_data(options: Options, folder: ModelFolder, description: str) -> TrialRows:
    options = replace(
        options, objective="sft", beta=Options.beta, validation_dataset=None, validation_split=None
    )
    examples, images = open_examples(options, "export")["train"], ImageIndex(options.cache_path)
    tokenizer, rows, problem = make_tokenizer(options, folder, date.today()), [], None
    for index in np.random.default_rng(0).permutation(len(examples))[:_CANDIDATES]:
        try:
            example = replace(examples[index], rejected=None)
            rows.append(tokenizer.tokenize(example, [images.check(source) for source in example.images]))
        except BadRow as error:
            problem = examples.problem(index, str(error))
        if len(rows) == ROWS:
            break
    if not rows:
        raise InputError(str(problem))
    return TrialRows(tokenizer, rows, description)
