"""When a run saves: as often as it was asked to, on a signal, and after a failure."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlx_stable.core import clock, events
from mlx_stable.core.errors import InputError, Interrupted, UnstableTrainingError
from mlx_stable.core.host import StopRequest
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.checkpointing.state import State
from mlx_stable.training.stability.divergence import DivergenceWatch
from mlx_stable.training.timing.rates import Rates


@dataclass
class Saver:
    run: Run
    rates: Rates
    saves_each_best: bool
    """Full weights keep no copy of the best version, so the best is saved at once."""

    def save(self, state: State) -> None:
        started = clock.now()
        self.run.save(state)
        self.rates.save = clock.now() - started

    def save_if_due(self, state: State, stop: StopRequest, update_seconds: float, counts_steps: bool) -> None:
        """Also stops the run if any rank got a signal. Without `counts_steps`, --save-every has no say."""
        run, progress = self.run, state.progress
        is_scheduled = counts_steps and progress.step % run.options.save_every == 0
        is_due = run.is_overdue(update_seconds) or is_scheduled
        is_best = self.saves_each_best and progress.best_step == progress.step
        by_rank = run.group.gather([stop.number or 0, (is_due and progress.is_sound) or is_best])
        if number := max(number for number, _ in by_rank):
            self.save(state)
            events.log("interrupted")
            raise Interrupted(number, f"Saved step {progress.step}; --resume continues from it.")
        if by_rank[0][1]:
            self.save(state)

    @contextmanager
    def on_failure(self, state: State, divergence: DivergenceWatch) -> Iterator[None]:
        try:
            yield
        except UnstableTrainingError as error:
            events.log("diverged", message=str(error))
            kept = divergence.keep_last_good(self.run, state)
            raise UnstableTrainingError(f"{error} {kept}") from None
        except Interrupted:
            raise
        except InputError as error:
            error.args = (f"{error} {self.run.save_after_failure(state)}".strip(),)
            raise
        except BaseException:
            events.note(self.run.save_after_failure(state))
            raise
