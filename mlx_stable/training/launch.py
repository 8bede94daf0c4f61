"""Starts a run: claims its folder, settles its options, and finds the state to begin from."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_stable import config, ownership, storage
from mlx_stable.adapters.inherit import with_adapter
from mlx_stable.errors import InputError
from mlx_stable.training import host, manifest, run_folder
from mlx_stable.training.job import Job
from mlx_stable.training.loop import Output, Run
from mlx_stable.training.ranks import Ranks
from mlx_stable.training.reporter import Callback
from mlx_stable.training.run_folder import RunFolder
from mlx_stable.training.state import Progress, State

Watchers = Callable[[Job, RunFolder], AbstractContextManager[list[Callback]]]


def train(given: dict[str, Any], watchers: Watchers) -> dict[str, Any]:
    """Only rank 0 touches the folder, or has watchers. It tells the others what they need."""
    given = with_adapter(given)
    options = config.Options(**given)
    path, ranks = Path(options.output_path).expanduser(), Ranks(options.peer_timeout)
    if options.adapter_path and Path(options.adapter_path).expanduser().resolve().is_relative_to(
        path.resolve()
    ):
        raise InputError(
            "--adapter-path is in --output-path, where this run would replace it. "
            "Choose another --output-path, or leave out --adapter-path and pass --resume."
        )
    with ExitStack() as stack:
        stack.enter_context(host.staying_awake())
        folder = stack.enter_context(run_folder.claim(path)) if ranks.is_leader else None
        saved, today = ranks.gather([folder and _saved_run(folder, options), date.today().isoformat()])[0]
        if saved is not None:
            options, today = manifest.options_for_resume(saved, given), saved["date"]
        job = Job.prepare(options, date.fromisoformat(today), ranks)
        current = manifest.describe(job, date.fromisoformat(today))
        manifest.require_same_on_all_ranks(current, ranks)
        earlier_total, extensions = job.total_steps, []
        if saved is not None:
            manifest.require_same_inputs(saved, current)
            earlier_total, extensions = manifest.earlier_total(saved, job), saved.get("extensions", [])

        state, output, callbacks = job.initial_state(), None, []
        if folder is not None:
            output = Output(folder, job, manifest.provenance(current, job))
            with folder.writing():
                if saved is None:  # Only now, with every input accepted, does an older run make way.
                    folder.clear()
                    ownership.write(folder.path / run_folder.RUN_FILE, storage.json_bytes(current))
                state, log_bytes = output.checkpoints.load_latest() or (state, 0)
                folder.cut_log(log_bytes)
            callbacks = [folder.log, *stack.enter_context(watchers(job, folder))]
        state = State.of(
            ranks.from_leader(state.vectors()), Progress(**ranks.gather(asdict(state.progress))[0])
        )
        mx.eval(state.vectors())
        if saved is not None and job.total_steps > earlier_total:
            extensions = [*extensions, {"position": state.progress.position, "earlier_total": earlier_total}]
            if folder is not None:
                with folder.writing():
                    content = storage.json_bytes(current | {"extensions": extensions})
                    ownership.write(folder.path / run_folder.RUN_FILE, content)
        stack.enter_context(host.managing_device(job.plan))
        return Run(job, state, output, callbacks).to_the_end(extensions) | {"output_path": str(path)}


def _saved_run(folder: RunFolder, options: config.Options) -> dict[str, Any] | None:
    if not folder.holds_a_run or options.overwrite:
        return None
    if options.resume:
        return manifest.read(folder)
    raise InputError(
        f"{folder.path} already holds a run. Pass --resume to continue it, --overwrite to replace it, "
        "or another --output-path."
    )
