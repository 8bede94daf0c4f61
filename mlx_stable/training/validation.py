"""Validates during a run, and keeps track of the best weights."""

import time
from dataclasses import asdict, dataclass

from mlx_stable import console
from mlx_stable.config import Options
from mlx_stable.errors import InputError
from mlx_stable.inference.answers import Answer
from mlx_stable.options import ValidationOptions
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.training.callbacks import Log
from mlx_stable.training.checkpointing.state import Progress, State
from mlx_stable.training.scorer import Scorer


def require_rows_to_validate(options: ValidationOptions, data: ValidatedData) -> None:
    wants_samples = options.samples not in (0, ValidationOptions.samples)
    if "validation" not in data.splits and (
        options.early_stopping or options.validate_every or wants_samples
    ):
        raise InputError(
            "--early-stopping, --validate-every and --samples need validation data. "
            "Give --validation-dataset or --validation-fraction."
        )


@dataclass
class Validator:
    options: Options
    scorer: Scorer
    updates_per_epoch: int
    seen_in_training: int | None
    log: Log

    def is_due(self, progress: Progress, finished: bool) -> bool:
        every = self.options.validate_every
        on_schedule = progress.step % every == 0 if every else progress.position % self.updates_per_epoch == 0
        return (finished or on_schedule) and progress.validated_step != progress.step

    def validate(self, state: State) -> None:
        progress, started = state.progress, time.perf_counter()
        metrics = self.scorer(self.scorer.loader.split.stats.by_length(), "Validating")
        loss, best = metrics["loss"], progress.best_loss
        # Step 0 is never the best: that would be no adapter at all.
        is_best = progress.step > 0 and loss is not None and (best is None or loss < best)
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
            state.best_weights = state.weights
        else:
            progress.validations_without_gain += 1
        self.log.record(
            "validation",
            **{f"validation_{name}": value for name, value in metrics.items()},
            is_best=is_best,
            samples=[asdict(sample) for sample in samples],
            seconds=time.perf_counter() - started,
        )

    def _samples(self) -> list[Answer]:
        options = self.options
        rows = self.scorer.loader.split.stats.spread(options.samples)
        samples = self.scorer.answer(rows, options.max_new_tokens, "Answering samples", brief=True)
        for sample in samples:
            answer, expected = console.excerpt(sample.answer), console.excerpt(sample.expected)
            console.note(f"  row {sample.row}: {answer} for {expected}")
        return samples
