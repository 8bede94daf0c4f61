"""Child processes that start at once, because they fork from a server with everything imported."""

import json
import multiprocessing
import os
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "mlx_stable",
        "mlx_stable.reporting.callbacks",
        "mlx_stable.training.trainer",
        "mlx_stable.lora",
        "datasets",
    ]
    + [
        f"transformers.{name}"
        for name in ("models.auto.tokenization_auto", "models.qwen2.configuration_qwen2")
    ]
)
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
    with log.with_suffix(".json").open("w") as output, redirect_stdout(output):
        status = importlib.import_module(f"mlx_stable.{command}").main(["--json", *arguments])
    log.with_suffix(".count").write_text(json.dumps(seen))
    sys.exit(status)
