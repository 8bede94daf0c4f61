"""A model's answers to rows of a split, beside the answers that the rows hold."""

from contextlib import closing
from dataclasses import dataclass

from mlx_stable import progress
from mlx_stable.inference.generation import generate
from mlx_stable.models.base import Model
from mlx_stable.processing.loader import Loader


@dataclass(frozen=True)
class Answer:
    index: int
    file: str
    row: int | None
    question: str
    expected: str | None
    answer: str


def answer_rows(
    model: Model, loader: Loader, rows: list[int], max_new_tokens: int, label: str, brief: bool = False
) -> list[Answer]:
    """`brief` gives up on an answer that is already far longer than the expected one."""
    split, answers = loader.split, []
    with closing(loader.prefetch([row] for row in rows)) as batches:
        for fetched in progress.track(batches, label, len(rows)):
            index, row = fetched.indices[0], fetched.rows[0]
            example, place = split.examples[index], split.examples.problem(index, "")
            spoken = [number for number, turn in enumerate(example.turns) if turn.role == "assistant"]
            if not (spoken := [number for number in spoken if number >= example.prompt_turns]):
                continue
            last = spoken[len(row.answer_starts) - 1]  # Truncation may have cut the later ones.
            enough = 2 * (len(row.token_ids) - row.answer_starts[-1]) + 8
            limit = min(max_new_tokens, enough) if brief else max_new_tokens
            text = generate(model, split.require_tokenizer(), loader.assemble(fetched), limit)
            expected = example.turns[last].text if example.has_answer else None
            answers.append(Answer(index, place.file, place.row, example.turns[last - 1].text, expected, text))
    return answers
