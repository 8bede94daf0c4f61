"""Says when a run will end, and cuts it to end within --time-limit.

Rank 0's clock decides for all ranks, and what it decides is kept in the run's `Progress`.
"""

from datetime import datetime, timedelta

from mlx_stable.core import clock, events
from mlx_stable.core.wording import duration
from mlx_stable.session.session import Session
from mlx_stable.training.checkpointing.state import Progress
from mlx_stable.training.timing import rehearsal
from mlx_stable.training.timing.deadline import Deadline, most_that_fit
from mlx_stable.training.timing.forecast import Forecast, Outlook
from mlx_stable.training.update import Update
from mlx_stable.training.validation import Validator

LEAST_ROWS = 8
"""The fewest rows that a limit leaves to validation and to scoring."""
_ROWS_BESIDE_A_PASS = 20
"""Scoring gives way down to this many rows, if that lets the run see all its data."""
_COMPARED_ROWS, _COMPARISON_SHARE = 32, 0.03
_SCORING_SAFETY = 0.15
"""The lengths of the answers are only guessed, so this share more is kept for them."""
_WORTH_REHEARSING_SECONDS = 20.0
_READY = ((2, 60.0), (4, 10.0), (10, 0.0))
"""The first estimate comes after any of these numbers of updates, once they have taken these seconds."""
_NEWS_SHARE, _NEWS_SECONDS = 0.2, 60.0
"""The end is told again if it moves by both this share of the time left and these seconds."""


class Timekeeper:
    def __init__(
        self, session: Session, forecast: Forecast, validator: Validator | None, started: float | None
    ) -> None:
        """`started` is when the command began. It is None for a part of a longer job, which is not timed."""
        self._session, self._validator, self._started = session, validator, started
        self._options, self._group = session.options, session.group
        self.forecast, self._length, self._rates = forecast, forecast.length, forecast.rates
        self.deadline = None
        if started is not None and (limit := self._group.gather(self._options.time_limit)[0]):
            self.deadline = Deadline.after(limit, started)
        self._reserved_rows: int | None = None
        self._updates, self._update_seconds = 0, 0.0
        self._told_end: float | None = None
        self._told_of_cut = False

    def begin(self, progress: Progress) -> None:
        """Cut the run by the rehearsal's rates, so that its warm-up fits and no spare image is encoded."""
        if not self.deadline:
            return
        self.reserve_scoring(progress)
        is_used_up = self._length.is_cut(progress) and self._length.left(progress) <= 0
        if is_used_up and not self._length.has_stalled(progress) and self._agreed(self.affordable(progress)):
            events.note(
                "An earlier time limit ended this run. It goes on from this step of its full schedule."
            )
            progress.cut = None
        self._fit(progress)

    def after_encoding(self) -> None:
        if self._session.memory.plan.strategy.encodes_first:
            self._rates.forget_new_images()

    def after_update(self, progress: Progress, update: Update, seconds: float, on_images: float) -> None:
        if self._started is None:
            return
        self.forecast.record_update(update, progress.position - 1, seconds, on_images)
        self._updates += 1
        self._update_seconds += seconds
        is_first_estimate = self._told_end is None and self._is_ready(progress)
        if is_first_estimate and self._group.is_leader:
            self._prepare_estimate(progress)
        if self.deadline and self._updates > 1:
            self._fit(progress)
        elif self.deadline and not self._agreed(self._has_time_for(seconds)):
            self._cut(progress, 0)  # The first update says little of the pace, but no second one would fit.
        if self._group.is_leader and (is_first_estimate or self._told_end is not None):
            self._tell(progress)

    # What the limit leaves room for

    def affordable(self, progress: Progress) -> int:
        """The most updates that leave time for the run's ending."""
        return most_that_fit(self._length.uncut_left(progress), lambda n: -self._spare(progress, n), 0)

    def reserve_scoring(self, progress: Progress) -> None:
        """Choose how many rows to keep time for. Any time that is left at the end goes to further rows."""
        wanted, forecast = self._wanted_rows, self.forecast

        def rows_within(seconds: float) -> int:
            return most_that_fit(wanted, forecast.scoring, seconds / (1 + _SCORING_SAFETY))

        self._reserved_rows = 0
        # Scoring may take half of the time that it shares with training.
        rows = max(rows_within(self._spare(progress, 1) / 2), min(wanted, LEAST_ROWS))
        first_pass = min(
            forecast.sampler.updates_per_epoch - progress.position, self._length.uncut_left(progress)
        )
        beside = rows_within(self._spare(progress, first_pass)) if first_pass > 0 else wanted
        if beside >= min(wanted, _ROWS_BESIDE_A_PASS):
            rows = min(rows, beside)
        self._reserved_rows = rows

    def least_limit(self, progress: Progress, updates: int) -> float:
        """About the limit that this many updates would need."""
        assert self.deadline is not None
        self._reserved_rows = min(self._wanted_rows, _ROWS_BESIDE_A_PASS if updates > 1 else LEAST_ROWS)
        return self.deadline.seconds - self._spare(progress, updates)

    def may_validate(self, progress: Progress) -> bool:
        """The last resort of a late run is to leave out a validation, so that a few rows can be scored."""
        assert self._validator is not None
        if not self.deadline:
            return True
        seconds = self.forecast.validation(len(self._validator.split.stats.rows)) + self.forecast.samples()
        if not (has_time := self._agreed(self._has_time_for(seconds + self.forecast.save()))):
            message = f"To end within {self.deadline}, step {progress.step} is not validated."
            events.warn(message, "not_validated")
        return bool(has_time)

    def rows_to_compare(self) -> int:
        """How many rows check an adapter that was trained with frozen image tokens alone."""
        rows = self._compared_rows
        if not self.deadline:
            return rows
        if not (rows := self._agreed(rows * self._has_time_for(self.forecast.comparison(rows)))):
            events.warn(
                f"To end within {self.deadline}, the adapter is not checked with image tokens frozen."
            )
        return rows

    def _has_time_for(self, seconds: float) -> bool:
        assert self.deadline is not None
        seconds += self.forecast.scoring(min(self._wanted_rows, LEAST_ROWS))
        return seconds * self._rates.caution <= self.deadline.seconds_left

    def _spare(self, progress: Progress, updates: int) -> float:
        """The seconds to spare if this many more updates are made."""
        assert self.deadline is not None
        rows = self._reserved_rows or 0
        outlook = self.forecast.outlook(progress, updates, rows, self._compared_rows)
        return self.deadline.seconds_to_plan - outlook.total - _SCORING_SAFETY * outlook.scoring

    @property
    def _wanted_rows(self) -> int:
        return min(self._options.score_rows, len(self._validator.split.stats.rows)) if self._validator else 0

    @property
    def _compared_rows(self) -> int:
        if not self._validator:
            return self._session.memory.plan.batch_size
        most = min(_COMPARED_ROWS, len(self._validator.split.stats.rows))
        if not self.deadline:
            return most
        seconds = _COMPARISON_SHARE * self.deadline.seconds
        return max(most_that_fit(most, self.forecast.comparison, seconds), min(most, LEAST_ROWS))

    def _agreed(self, own: int) -> int:
        return int(self._group.gather(own)[0])

    def _fit(self, progress: Progress) -> None:
        if self._length.is_finished(progress):
            return
        left, uncut = self._length.left(progress), self._length.uncut_left(progress)
        fit = max(self._agreed(self.affordable(progress)), progress.step == 0)
        # Cut a little deeper than needed, and lengthen only by a tenth or more, so that noise has no say.
        if fit < left or fit > 1.1 * left + 1:
            self._cut(progress, fit if fit == uncut else fit - fit // 50)

    def _cut(self, progress: Progress, updates: int) -> None:
        if updates != self._length.left(progress):
            progress.cut = self._length.cut_to(progress, updates)
            events.log("cut", end_step=progress.cut.end)

    # The estimate

    def _is_ready(self, progress: Progress) -> bool:
        is_half_over = self._updates >= self._length.left(progress)
        return is_half_over or any(self._updates >= n and self._update_seconds >= s for n, s in _READY)

    def _prepare_estimate(self, progress: Progress) -> None:
        if self._validator and self._outlook(progress).total >= _WORTH_REHEARSING_SECONDS:
            self.rehearse_scoring(is_warm=bool(self._options.samples) and progress.step == self._updates)

    def rehearse_scoring(self, is_warm: bool) -> None:
        """Time some answers, and see which the cache has. `is_warm` says that the model has answered."""
        assert self._validator is not None
        validator, session = self._validator, self._session
        if not (self._wanted_rows or validator.answers_rows):
            return
        request = validator.scoring_request
        if self._rates.prompt is None:
            rehearsal.time_answering(session, validator.split, request, self._rates, is_warm)
        rows = validator.split.stats.spread(self._wanted_rows)
        self._rates.known_base_share = rehearsal.known_base_share(session, validator.split, rows, request)

    def _outlook(self, progress: Progress) -> Outlook:
        updates = max(self._length.left(progress), 0)
        outlook = self.forecast.outlook(progress, updates, self._wanted_rows, self._compared_rows)
        if not self.deadline:
            return outlook
        room = self.deadline.seconds_left - outlook.training - outlook.validation
        return outlook._replace(scoring=max(min(outlook.scoring, room), 0))

    def _tell(self, progress: Progress) -> None:
        assert self._started is not None
        outlook, now = self._outlook(progress), clock.now()
        is_cut = self._length.is_cut(progress)
        if self._told_end is not None and (self._told_of_cut or not is_cut):
            moved = abs(now + outlook.total - self._told_end)
            if moved < max(_NEWS_SHARE * max(outlook.total, self._told_end - now), _NEWS_SECONDS):
                return
        end_step = progress.step + max(self._length.left(progress), 0)
        ends_at = datetime.now().astimezone() + timedelta(seconds=outlook.total)
        sentences = [_describe(outlook, ends_at, is_again=self._told_end is not None)]
        if is_cut:
            decay = ", and its learning rate decays over those" * (self._options.lr_schedule != "constant")
            reason = f"To end within {self.deadline}" if self.deadline else "As an earlier time limit decided"
            sentences.append(
                f"{reason}, it makes about {end_step:,} of its {self._length.total:,} updates{decay}."
            )
        if self._options.early_stopping:
            sentences.append("Early stopping may end it sooner.")
        events.note(
            " ".join(sentences),
            "estimate",
            seconds_left=outlook.total,
            total_seconds=now - self._started + outlook.total,
            ends_at=ends_at.isoformat(timespec="seconds"),
            end_step=end_step,
            is_upper_bound=bool(self._options.early_stopping),
            parts=outlook._asdict(),
        )
        self._told_end = now + outlook.total
        self._told_of_cut |= is_cut


def _describe(outlook: Outlook, ends_at: datetime, is_again: bool) -> str:
    day = "" if ends_at.date() == datetime.now().date() else f" on {ends_at:%A}, {ends_at.day} {ends_at:%B}"
    parts = [f"{duration(seconds)} of {part}" for part, seconds in outlook._asdict().items() if seconds >= 2]
    detail = f": {', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else ""
    verb = "should now end" if is_again else "should end"
    return f"The run {verb} in about {duration(outlook.total)}, at {ends_at:%H:%M}{day}{detail}."
