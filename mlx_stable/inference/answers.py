"""A model's answers to rows of a split, beside the answers that the rows hold."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np

from mlx_stable import progress
from mlx_stable.inference.decoding import Prompt
from mlx_stable.inference.generation import generate
from mlx_stable.processing.answer_key import unanswered
from mlx_stable.processing.loader import FetchedBatch, Loader
from mlx_stable.processing.sampler import in_batches
from mlx_stable.processing.split import Split
from mlx_stable.tasks.base import Answer


def _spellings(choices: Sequence[str]) -> list[list[str]]:
    """An untrained model writes "Cat." for "cat". A capital that makes another choice is not credited."""
    taken, spellings = set(choices), []
    for choice in choices:
        capitalised = choice[:1].upper() + choice[1:]
        capitalised = choice if capitalised in taken else capitalised
        spellings.append(list(dict.fromkeys([choice, capitalised, capitalised.removesuffix(".") + "."])))
    return spellings


def by_choice(choices: Sequence[str], probabilities: Sequence[float]) -> dict[str, float]:
    """Adds up each choice's share of the probabilities of `choice_ids`."""
    each, pairs = iter(probabilities), zip(choices, _spellings(choices), strict=True)
    return {choice: sum(islice(each, len(own))) for choice, own in pairs} if probabilities else {}


def choice_ids(split: Split, index: int, choices: Sequence[str]) -> list[np.ndarray]:
    """None are weighed for a row whose answer comes after reasoning, or before another turn."""
    last = split.examples[index].turns[-1] if choices else None
    if last is None or last.reasoning or "</think>" in last.text or last.role != "assistant":
        return []
    return [split.require_tokenizer().answer_ids(text) for own in _spellings(choices) for text in own]


def answer_rows(
    loader: Loader,
    rows: list[int],
    max_new_tokens: int,
    rows_at_once: int,
    label: str,
    choices: Sequence[str] = (),
    brief: bool = False,
) -> list[Answer]:
    """In the order of `rows`. `brief` gives up on an answer that is far longer than the expected one."""
    model, split, answers = loader.features.model, loader.split, dict[int, Answer]()
    # Rows with the same images go one after another, so that those are read once.
    found = split.stats.rows[np.searchsorted(split.stats.rows["index"], rows)]
    ordered = found["index"][np.argsort(found["group"], kind="stable")].tolist()

    def prompts(batches: Iterable[FetchedBatch]) -> Iterator[Prompt]:
        for batch in (one.only(n) for one in map(loader.assemble, batches) for n in range(len(one.rows))):
            index, row = batch.indices[0], batch.rows[0]
            with split.examples.blaming(index):
                if (answer := unanswered(split, index, row)) is None:
                    continue
                answers[index], weighed = answer, choice_ids(split, index, choices)
            enough = 2 * (len(row.token_ids) - row.answer_starts[-1]) + 8
            yield Prompt.of(
                model, batch, index, min(max_new_tokens, enough) if brief else max_new_tokens, weighed
            )

    tokenizer, at_once = split.require_tokenizer(), min(rows_at_once, len(rows))
    with closing(loader.prefetch(in_batches(ordered, loader.features.images_at_once))) as batches:
        for done in progress.track(
            generate(model, prompts(batches), tokenizer.stop_ids, at_once), label, len(rows)
        ):
            answers[done.number] = replace(
                answers[done.number],
                answer=tokenizer.answer_text(done.token_ids),
                token_ids=done.all_token_ids,
                log_probability=done.log_probability,
                is_cut=done.stop_token is None,
                probabilities=by_choice(choices, done.probabilities),
            )
    return [answers[index] for index in rows if index in answers]
