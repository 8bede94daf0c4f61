"""Times a few rows of the work that comes late in a run. Nothing here changes what is learned."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlx_stable.core import clock, events
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.split import Split
from mlx_stable.session.answering import Request
from mlx_stable.session.session import Session
from mlx_stable.training.objectives.base import Objective
from mlx_stable.training.scorer import mean_metrics
from mlx_stable.training.timing.forecast import prompt_tokens
from mlx_stable.training.timing.rates import Rates, timed

_ROWS = 4
_ANSWER_TOKENS = 8
_LOOKED_UP_ROWS = 32


def _stats(split: Split, rows: list[int]) -> np.ndarray:
    return split.stats.rows[np.isin(split.stats.rows["index"], rows)]


def is_cached(loader: Loader, index: int) -> bool:
    """Whether the cache has the row's frozen prefix, or else all its images."""
    features, row = loader.features, loader.split.tokenize(index)
    if features.cache is None:
        return False
    if loader.prefixes and loader.freezes(row):
        return features.cache.entry_bytes(loader.prefixes.key(row)) > 0
    return all(features.cache.entry_bytes(features.key(placed)) for placed in row.images)


def time_reading(objective: Objective, train: Split, held_out: Split | None, rates: Rates) -> None:
    """Time the loss on a few rows, after one that pays for loading and compiling. All ranks take part.

    Rows that are not in the cache come first, so that the vision tower is timed if the run will need it.
    """
    session, splits = objective.session, [held_out or train, train]
    samples = [split.stats.spread(_LOOKED_UP_ROWS) for split in splits]
    own = [
        [index for index in sample if not is_cached(session.loader(split), index)]
        for split, sample in zip(splits, samples, strict=True)
    ]
    cold = session.group.gather(own)[0]
    shares = [len(rows) / len(sample) for rows, sample in zip(cold, samples, strict=True)]
    colder = shares.index(max(shares))
    split, count = splits[colder], 1 + _ROWS * session.group.size
    first, *rows = list(dict.fromkeys([*cold[colder], *split.stats.spread(count)]))[:count]
    for part in ([first], rows or [first]):
        with timed(session.features) as spent:
            mean_metrics(objective, session.loader(split), part, "Timing the loss")
    rates.reading = spent.seconds / float(_stats(split, part)["tokens"].sum())
    an_image = spent.once / max(len(set(part) & set(cold[colder])), 1)
    rates.held_out_image, rates.rehearsed_image = (share * an_image for share in shares)


def time_answering(session: Session, split: Split, request: Request, rates: Rates, is_warm: bool) -> None:
    """Time the start of a few answers, on this rank alone. The first token parts reading from generating."""
    first, *others = split.stats.spread(1 + _ROWS)
    rows = others[: session.memory.plan.strategy.answers_at_once] or [first]
    limit, hits = min(request.limit, _ANSWER_TOKENS), session.features.hits
    token_times: list[float] = []
    request = replace(request, limit=limit, on_text=lambda _: token_times.append(clock.now()))
    with events.phase("Timing answers"):
        if not is_warm:
            list(session.answer(split, [first], replace(request, limit=min(limit, 2), on_text=None)))
        with timed(session.features) as spent:
            answers = [answer for answer in session.answer(split, rows, request) if not answer.error]
            ended = clock.now()
    session.features.hits = hits
    if not answers:
        return
    # A step is queued before the token before it is read, so the first step ends before any text comes.
    steps = min(max(len(answer.token_ids) for answer in answers), limit - 1)
    a_step = (ended - token_times[0]) / (steps - 1) if steps > 1 and token_times else 0.0
    tokens = prompt_tokens(_stats(split, [answer.index for answer in answers]))
    rates.prompt = max(spent.seconds - steps * a_step, 0) / tokens / rates.slowdown
    if rates.reading is None:
        rates.held_out_image = rates.rehearsed_image = spent.once / len(rows)
    if a_step:
        # An answer adds about what a token of a prompt costs. The rest of a step is shared by all answers.
        a_step /= rates.slowdown
        rates.decoded_token = min(rates.reading or rates.prompt, a_step / len(answers))
        rates.decoding_step = a_step - rates.decoded_token * len(answers)


def known_base_share(session: Session, split: Split, rows: Sequence[int], request: Request) -> float:
    """The share of these rows whose answers by the base model are in the cache."""
    adapter = session.require_adapter()
    cache = session.answer_cache(split, request, adapter.digest(adapter.base))
    sample = rows[:: len(rows) // _LOOKED_UP_ROWS + 1]
    return sum(cache.get(index) is not None for index in sample) / max(len(sample), 1)
