"""Scores a run within --time-limit: on all its rows if they fit, and otherwise on a random part of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlx_stable.core import clock
from mlx_stable.core.wording import plural
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.evaluation.swap import swap_images
from mlx_stable.session.session import Session
from mlx_stable.training.timing.deadline import Deadline, most_that_fit
from mlx_stable.training.timing.forecast import Forecast
from mlx_stable.training.validation import Validator

_FIRST_ROWS = 2
"""These are scored however late it is."""
_FIRST_ROUND_SHARE, _ROUND_SHARE, _LAST_ROUND_SHARE = 0.15, 0.3, 0.7
"""The most of the time left that one round may plan to take, so that a slow round is still in time."""


@dataclass
class ScoringInTime:
    session: Session
    validator: Validator | None
    forecast: Forecast
    deadline: Deadline
    omissions: list[str] = field(default_factory=list)
    """What was left out, in sentences that follow the verdict."""

    def answer(self, found: Assessment, sides: Mapping[str, Any]) -> None:
        """Answer rows in rounds while time remains. In each round, every side gets the same rows."""
        assert self.validator is not None
        validator, session, adapter = self.validator, self.session, self.session.require_adapter()
        rows = np.random.default_rng(0).permutation(validator.split.stats.spread(session.options.score_rows))
        done, slowness = 0, self.forecast.rates.caution
        while count := self._round(len(rows) - done, slowness, is_first=not done):
            started, part = clock.now(), sorted(rows[done : done + count].tolist())
            for side, weights in sides.items():
                # Under its own name the adapter would also be asked about swapped images, in each round.
                own, name = Assessment(found.task), "trained" if side == "adapter" else side
                with adapter.using(weights):
                    own.ask(name, session, validator.split, part, validator.answer_limit)
                answers = [*found.answers.get(side, ()), *own.answers[name]]
                found.answers[side] = sorted(answers, key=lambda answer: answer.index)
            # A quick round may only have met answers in the cache, so it is believed by half.
            slowness = max((clock.now() - started) / (self.forecast.answers(count) or 1), slowness / 2)
            done += count
        if slowness * self.forecast.swapping(done) <= max(self.deadline.seconds_left, 0):
            scored = [row for row in found.answers["adapter"] if row.expected is not None]
            with adapter.using(sides["adapter"]):
                found.swap = swap_images(
                    found.task, session, validator.split, scored, validator.scoring_request
                )
        else:
            self._omit("the test with swapped images was left out")
        wanted = min(session.options.score_rows, len(validator.whole_split.stats.rows))
        if done < wanted:
            self._omit(
                f"only {done:,} of {plural(wanted, 'row')} were scored. mlx-stable eval scores them all"
            )

    def may_audit(self) -> bool:
        if not (has_time := self.forecast.audit() <= max(self.deadline.seconds_left, 0)):
            self._omit(
                "the image features were not read, so there is no classifier and no search for wrong labels"
            )
        return has_time

    def _round(self, most: int, slowness: float, is_first: bool) -> int:
        forecast, seconds = self.forecast, self.deadline.seconds_left
        seconds -= min(forecast.audit(), seconds / 2) + min(slowness * forecast.swapping(), seconds / 2)

        def within(share: float) -> int:
            return most_that_fit(
                most, lambda rows: slowness * forecast.answers(rows), max(share * seconds, 0)
            )

        if is_first:
            return max(within(_FIRST_ROUND_SHARE), min(_FIRST_ROWS, most))
        # Answers share their steps, so a round of fewer than a full set wastes time.
        at_once = self.session.memory.plan.strategy.answers_at_once
        return max(within(_ROUND_SHARE), min(within(_LAST_ROUND_SHARE), at_once))

    def _omit(self, what: str) -> None:
        self.omissions.append(f"To end within {self.deadline}, {what}.")
