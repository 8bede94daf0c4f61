"""The studio's one model: chosen as --auto chooses it, loaded when needed, and freed while a run trains."""

import gc
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import mlx.core as mx

from mlx_stable.adapters.files import WEIGHTS_FILE
from mlx_stable.core import events
from mlx_stable.core.config import Options
from mlx_stable.core.errors import Cancelled, InputError
from mlx_stable.core.events import Event, Message, Phase
from mlx_stable.core.ranks import ProcessGroup
from mlx_stable.data.tables import SequenceTable
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing.split import Split
from mlx_stable.serve.model_thread import ModelThread
from mlx_stable.session.answering import Request
from mlx_stable.session.session import Session
from mlx_stable.studio.errors import Conflict
from mlx_stable.studio.kinds import Kind
from mlx_stable.tasks.base import Answer, Task
from mlx_stable.tasks.box_styles import STYLES
from mlx_stable.tasks.detection import Detection
from mlx_stable.tasks.form import ANY_PROMPT, AnswerForm
from mlx_stable.training.auto import rules
from mlx_stable.training.auto.models import Machine, choose_model
from mlx_stable.training.auto.survey import Survey

_Result = TypeVar("_Result")

BASE_MODEL = "base model"
MUST_WAIT = (
    "A run is training, and has the memory to itself. You can go on labelling. Reading further photos, "
    "the model's suggestions, Try and a run's review wait until it ends or is stopped."
)
_FOR_ANY_ADAPTER = ("trust_remote_code", "dtype", "workers", "max_memory_gb", "cache_dir", "cache_size_gb")
_FREEING_SECONDS = 60


@dataclass(frozen=True)
class Answerer:
    """The base model or an adapter, with the task that its answers are read by, and its usual question."""

    session: Session
    task: Task
    question: str

    def checked(self, rows: Sequence[Mapping[str, Any]]) -> Split:
        return self.session.checked(self.session.questions(SequenceTable("the photos", Path(), rows)))

    def answer(self, split: Split, pools_features: bool = False) -> Generator[Answer, None, None]:
        request = Request(self.session.answer_limit, self.task.choices, pools_features=pools_features)
        return self.session.answer(split, split.stats.rows["index"].tolist(), request, tolerant=True)


class Model:
    """`base`, `adapted`, `alone` and `free` are for jobs only, which run on the model's thread."""

    def __init__(self, given: Mapping[str, Any], is_training: Callable[[], bool]) -> None:
        """`given` has the user's options for the model, the images and the cache."""
        self._given = dict(given)
        self._is_training = is_training
        self._thread = ModelThread()
        self._session: Session | None = None
        self._current: tuple[object, Answerer] | None = None
        self._given_up = threading.Event()
        self._stopping = threading.Event()
        self._jobs: set[Future[Any]] = set()
        self._warned: set[str] = set()
        self._phases: list[Phase] = []
        self.is_loading = False

    @property
    def must_wait(self) -> bool:
        return self._given_up.is_set() or self._is_training()

    @property
    def is_awaited(self) -> bool:
        """Whether a job is queued behind the one that runs."""
        return len(self._jobs) > 1

    @property
    def phase(self) -> Phase | None:
        return next(reversed(self._phases), None)

    @property
    def usual_options(self) -> dict[str, Any]:
        """The user's options that no adapter's record settles."""
        return {name: value for name, value in self._given.items() if name in _FOR_ANY_ADAPTER}

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        """Queue a job that needs the model. It raises `Conflict` if a run has the memory by then."""

        def guarded() -> _Result:
            if self._stopping.is_set():
                raise Cancelled
            if self.must_wait:
                raise Conflict(MUST_WAIT)
            with events.listening(self._listen, alone=True):
                return job()

        self._jobs.add(future := self._thread.submit(guarded))
        future.add_done_callback(self._jobs.discard)
        return future

    @contextmanager
    def given_up(self) -> Iterator[None]:
        """Free the model, and keep it so while a run is started."""
        self._given_up.set()
        try:
            freed, deadline = self._thread.submit(self.free), time.monotonic() + _FREEING_SECONDS
            while wait([freed], 0.05).not_done:
                self._cancel()
                if time.monotonic() > deadline:
                    raise Conflict("The model is still loading or at work. Try again when that has ended.")
            yield
        finally:
            self._given_up.clear()

    def stop(self) -> None:
        self._stopping.set()
        self._cancel()

    def close(self) -> None:
        self._stopping.set()
        freed = self._thread.submit(self.free)
        if wait([freed], 2).not_done:
            events.note("Everything is saved. Waiting for the model to end its step.")
        while wait([freed], 0.05).not_done:
            self._cancel()
        self._thread.close()

    def base(self, kind: Kind) -> Answerer:
        if self._current and self._current[0] == kind:
            return self._current[1]
        with self._loading():
            session = self._attach(self._as_auto_would(kind.task))
        task, question = kind.task, kind.question
        if isinstance(task, Detection):
            task = replace(task, box_style=session.folder.box_style)
            question = question or STYLES[task.box_style].prompt(task.classes)
        session.hold_to(AnswerForm(task, [ANY_PROMPT]) if task.grammar() else None)
        self._current = kind, Answerer(session, task, question)
        return self._current[1]

    def adapted(self, run: Path, kind: Kind) -> Answerer:
        key = run, (run / WEIGHTS_FILE).stat().st_mtime_ns
        if self._current and self._current[0] == key:
            return self._current[1]
        with self._loading():
            wanted = Session.as_trained(self.usual_options | {"adapter_path": str(run)}, resident=True)
            session = self._attach(wanted)
        record = session.record
        question = record.usual_prompt.question or kind.question
        self._current = key, Answerer(session, record.task or kind.task, question)
        return self._current[1]

    @contextmanager
    def alone(self, given: Mapping[str, Any]) -> Iterator[Session]:
        """A session in place of the usual one, for work that plans the memory for itself."""
        self.free()
        try:
            self._session = Session.as_trained(self.usual_options | dict(given), truncates=True)
            yield self._session
        finally:
            self.free()

    def free(self) -> None:
        """Return the model's memory to the system, since a run in another process needs it."""
        self._session = None
        self._current = None
        gc.collect()
        mx.clear_cache()

    def _as_auto_would(self, task: Task) -> Session:
        """The model and the image settings of a run, so that what is encoded now serves training."""
        options = Options(**self._given)
        survey = Survey(task, rows=0, independent_rows=0, validation_rows=None, has_images=True)
        machine = Machine.weakest(options, ProcessGroup(alone=True))
        if options.model_path is None:
            options = replace(options, model_path=str(choose_model(survey, machine, options).value))
        folder = ModelFolder.from_options(options)
        if folder.image_recipe(options) is None and not folder.config.get("vision_config"):
            raise InputError(
                f"{options.model_path} cannot see images. Start again with another --model-path."
            )
        choices = rules.image_size(rules.Situation(options, self._given, survey, machine, folder))
        chosen: dict[str, Any] = {one.name: one.value for one in choices}
        return Session(replace(options, **chosen), folder, resident=True)

    def _attach(self, wanted: Session) -> Session:
        """`wanted` has read no weight yet. The loaded model takes on its options, if it is the same one."""
        self._current = None
        if self._session and self._session.base_identity == wanted.base_identity:
            self._session.attach(wanted.options)
        else:
            self.free()
            self._session = wanted
        self._session.features  # noqa: B018 - reads the weights
        return self._session

    @contextmanager
    def _loading(self) -> Iterator[None]:
        self.is_loading = True
        try:
            yield
        finally:
            self.is_loading = False

    def _cancel(self) -> None:
        if session := self._session:
            session.cancel()

    def _listen(self, event: Event) -> None:
        """Progress is for the page. A warning goes to the terminal, once."""
        if isinstance(event, Phase):
            self._phases = [phase for phase in dict.fromkeys([*self._phases, event]) if not phase.is_over]
        elif isinstance(event, Message) and event.kind == "warning" and event.text not in self._warned:
            self._warned.add(event.text)
            for listener in events.default_listeners:
                listener(event)
