"""A run on disk: claims its folder, settles the options of a resume, and saves the work."""

import shlex
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from mlx_stable.adapters.files import CONFIG_FILE
from mlx_stable.adapters.full_weights import SavedModel
from mlx_stable.adapters.inherit import trainable_class, with_adapter
from mlx_stable.core import command_line, events, host, ownership, storage
from mlx_stable.core.config import Options
from mlx_stable.core.errors import InputError, UnusableData
from mlx_stable.core.options import StrPath
from mlx_stable.core.ranks import ProcessGroup
from mlx_stable.memory.plan import Plan
from mlx_stable.models import fast_paths
from mlx_stable.training import auto
from mlx_stable.training.checkpointing import manifest, run_folder
from mlx_stable.training.checkpointing.checkpoints import Checkpoints
from mlx_stable.training.checkpointing.run_folder import RunFolder
from mlx_stable.training.checkpointing.state import Progress, State


def completed_options(given: dict[str, Any]) -> dict[str, Any]:
    """`given`, completed from any starting adapter. Refuses a run that would replace its own input."""
    if "adapter_path" in given and SavedModel.find(given["adapter_path"]):
        raise InputError("--adapter-path is a whole model. To train on from it, give it as --model-path.")
    try:
        given = with_adapter(given)
    except InputError as error:
        if (start := Path(given["adapter_path"]).expanduser()).is_file() or (start / CONFIG_FILE).exists():
            raise
        raise InputError(
            f"{error} Here --adapter-path is an adapter to start from. The folder to write is --output-path."
        ) from error
    options = Options(**given)
    output = _resolved(options.output_path)
    if options.adapter_path and _resolved(options.adapter_path).is_relative_to(output):
        raise InputError(
            "--adapter-path is in --output-path, where this run would replace it. "
            "Choose another --output-path, or leave out --adapter-path and pass --resume."
        )
    writes_over_model = options.model_path and _resolved(options.model_path) == output
    if writes_over_model and (trainable_class(options).is_updated_in_place or SavedModel.find(output)):
        raise InputError("--model-path is --output-path, where this run would replace it. Choose another.")
    return given


def _resolved(path: StrPath) -> Path:
    return Path(path).expanduser().resolve()


@contextmanager
def open_run(given: dict[str, Any]) -> Iterator["Run"]:
    options = Options(**(given := completed_options(given)))
    path = Path(options.output_path).expanduser()
    group = ProcessGroup(options.peer_timeout)
    with ExitStack() as stack:
        stack.enter_context(host.staying_awake())
        folder = stack.enter_context(run_folder.claim(path)) if group.is_leader else None
        own = [folder and _saved_manifest(folder, options), date.today().isoformat()]
        saved, today = group.gather(own)[0]
        chosen = {}
        if saved is None:
            auto.require_inputs(options, "lora")
            chosen = auto.choose(given, group)
            options = replace(options, **chosen)
        else:
            options, today = manifest.options_for_resume(saved, given), saved["date"]
            fast_paths.turn_off(saved.get("fast_paths_off", {}))
        settled = frozenset(given) if saved is None else None
        try:
            yield Run(options, settled, group, date.fromisoformat(today), folder, saved, frozenset(chosen))
        except UnusableData as error:
            if saved is None or saved.get("reading_version") == manifest.READING_VERSION:
                raise
            raise InputError(
                f"{error}\nAn earlier release began this run, and some kinds of row are now read "
                "differently. If the data is as it was, that is the cause, and `mlx-stable check --dump` "
                "shows what each row becomes. To go on from the run's adapter, give its flags again "
                f"with --adapter-path {shlex.quote(str(path))} and a new --output-path."
            ) from error


def _saved_manifest(folder: RunFolder, options: Options) -> dict[str, Any] | None:
    if not folder.holds_a_run or options.overwrite:
        return None
    if options.resume:
        return manifest.load(folder)
    raise InputError(
        f"{folder.path} already holds a run. Pass --resume to continue it, --overwrite to replace it, "
        "or another --output-path."
    )


@dataclass
class Run:
    """Only rank 0 of a real run has a `folder`. Without one, nothing is written."""

    options: Options
    settled: Collection[str] | None = None
    """The options that the user set. None on a resume, where run.json settles them all."""
    group: ProcessGroup = field(default_factory=ProcessGroup)
    today: date = field(default_factory=date.today)
    folder: RunFolder | None = None
    saved: dict[str, Any] | None = None
    """The run.json of a run that is resumed."""
    chosen: Collection[str] = ()
    """The options that --auto chose, none of which the user set. A resume chooses nothing."""
    extended_from: int | None = None
    """The run's earlier total of updates, if it was extended at the point where it resumes."""

    @property
    def path(self) -> Path:
        return Path(self.options.output_path).expanduser()

    @property
    def command(self) -> str | None:
        """The command that makes this run without --auto. A resumed run keeps the one that it recorded."""
        if self.saved is not None:
            return self.saved.get("command")
        return command_line.of_run(self.options, {*(self.settled or ()), *self.chosen})

    @property
    def recorded_plan(self) -> dict[str, Any] | None:
        """A resumed run's memory plan. Release 0.1.0 recorded only its use of gradient checkpointing."""
        if self.saved is None:
            return None
        recomputed = self.saved["resolved"].get("gradient_checkpointing")
        return self.saved.get("plan", {"backward": "checkpointing"} if recomputed else {})

    def start(
        self, current: dict[str, Any], checkpoints: Checkpoints, state: State, updates_per_epoch: int
    ) -> State:
        """Returns the latest checkpoint's state, or else `state`. `current` is this call's run.json."""
        manifest.require_same_on_all_ranks(current, self.group)
        earlier_total = self.saved and manifest.require_resumable(self.saved, current, updates_per_epoch)
        self._checkpoints = checkpoints
        self._manifest = self.saved or current | {"command": self.command, "chosen": sorted(self.chosen)}
        if self.saved is None and self.options.auto and self.command:
            events.note(f"Without --auto, the same run is:\n  {self.command}")
        latest, progress = None, state.progress
        if self.folder:
            with self.folder.writing():
                if self.saved is None:  # An older run is removed only once every input is accepted.
                    self.folder.clear()
                    self._amend()
                latest, progress, log_bytes = checkpoints.latest() or (None, progress, 0)
                self.folder.cut_log(log_bytes)
        progress = Progress(**self.group.gather(asdict(progress))[0])
        state = checkpoints.restore(latest, replace(state, progress=progress))
        if self.folder:
            checkpoints.take_up_result(state, is_resumed=self.saved is not None)
        if earlier_total:
            extension = {"position": progress.position, "earlier_total": earlier_total}
            self._amend(options=current["options"], extension=extension)
        extension = self._manifest.get("extension", {})
        if extension and extension["position"] == progress.position > 0:
            self.extended_from = extension["earlier_total"]
        self._saved_at = time.monotonic()
        return state

    def record_changes(self, plan: Plan) -> None:
        """Keep the plan and the fast paths in run.json. All ranks turn off what any device rejected."""
        for rejected in self.group.gather(fast_paths.turned_off()):
            fast_paths.turn_off(rejected)
        for name in sorted(fast_paths.turned_off().keys() - self._manifest.get("fast_paths_off", {}).keys()):
            events.log("fallback", message=fast_paths.describe(name), fast_path=name)
            self._amend(fast_paths_off=fast_paths.turned_off())
        if self._manifest.get("plan") != plan.to_json():
            self._amend(plan=plan.to_json())

    def is_overdue(self, next_update_seconds: float) -> bool:
        """Whether one more update would take the unsaved work past --save-minutes."""
        return time.monotonic() - self._saved_at + next_update_seconds >= 60 * self.options.save_minutes

    def save(self, state: State) -> None:
        if self.folder:
            with self.folder.writing():
                self._checkpoints.save(state, self.folder.sync_log())
            self.save_result(state.adapter_weights()[0])
        else:
            self._checkpoints.help_write()
        self._saved_at = time.monotonic()

    def save_after_failure(self, state: State) -> str:
        """Try to save, and return a message. A failure to save must not hide the first failure."""
        if self.folder and state.progress.position and self._checkpoints.can_save_alone:
            with suppress(InputError):
                self.save(state)
                return f"Saved step {state.progress.step}; --resume continues from it."
        return ""

    def save_result(self, weights: Any) -> None:
        if self.folder:
            with self.folder.writing():
                self._checkpoints.save_result(weights)

    def _amend(self, **changes: Any) -> None:
        self._manifest = self._manifest | changes
        if self.folder:
            with self.folder.writing():
                ownership.write(self.path / run_folder.RUN_FILE, storage.json_bytes(self._manifest))
