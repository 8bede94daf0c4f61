"""Validates during a run, and keeps track of the best weights."""

import math
import time
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mlx_stable import console
from mlx_stable.config import Options
from mlx_stable.errors import InputError
from mlx_stable.options import ValidationOptions
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.tasks.base import Task, share
from mlx_stable.training.callbacks import Log
from mlx_stable.training.checkpointing.state import Progress, State
from mlx_stable.training.scorer import Scorer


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
    if options.best_by == "score" and not options.score_rows:
        raise InputError("--best-by score needs rows to score. Raise --score-rows above 0.")


def standing(loss: float | None, score: float | None) -> tuple[float, float]:
    """Higher is better: any score decides, and then any loss."""
    return (-math.inf, -math.inf) if loss is None and score is None else (score or 0.0, -(loss or 0.0))


def deciding(metrics: dict[str, float | None]) -> tuple[float | None, float | None]:
    """The loss, and the score or else the reward. Beside a loss that is not finite, no score counts."""
    if "loss" in metrics and metrics["loss"] is None:
        return None, None
    return metrics.get("loss"), metrics.get("score", metrics.get("reward"))


@dataclass
class Validator:
    options: Options
    scorer: Scorer
    updates_per_epoch: int
    seen_in_training: int | None
    log: Log
    task: Task
    longest_answer: int
    """In tokens. A model that rambles is cut off well past the longest answer of the data."""

    def measure(self, position: int) -> dict[str, float | None]:
        """Of the installed weights. An objective that samples has a "reward" in place of a "loss"."""
        split, group, objective = self.scorer.loader.split, self.scorer.group, self.scorer.objective
        samples, scores = objective.supervision.samples, self.options.best_by == "score"
        metrics = {} if samples else self.scorer(split.stats.by_length(), "Validating")
        if not (samples or scores):
            return metrics
        rows = split.stats.spread(self.options.score_rows or len(split.stats.rows))[group.rank :: group.size]
        answers = self.scorer.answer(
            rows, self.longest_answer, "Answering", self.task.choices if scores else ()
        )
        if samples:
            rewards = list(chain.from_iterable(group.gather(objective.rewards(split, answers, position))))
            metrics["reward"] = share(sum(rewards), len(rewards))
        if scores:
            own = [self.task.tally(one) for one in answers if one.expected is not None]
            tallies = list(chain.from_iterable(group.gather(own)))
            metrics["score"] = share(sum(one[0] for one in tallies), sum(one[1] for one in tallies))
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
            figures.append(f"with {console.plural(self.seen_in_training, 'row')} seen in training")
        mark = " (best so far)" if is_best else ""
        console.note(f"Validation after step {progress.step}: {', '.join(figures)}{mark}")
        samples = self._samples() if self.scorer.group.is_leader and (is_best or progress.step == 0) else []
        # Only now, so that a failure above leaves a state from which a resume validates again.
        progress.validated_step = progress.step
        if progress.step == 0:
            progress.baseline_loss = loss
        elif is_best:
            progress.best_loss, progress.best_step, progress.validations_without_gain = loss, progress.step, 0
            state.best_weights, progress.best_score = state.weights, score
        else:
            progress.validations_without_gain += 1
        self.log.record(
            "validation",
            **{f"validation_{name}": value for name, value in metrics.items()},
            is_best=is_best,
            samples=samples,
            seconds=time.perf_counter() - started,
        )

    def _samples(self) -> list[dict[str, Any]]:
        options = self.options
        rows = self.scorer.loader.split.stats.spread(options.samples)
        samples = self.scorer.answer(
            rows,
            options.answer_limit,
            "Answering samples",
            brief=not self.scorer.objective.supervision.samples,
        )
        for sample in samples:
            expected = "" if sample.expected is None else f" for {console.excerpt(sample.expected)}"
            console.note(f"  row {sample.row}: {console.excerpt(sample.answer)}{expected}")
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
