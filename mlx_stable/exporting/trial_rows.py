"""The rows that an export is judged on. An adapter may hardly move any others."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from mlx_stable.adapters.files import SavedAdapter
from mlx_stable.config import Options
from mlx_stable.data.example import Example, Turn
from mlx_stable.data.image_index import CheckedImage, ImageIndex
from mlx_stable.errors import BadRow, InputError
from mlx_stable.inference import sample_chat
from mlx_stable.inference.model import InferenceModel
from mlx_stable.processing import earlier_run
from mlx_stable.processing.opening import open_examples
from mlx_stable.processing.tokens import RowTokenizer

TrialRows = list[tuple[Example, list[CheckedImage]]]

ROWS = 4
_CANDIDATES = 64


def choose(
    options: Options, inference: InferenceModel, adapter: SavedAdapter
) -> tuple[TrialRows, str] | None:
    """With their description. From --dataset, or the run's data, or the text that run.json kept of it."""
    if options.dataset is not None:
        return _from_data(options, inference.tokenizer), "rows of --dataset"
    if (run := earlier_run.read_run(adapter)) is None:
        return None
    with suppress(InputError, KeyError):
        then = replace(earlier_run.run_options(run), adapter_path=options.adapter_path, cache_dir=None)
        if earlier_run.is_on_disk(then):
            then = replace(then, validation_dataset=None, validation_split=None)
            return _from_data(then, inference.tokenizer), "training rows"
    with suppress(InputError, LookupError, TypeError, ValueError):
        image = sample_chat.image()
        examples = [
            Example(tuple(Turn(role, tuple(part or image.source for part in parts)) for role, parts in turns))
            for turns in run["sample_rows"]
        ]
        trial = [(example, [image] * len(example.images)) for example in examples]
        for row in trial:
            inference.tokenizer.tokenize(*row)
        return trial, "the text of training rows"
    return None


def _from_data(options: Options, tokenizer: RowTokenizer) -> TrialRows:
    examples, images = open_examples(options, "export")["train"], ImageIndex(options.cache_path)
    rows, problem = [], None
    for index in np.random.default_rng(0).permutation(len(examples))[:_CANDIDATES]:
        try:
            example = replace(examples[index], rejected=None)
            tokenizer.tokenize(example, checked := [images.check(source) for source in example.images])
            rows.append((example, checked))
        except BadRow as error:
            problem = examples.problem(index, str(error))
        if len(rows) == ROWS:
            break
    if not rows:
        raise InputError(str(problem))
    return rows
