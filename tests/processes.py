"""Child processes. They are spawned, since a fork of a process that has used Metal is unsafe."""

import json
import multiprocessing
import os
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path

_CONTEXT = multiprocessing.get_context("spawn")
FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate")


def start(arguments, log, environment=None, signal_at=None, command="lora"):
    """`signal_at` is a signal, a folder, and which file operation in that folder to send it at."""
    environment = dict(os.environ) | (environment or {})
    child = _CONTEXT.Process(
        target=_run, args=(command, arguments, Path(log).absolute(), environment, signal_at)
    )
    child.start()
    return child


def finish(child):
    child.join(180)
    if child.is_alive():
        child.kill()
        raise TimeoutError("The process hung.")
    return child.exitcode


def _run(command, arguments, log, environment, signal_at):
    import importlib

    os.environ.update(environment)
    # The tests themselves may run under nohup or in the background, where these are ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Like most users, a child has no torch, and transformers starts much sooner without it.
    sys.modules["torch"] = None
    importlib.import_module("mlx_stable")  # Before MLX, for its BLAS.
    importlib.import_module("tests.chips").report_as_chip()
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    seen = 0

    def hook(event, details):
        nonlocal seen
        if event in FILE_EVENTS and str(details[0]).startswith(signal_at[1]):
            seen += 1
            if seen == signal_at[2]:
                os.kill(os.getpid(), signal.Signals(signal_at[0]))

    if signal_at:
        sys.addaudithook(hook)
    rejects = importlib.import_module("tests.faults").plant_from_environment()
    pinned = importlib.import_module("mlx_stable.models.fast_paths").pinned(may_fall_back=rejects)
    with log.with_suffix(".json").open("w") as output, redirect_stdout(output), pinned:
        status = importlib.import_module(f"mlx_stable.{command}").main(
            ["--json", "--dtype", "float32", *arguments]
        )
    log.with_suffix(".count").write_text(json.dumps(seen))
    sys.exit(status)
