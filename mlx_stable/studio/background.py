"""The model's work between requests: encoding photos for the classifier, and suggesting answers."""

import math
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, NamedTuple

from mlx_stable.core.errors import Cancelled, InputError
from mlx_stable.evaluation.review import Reviewer
from mlx_stable.processing import pooling
from mlx_stable.processing.split import Split
from mlx_stable.studio.answer_file import AnswerFile
from mlx_stable.studio.classifier import Classifier
from mlx_stable.studio.entries import CONFIRMED, EMPTY, SKIPPED, SUGGESTED, Entry
from mlx_stable.studio.errors import Conflict
from mlx_stable.studio.kinds import Kind
from mlx_stable.studio.model import BASE_MODEL, MUST_WAIT, Answerer, Model
from mlx_stable.studio.runs import Run, Runs
from mlx_stable.tasks.base import Answer, Task

_ANSWERED_AT_ONCE = 8
_MOST_ENCODED_AT_ONCE = 64
_STEP_SECONDS = 1.0
"""About how long a step of encoding keeps other jobs waiting."""


class Activity(NamedTuple):
    state: str
    message: str
    done: int | None = None
    total: int | None = None


def failure_of(error: BaseException) -> str:
    """What to tell the person. A fault of ours also goes to the terminal, whole."""
    if isinstance(error, InputError):
        return str(error)
    traceback.print_exception(error)
    return f"The model failed ({type(error).__name__}: {error}). The terminal has the details."


def suggestion(kind: Kind, task: Task, answer: Answer, source: str) -> Entry:
    if (value := kind.of_answer(task, answer)) is None:
        return Entry(EMPTY, source=source, note="The model gave no answer that can be used.")
    review = Reviewer(task).review(answer)
    # A doubt about `items.price` goes to the field `items`.
    paths = [f"{doubt.field.replace('[]', '')}." for doubt in review.doubts]
    doubtful = (
        one.name for one in kind.goal.fields if any(path.startswith(f"{one.name}.") for path in paths)
    )
    confidence = math.exp(answer.log_probability) if math.isfinite(answer.log_probability) else 0.0
    return Entry(SUGGESTED, value, source, confidence, tuple(doubtful), review.words)


class Background:
    """It works in short steps, each a job of its own, so that other jobs get their turn between them."""

    def __init__(self, answers: AnswerFile, classifier: Classifier, model: Model, runs: Runs) -> None:
        self._answers = answers
        self._classifier = classifier
        self._model = model
        self._runs = runs
        self.faults: dict[str, str] = {}
        """Why a photo cannot be read."""
        self.on_screen: Sequence[str] = ()
        self._failure: str | None = None
        self._lock = threading.Lock()
        self._is_queued = False
        self._chunk = 1
        self._left = 0
        """How many photos were pending at the last count, which a request for the state need not repeat."""
        self._checked_for: Task | None = None
        """The task of the answerer whose precision was last checked. Holding that would hold the model."""
        self._mixed = sorted(answers.photos)

    def wake(self) -> None:
        """Go on with the work, if there is any and nothing stands in its way."""
        with self._lock:
            if self._is_queued or self._failure or self._model.must_wait:
                return
            self._left = len(self._pending())
            if not self._left:
                return
            self._is_queued = True
        with suppress(RuntimeError):  # The studio is closing.
            self._model.submit(self._step).add_done_callback(self._after_step)

    def retry(self) -> None:
        self._failure = None
        self.faults.clear()
        self.wake()

    def activity(self) -> Activity:
        if self._model.must_wait:
            return Activity("paused", MUST_WAIT)
        if self._failure:
            return Activity("failed", self._failure)
        if self._model.is_loading:
            doing = f"{phase.label}." if (phase := self._model.phase) else "Loading the model."
            return Activity("loading", f"{doing} You can start labelling meanwhile.")
        if not ((kind := self._answers.kind) and (left := self._left)):
            return Activity("idle", "")
        total = len(self._answers.photos)
        doing = "Reading photos" if kind.uses_classifier else f"Filling in answers with {self._who(kind)}"
        return Activity("working", f"{doing}: {total - left:,} of {total:,}.", total - left, total)

    def _who(self, kind: Kind) -> str:
        return run.name if (run := self._runs.latest(kind)) else f"the {BASE_MODEL}"

    def _pending(self) -> list[str]:
        answers, kind = self._answers, self._answers.kind
        if kind is None:
            return []
        if kind.uses_classifier:
            left = [key for key in self._mixed if key not in self._classifier.vectors]
            left = [key for key in left if answers[key].status != SKIPPED]
        else:
            source = run.name if (run := self._runs.latest(kind)) else BASE_MODEL
            left = [key for key in answers.photos if answers[key].is_open and answers[key].source != source]
        return [key for key in left if key not in self.faults]

    def _in_order(self, keys: list[str]) -> list[str]:
        """First the photos that the classifier learns from, then those on screen."""
        shown = set(self.on_screen)
        return sorted(keys, key=lambda key: (self._answers[key].status != CONFIRMED, key not in shown))

    def _after_step(self, step: Future[None]) -> None:
        error = Cancelled() if step.cancelled() else step.exception()
        if error and not isinstance(error, Cancelled | Conflict):
            self._failure = failure_of(error)
        if error:  # Its frames hold the model, which a run may be waiting to see freed.
            traceback.clear_frames(error.__traceback__)
        self._is_queued = False
        if not error:
            self.wake()

    def _step(self) -> None:
        kind, keys = self._answers.require_kind(), self._in_order(self._pending())
        if keys and kind.uses_classifier:
            self._encode(keys[: self._chunk], kind)
        elif keys:
            self._suggest(keys[:_ANSWERED_AT_ONCE], kind, self._runs.latest(kind))
            if not keys[_ANSWERED_AT_ONCE:]:
                self._answers.flush()

    def _checked(self, keys: Sequence[str], answerer: Answerer) -> Split:
        rows: list[dict[str, Any]] = [self._answers.photos[key].as_row(answerer.question) for key in keys]
        split = answerer.checked(rows)
        self.faults |= {keys[(problem.row or 1) - 1]: problem.message for problem in split.stats.problems}
        return split

    def _encode(self, keys: Sequence[str], kind: Kind) -> None:
        answerer = self._model.base(kind)
        started, session = time.monotonic(), answerer.session
        split = self._checked(keys, answerer)
        loader, rows = session.loader(split), split.stats.rows["index"].tolist()
        if not pooling.is_possible(loader):
            raise InputError(
                "This model gives no image features to suggest labels from, so label by hand, or start the "
                "studio with another --model-path."
            )
        if rows and self._checked_for is not answerer.task:
            # A run makes the same check, and its outcome is part of the features' key.
            session.check_precision(lambda: [loader.load(rows[:1])])
            self._checked_for = answerer.task
        vectors = pooling.pooled_features(loader, rows)
        self.faults |= {
            keys[row]: "The model's features of this photo are not finite."
            for row in rows
            if row not in vectors
        }
        self._classifier.add({keys[row]: vector for row, vector in vectors.items()})
        fitting = int(len(keys) * _STEP_SECONDS / max(time.monotonic() - started, 1e-3))
        self._chunk = min(max(fitting, 1), 2 * self._chunk, _MOST_ENCODED_AT_ONCE)

    def _suggest(self, keys: Sequence[str], kind: Kind, run: Run | None) -> None:
        answerer = self._model.adapted(run.path, kind) if run else self._model.base(kind)
        with closing(answerer.answer(self._checked(keys, answerer))) as answers:
            for answer in answers:
                if answer.error:
                    self.faults[keys[answer.index]] = answer.error
                else:
                    entry = suggestion(kind, answerer.task, answer, run.name if run else BASE_MODEL)
                    self._answers.suggest({keys[answer.index]: entry}, kind)
                if self._model.is_awaited:
                    break
