"""What all commands share: flags derived from the options, --json, and exit statuses."""

import argparse
import gc
import json
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from types import FrameType
from typing import Any

from mlx_stable import config, console
from mlx_stable.errors import InputError, Interrupted, UnstableTrainingError, stopping_signals


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]
    """What --json prints."""
    status: int = 0


def make_parser(name: str, description: str | None, groups: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"mlx-stable {name}", description=description, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print one JSON object on standard output")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of options; flags override it")
    sections: dict[str, Any] = {}
    for option in (config.FIELDS[name] for name in config.names_in(groups)):
        group, kinds = option.metadata["group"], config.kinds(option.name)
        if group not in sections:
            sections[group] = parser.add_argument_group(group)
        text = option.metadata["help"].replace("%", "%%")
        if kinds == [bool]:
            sections[group].add_argument(
                config.flag(option.name), action="store_true", default=None, help=text
            )
            continue
        metavar = "|".join(
            str(kind) if isinstance(kind, str | int) else {int: "N", float: "X"}.get(kind, "TEXT")
            for kind in kinds
        )
        text += (
            ""
            if option.default is None or (option.name == "output_path" and "run" not in groups)
            else f" (default: {option.default})"
        )
        sections[group].add_argument(config.flag(option.name), metavar=metavar, help=text)
    return parser


def run(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, action: Callable[[dict[str, Any]], Result]
) -> int:
    """Parse, call `action` with the flags, and turn its outcome into an exit status."""
    given = vars(parser.parse_args(argv))
    as_json = given.pop("json")
    previous = {n: signal.signal(n, _interrupt) for n in stopping_signals() if n != signal.SIGINT}
    # The libraries' imports make millions of lasting objects, which the default would scan again and again.
    gc.set_threshold(50_000)
    try:
        with redirect_stdout(sys.stderr) if as_json else nullcontext():
            result = action(given)
    except InputError as error:
        result = _failure(str(error), 2)
    except UnstableTrainingError as error:
        result = _failure(str(error), 3)
    except KeyboardInterrupt as error:
        stop = error if isinstance(error, Interrupted) else Interrupted(signal.SIGINT)
        console.note(str(stop))
        result = Result({"error": str(stop)}, 128 + stop.number)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if as_json and console.is_leader():
        print(json.dumps(result.summary, allow_nan=False), file=console.stdout.file)
    return result.status


def _failure(message: str, status: int) -> Result:
    console.stderr.quiet = False
    console.stderr.print(console.printable(f"Error: {message}"), style="red")
    return Result({"error": message}, status)


def _interrupt(number: int, _: FrameType | None) -> None:
    raise Interrupted(number)
