"""The loss and the generated answers on rows that are not trained on."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import mlx.core as mx

from mlx_stable.pipeline.generation import generate
from mlx_stable.pipeline.loader import in_batches
from mlx_stable.training.ranks import Ranks
from mlx_stable.training.workbench import Workbench


@dataclass(frozen=True)
class Answer:
    index: int
    file: str
    row: int | None
    question: str
    expected: str | None
    answer: str


def mean_metrics(
    bench: Workbench, role: str, rows: list[int], batch_size: int, ranks: Ranks
) -> dict[str, float | None]:
    """The objective's metrics under the installed weights. One that is not finite is None."""
    forward, loader = bench.forward, bench.loader(role)
    mean_supervised = bench.data.surveys[role].mean_supervised(rows)
    totals = {name: mx.array(0.0) for name in (*forward.objective.metrics, "count")}
    with closing(loader.prefetch(ranks.batches(rows, batch_size))) as batches:
        for fetched in batches:
            added = forward.evaluate(loader.assemble(fetched), mean_supervised)
            if not mx.isfinite(added["loss"]):
                with bench.model.precision.widened(), bench.features.bypassing_cache():
                    added = forward.evaluate(loader.load(fetched.indices), mean_supervised)
            totals = {name: totals[name] + value for name, value in added.items()}
            mx.eval(totals)
    totals = ranks.add(totals)
    count = totals.pop("count")
    means = {name: float(total / count) for name, total in totals.items()}
    return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}


def answers(bench: Workbench, role: str, rows: list[int], brief: bool = False) -> Iterator[Answer]:
    """`brief` gives up on an answer that is already far longer than the expected one."""
    loader = bench.loader(role)
    examples = loader.split.examples
    with closing(loader.prefetch(in_batches(rows, 1))) as batches:
        for fetched in batches:
            index, row = fetched.indices[0], fetched.rows[0]
            example, place = examples[index], examples.problem(index, "")
            spoken = [number for number, turn in enumerate(example.turns) if turn.role == "assistant"]
            if not (spoken := [number for number in spoken if number >= example.prompt_turns]):
                continue
            last = spoken[len(row.answer_starts) - 1]  # Truncation may have cut the later ones.
            limit = bench.options.max_new_tokens
            limit = min(limit, 2 * (len(row.token_ids) - row.answer_starts[-1]) + 8) if brief else limit
            text = generate(bench.model, bench.tokenizer, loader.assemble(fetched), limit)
            expected = example.turns[last].text if example.has_answer else None
            yield Answer(index, place.file, place.row, example.turns[last - 1].text, expected, text)
