"""Validates during a run, and keeps track of the best weights."""

import math
import time
from itertools import chain
from typing import Any

from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.core.options import ValidationOptions
from mlx_stable.core.wording import excerpt, plural
from mlx_stable.processing.tokens import TokenizedRow
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.session.answering import Request
from mlx_stable.tasks.base import share
from mlx_stable.training.checkpointing.state import Progress, State
from mlx_stable.training.objectives.base import Objective
from mlx_stable.training.scorer import mean_metrics


def require_rows_to_validate(options: ValidationOptions, data: ValidatedData) -> None:
    wants_samples = options.samples not in (0, ValidationOptions.samples)
    is_wanted = (
        options.early_stopping or options.validate_every or wants_samples or options.best_by == "score"
    )
    if is_wanted and "validation" not in data.splits:
        raise InputError(
            "--early-stopping, --validate-every, --best-by and --samples need validation data. "
            "Give --validation-dataset or --validation-fraction."
        )


def standing(loss: float | None, score: float | None) -> tuple[float, float]:
    """Higher is better: any score decides, and then any loss."""
    return (-math.inf, -math.inf) if loss is None and score is None else (score or 0.0, -(loss or 0.0))


def deciding(metrics: dict[str, float | None]) -> tuple[float | None, float | None]:
    """The loss, and the score or else the reward. Beside a loss that is not finite, no score counts."""
    if "loss" in metrics and metrics["loss"] is None:
        return None, None
    return metrics.get("loss"), metrics.get("score", metrics.get("reward"))


class Validator:
    def __init__(self, objective: Objective, data: ValidatedData, updates_per_epoch: int) -> None:
        self.objective, self.session, self.options = objective, objective.session, objective.session.options
        self.split, self.task, self.updates_per_epoch = (
            data.splits["validation"],
            data.task,
            updates_per_epoch,
        )
        self.seen_in_training = data.seen_in_training("validation")
        self.answer_limit = self.options.answer_limit
        if (
            not objective.answers_per_row
        ):  # A model that rambles is cut off well past the data's longest answer.
            longest = max(int(split.stats.rows["supervised"].max()) for split in data.splits.values())
            self.answer_limit = min(self.answer_limit, longest + longest // 2 + 4)

    def measure(self, position: int) -> dict[str, float | None]:
        """The metrics of the installed weights."""
        split, group, objective = self.split, self.session.group, self.objective
        metrics: dict[str, float | None] = {}
        if objective.loss_measures_quality:
            metrics = mean_metrics(
                objective, self.session.loader(split), split.stats.by_length(), "Validating"
            )
        if not (scores := self.options.best_by == "score") and objective.loss_measures_quality:
            return metrics
        rows = split.stats.spread(self.options.score_rows or len(split.stats.rows))[group.rank :: group.size]
        request = Request(self.answer_limit, self.task.choices if scores else ())
        answers = self.session.answer_all(split, rows, request, "Answering")
        for name, own in objective.answer_metrics(split, answers, position).items():
            values = list(chain.from_iterable(group.gather(own)))
            metrics[name] = share(sum(values), len(values))
        if scores:
            own_tallies = [self.task.tally(answer) for answer in answers if answer.expected is not None]
            tallies = list(chain.from_iterable(group.gather(own_tallies)))
            metrics["score"] = share(sum(tally[0] for tally in tallies), sum(tally[1] for tally in tallies))
        return metrics

    def is_due(self, progress: Progress, finished: bool) -> bool:
        every = self.options.validate_every
        on_schedule = progress.step % every == 0 if every else progress.position % self.updates_per_epoch == 0
        return (finished or on_schedule) and progress.validated_step != progress.step

    def validate(self, state: State) -> None:
        progress, started = state.progress, time.perf_counter()
        loss, score = deciding(metrics := self.measure(progress.position))
        # Step 0 is never the best: that would be no adapter at all.
        is_best = progress.step > 0 and standing(loss, score) > standing(
            progress.best_loss, progress.best_score
        )
        figures = [f"{name} {'not finite' if v is None else f'{v:.4f}'}" for name, v in metrics.items()]
        if self.seen_in_training:
            figures.append(f"with {plural(self.seen_in_training, 'row')} seen in training")
        mark = " (best so far)" if is_best else ""
        events.note(f"Validation after step {progress.step}: {', '.join(figures)}{mark}")
        samples = self._samples() if self.session.group.is_leader and (is_best or progress.step == 0) else []
        # Only now, so that a failure above leaves a state from which a resume validates again.
        progress.validated_step = progress.step
        if progress.step == 0:
            progress.baseline_loss = loss
        elif is_best:
            progress.best_loss, progress.best_step, progress.validations_without_gain = loss, progress.step, 0
            state.best_weights, progress.best_score = state.weights, score
        else:
            progress.validations_without_gain += 1
        events.log(
            "validation",
            **{f"validation_{name}": value for name, value in metrics.items()},
            is_best=is_best,
            samples=samples,
            seconds=time.perf_counter() - started,
        )

    def _samples(self) -> list[dict[str, Any]]:
        def twice_the_right_answer(row: TokenizedRow) -> int:
            return 2 * (len(row.token_ids) - row.answer_starts[-1]) + 8

        shorten = None if self.objective.answers_per_row else twice_the_right_answer
        rows, request = (
            self.split.stats.spread(self.options.samples),
            Request(self.options.answer_limit, shorten=shorten),
        )
        samples = self.session.answer_all(self.split, rows, request, "Answering samples")
        for sample in samples:
            expected = "" if sample.expected is None else f" for {excerpt(sample.expected)}"
            events.note(f"  row {sample.row}: {excerpt(sample.answer)}{expected}")
        return [
            {
                name: getattr(sample, name)
                for name in ("index", "file", "row", "question", "expected", "answer")
            }
            | {
                "accepted": list(sample.accepted),
                "correct": None if sample.expected is None else self.task.is_right(sample),
            }
            for sample in samples
        ]
