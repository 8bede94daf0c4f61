"""Fits a run to --time-limit before it starts, or refuses it while its folder is still untouched."""

import math
from contextlib import closing
from itertools import islice

from mlx_stable.core import command_line, events
from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import duration, plural
from mlx_stable.session.answering import Request
from mlx_stable.training.defaults import may_freeze
from mlx_stable.training.timing import rehearsal
from mlx_stable.training.timing.deadline import Deadline, most_that_fit
from mlx_stable.training.timing.rates import timed
from mlx_stable.training.timing.timekeeper import LEAST_ROWS
from mlx_stable.training.trainer import Trainer

_VALIDATION_SHARE = 0.15
"""The most of the limit that one validation may take."""
_ENOUGH_EPOCHS = 3
"""If this many ordinary epochs fit, --auto does not freeze image tokens to make room for more."""
_WORTH_FREEZING = 0.5
"""With more of the work left than this, a first epoch gains nothing, as it also computes the prefixes."""
_USED_SHARE = 0.95
_REHEARSED_UPDATES = 3
_EARLIER_REHEARSALS = 5
_HOPELESS = 2.0
"""A run that seems to need this many times its limit is refused without timing its updates."""


def fit_to_limit(trainer: Trainer) -> None:
    if (deadline := trainer.timekeeper.deadline) is None:
        if trainer.run.saved and (earlier := trainer.run.saved["options"].get("time_limit")):
            events.note(
                f"--time-limit {earlier} held for the command that began this run. This one has no limit."
            )
        return
    with trainer.memory.in_force():
        trainer.memory.load_decoder()
        _rehearse_the_ending(trainer, deadline)
    if trainer.run.saved is not None:
        return
    if trainer.options.auto:
        _shape(trainer, deadline)
    elif not _affordable(trainer):
        raise _too_short(trainer, deadline, 1, "for one update", "")


def _rehearse_the_ending(trainer: Trainer, deadline: Deadline) -> None:
    """Time the loss and the answers, and thin the validation rows if they would take too long."""
    validator, rates = trainer.validator, trainer.rates
    split = validator.split if validator else trainer.loader.split
    if trainer.objective.loss_measures_quality:
        rehearsal.time_reading(trainer.objective, trainer.loader.split, split if validator else None, rates)
    elif trainer.group.is_leader:
        rehearsal.time_answering(trainer.session, split, Request(trainer.options.answer_limit), rates, False)
    if not validator:
        return
    if trainer.group.is_leader:
        trainer.timekeeper.rehearse_scoring(is_warm=False)

    def first_validation(rows: int) -> float:
        return trainer.timekeeper.forecast.validation(rows) + rows * rates.held_out_image

    rows = len(split.stats.rows)
    fit = max(most_that_fit(rows, first_validation, _VALIDATION_SHARE * deadline.seconds), LEAST_ROWS)
    if (fit := trainer.group.gather(fit)[0]) < rows:
        trainer.validate_on(fit)


def _shape(trainer: Trainer, deadline: Deadline) -> None:
    """Freeze image tokens if few epochs fit, and then shorten the run. What the user gave stays."""
    given, per_epoch = trainer.run.settled or (), trainer.sampler.updates_per_epoch
    one_pass = min(per_epoch, trainer.total_steps)
    is_tight = _affordable(trainer) < min(trainer.total_steps, _ENOUGH_EPOCHS * per_epoch)
    can_freeze = not trainer.options.freeze_image_tokens and may_freeze(
        trainer.options, trainer.session.folder
    )
    share = trainer.frozen_work or 1
    if is_tight and can_freeze and "freeze_image_tokens" not in given and share < _WORTH_FREEZING:
        _choose(trainer, f"Too few ordinary epochs fit in {deadline}.", freeze_image_tokens=True)
    needed = trainer.group.gather(trainer.timekeeper.least_limit(trainer.state.progress, one_pass))[0]
    if needed < _HOPELESS * deadline.seconds:
        _rehearse_updates(trainer)
    if (updates := _affordable(trainer)) < one_pass:
        rows = plural(len(trainer.sampler.rows), "row")
        fix = ", train on fewer rows, or leave out --auto to train on as many as fit"
        raise _too_short(trainer, deadline, one_pass, f"for one pass over the {rows}", fix)
    if updates < trainer.total_steps and not {"steps", "epochs"} & set(given):
        epochs = max(math.floor(10 * _USED_SHARE * updates / per_epoch) / 10, 1.0)
        reason = f"That many fit in {deadline}, with the scoring."
        patience = trainer.options.early_stopping
        if patience and patience + 1 >= epochs and "early_stopping" not in given:
            reason += " They are too few for --early-stopping, which it drops."
            patience = None
        _choose(trainer, reason, epochs=epochs, early_stopping=patience)


def _choose(trainer: Trainer, reason: str, **changes: float | None) -> None:
    """The first of the `changes` is the one that is announced."""
    name, value = next(iter(changes.items()))
    events.note(f"--auto now chooses {command_line.spell({name: value})}. {reason}")
    trainer.run.chosen = {*trainer.run.chosen, name} - {name for name in changes if changes[name] is None}
    trainer.reshape(**changes)


def _affordable(trainer: Trainer) -> int:
    trainer.timekeeper.reserve_scoring(trainer.state.progress)
    return trainer.group.gather(trainer.timekeeper.affordable(trainer.state.progress))[0]


def _rehearse_updates(trainer: Trainer) -> None:
    """Time updates that are not committed. They come late in the epoch, so its start stays cold."""
    if trainer.objective.answers_per_row or trainer.adapter.is_updated_in_place:
        return  # One would call the user's rewards, and the other needs the optimizer's whole state.
    loader, sampler = trainer.frozen_loader, trainer.sampler
    last = max(sampler.updates_per_epoch - _REHEARSED_UPDATES, 0)
    # A command that was refused has left its rehearsal's images in the cache, which would flatter this one.
    starts = range(last, -1, -_REHEARSED_UPDATES)[:_EARLIER_REHEARSALS]
    cold = (start for start in starts if not rehearsal.is_cached(loader, next(sampler.updates(start))[0]))
    first = trainer.group.gather(next(cold, last))[0]
    schedule = islice(sampler.updates(first), _REHEARSED_UPDATES)
    with (
        trainer.memory.in_force(),
        closing(loader.prefetch_updates(schedule, trainer.own_batches)) as updates,
    ):
        trainer.memory.load_decoder()
        tracked = events.track(updates, "Timing updates", _REHEARSED_UPDATES)
        for position, (rows, fetched) in enumerate(tracked, first):
            update = trainer.objective.update(rows, fetched, loader, position)
            with timed(loader.features) as spent:
                trainer.step(trainer.state, update)
            trainer.timekeeper.forecast.record_update(
                update, position, spent.seconds + spent.once, spent.once
            )


def _too_short(
    trainer: Trainer, deadline: Deadline, updates: int, purpose: str, other_fixes: str
) -> InputError:
    needed = max(trainer.timekeeper.least_limit(trainer.state.progress, updates), deadline.seconds)
    return InputError(
        f"{deadline} is too short {purpose}. With the start and the scoring, that takes about "
        f"{duration(needed)} here. Give --time-limit {math.ceil(1.2 * needed / 60)}m or more{other_fixes}."
    )
