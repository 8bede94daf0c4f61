"""A run on disk: claims its folder, settles the options of a resume, and saves the work."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_stable import ownership, storage
from mlx_stable.adapters.files import CONFIG_FILE, describe_whole, read_whole_record, save_adapter
from mlx_stable.adapters.inherit import with_adapter
from mlx_stable.adapters.whole import WholeWeights, step_of
from mlx_stable.config import Options
from mlx_stable.errors import InputError, UnusableData
from mlx_stable.models import fast_paths
from mlx_stable.training import host
from mlx_stable.training.checkpointing import manifest, run_folder
from mlx_stable.training.checkpointing.checkpoints import Checkpoints
from mlx_stable.training.checkpointing.run_folder import RunFolder
from mlx_stable.training.checkpointing.state import Progress, State
from mlx_stable.training.distributed import ProcessGroup


def completed_options(given: dict[str, Any]) -> dict[str, Any]:
    """With what a starting adapter settles. Refuses a run that would replace what it starts from."""
    if "adapter_path" in given and read_whole_record(Path(given["adapter_path"]).expanduser()):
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
    path = Path(options.output_path).expanduser()
    if options.adapter_path and Path(options.adapter_path).expanduser().resolve().is_relative_to(
        path.resolve()
    ):
        raise InputError(
            "--adapter-path is in --output-path, where this run would replace it. "
            "Choose another --output-path, or leave out --adapter-path and pass --resume."
        )
    if (
        options.model_path
        and Path(options.model_path).expanduser().resolve() == path.resolve()
        and (options.full_fine_tuning or read_whole_record(path))
    ):
        raise InputError("--model-path is --output-path, where this run would replace it. Choose another.")
    return given


@contextmanager
def open_run(given: dict[str, Any]) -> Iterator["Run"]:
    options = Options(**(given := completed_options(given)))
    path, group = Path(options.output_path).expanduser(), ProcessGroup(options.peer_timeout)
    with ExitStack() as stack:
        stack.enter_context(host.staying_awake())
        folder = stack.enter_context(run_folder.claim(path)) if group.is_leader else None
        saved, today = group.gather([folder and _saved_manifest(folder, options), date.today().isoformat()])[
            0
        ]
        if saved is not None:
            options, today = manifest.options_for_resume(saved, given), saved["date"]
            fast_paths.turn_off(saved.get("fast_paths_off", {}))
        try:
            yield Run(options, group, date.fromisoformat(today), folder, saved, frozenset(given))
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
        return manifest.read(folder)
    raise InputError(
        f"{folder.path} already holds a run. Pass --resume to continue it, --overwrite to replace it, "
        "or another --output-path."
    )


class Run:
    """Only rank 0 has a `folder`. It tells the others what they need."""

    def __init__(
        self,
        options: Options,
        group: ProcessGroup,
        today: date,
        folder: RunFolder | None,
        saved: dict[str, Any] | None,
        given: frozenset[str],
    ) -> None:
        self.settled = given if saved is None else None
        """The options that the user set. None on a resume, where run.json settles them all."""
        self.options, self.group, self.today, self.folder, self.saved = options, group, today, folder, saved
        self.path = Path(options.output_path).expanduser()
        self.extended_from: int | None = None
        """The updates that the run was to make, if it has been made longer at the point where it resumes."""
        self._saved_at = time.monotonic()
        self.write_model: Callable[[dict[str, Any]], None]
        """For full fine-tuning: writes the installed weights here as a model, with this record of them."""

    def start(
        self,
        current: dict[str, Any],
        checkpoints: Checkpoints,
        state: State,
        updates_per_epoch: int,
    ) -> State:
        """The state to go on from: the latest checkpoint's, or else `state`. `current` is its run.json."""
        manifest.require_same_on_all_ranks(current, self.group)
        earlier_total = self.saved and manifest.require_resumable(self.saved, current, updates_per_epoch)
        self._checkpoints = checkpoints
        if self.folder:
            with self.folder.writing():
                if self.saved is None:  # Only now, with every input accepted, does an older run make way.
                    self.folder.clear()
                    self._write_manifest(current)
                state, log_bytes = self._checkpoints.load_latest() or (state, 0)
                self.folder.cut_log(log_bytes)
        progress = Progress(**self.group.gather(asdict(state.progress))[0])
        state = State.of(self.group.from_leader(state.vectors()), progress)
        mx.eval(state.vectors())
        checkpoints.share(state)
        if isinstance(whole := checkpoints.adapter, WholeWeights) and self.folder:
            self._require_room_for_a_model()
            if record := read_whole_record(self.path):
                whole.is_saved_in(self.path, record["step"])
        extension, self._manifest = (self.saved or {}).get("extension"), self.saved or current
        if earlier_total:
            extension = {"position": progress.position, "earlier_total": earlier_total}
            self.record(options=current["options"], extension=extension)
        if self.recorded_plan not in (None, {}, current["plan"]):
            self.record(plan=current["plan"])
        if extension and extension["position"] == progress.position > 0:
            self.extended_from = extension["earlier_total"]
        self._saved_at = time.monotonic()
        return state

    def _require_room_for_a_model(self) -> None:
        """Found now, and not with hours of work in hand."""
        taken = [
            p
            for p in self.path.iterdir()
            if ownership.MODEL_FILES.fullmatch(p.name) and p.name != "README.md"
        ]
        if taken and self.saved is None:
            raise InputError(
                f"{taken[0]} is in the way of the model. Move it, or choose another --output-path."
            )
        ownership.require_replaceable(taken)

    @property
    def recorded_plan(self) -> dict[str, Any] | None:
        """None for a new run. Release 0.1.0 ran whole batches, and recorded only whether it recomputed."""
        if self.saved is None:
            return None
        recomputed = self.saved["resolved"].get("gradient_checkpointing")
        return self.saved.get("plan", {"backward": "checkpointing"} if recomputed else {})

    def record(self, **changes: Any) -> None:
        """Amend run.json."""
        self._manifest = self._manifest | changes
        self._write_manifest(self._manifest)

    def share_fast_paths(self) -> list[str]:
        """Turn off on every rank what any rank's device has rejected. Returns the paths that are new."""
        for rejected in self.group.gather(fast_paths.turned_off()):
            fast_paths.turn_off(rejected)
        if new := sorted(fast_paths.turned_off().keys() - self._manifest.get("fast_paths_off", {}).keys()):
            self.record(fast_paths_off=fast_paths.turned_off())
        return new

    def is_overdue(self, next_update_seconds: float) -> bool:
        """Whether one more update would take the unsaved work past --save-minutes."""
        return time.monotonic() - self._saved_at + next_update_seconds >= 60 * self.options.save_minutes

    def save(self, state: State) -> None:
        if self.folder:
            with self.folder.writing():
                self._checkpoints.save(state, self.folder.sync_log())
            self.save_adapter(state.adapter_weights()[0])
        else:
            self._checkpoints.help_save()
        self._saved_at = time.monotonic()

    def save_after_failure(self, state: State) -> str:
        """Returns what to tell the user. The failure itself matters more than a second one here."""
        if self.folder and state.progress.position and self._checkpoints.can_save_alone:
            with suppress(InputError):
                self.save(state)
                return f"Saved step {state.progress.step}; --resume continues from it."
        return ""

    def save_adapter(self, weights: mx.array) -> None:
        adapter, provenance = self._checkpoints.adapter, self._checkpoints.provenance
        if self.folder and not isinstance(adapter, WholeWeights):
            with self.folder.writing():
                save_adapter(self.path, adapter, weights, provenance)
        elif self.folder and isinstance(adapter, WholeWeights) and adapter.is_unsaved(weights):
            self.write_model(describe_whole(adapter) | {"step": step_of(weights)} | provenance)
            adapter.is_saved_in(self.path, step_of(weights))

    def _write_manifest(self, content: dict[str, Any]) -> None:
        if self.folder:
            with self.folder.writing():
                ownership.write(self.path / run_folder.RUN_FILE, storage.json_bytes(content))
