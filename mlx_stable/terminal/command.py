"""What all commands share: flags derived from the options, --json, and exit statuses."""

import argparse
import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, fields
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from mlx_stable.core import config, events, options, torch_import
from mlx_stable.core.errors import InputError, Interrupted, UnstableTrainingError, stopping_signals
from mlx_stable.core.host import launched_rank
from mlx_stable.core.wording import did_you_mean, excerpt, printable
from mlx_stable.terminal import display

_ARITY: dict[str, dict[str, Any]] = {
    "target_modules": {"nargs": "+"},
    "compile": {"nargs": "?", "const": "on"},
    "reward": {"action": "append"},
    "dataset": {"action": "append"},
}
"""Flags that do not take exactly one value. The first two follow mlx-vlm."""
_TEXT_FLAGS = ("--prompt", "--classes", "--answer-column", "--image-column", "--ignore-columns")
"""Flags whose values often have spaces."""


@dataclass(frozen=True)
class Result:
    summary: Mapping[str, Any]
    """What --json prints."""
    status: int = 0


class _StoreLast(argparse.Action):
    """Stores a flag's value, and warns if that replaces another."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if flag and (before := getattr(namespace, self.dest, None)) not in (self.default, value):
            first, last = excerpt(before), excerpt(value)
            events.warn(f"{flag} is given twice, as {first} and as {last}. Only {last} is used.")
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    """A parser whose help opens with an example, and whose errors are two lines long."""

    def __init__(self, name: str, description: str | None, example: str, usage: str = "[options]") -> None:
        self._example = example
        layout = partial(argparse.RawDescriptionHelpFormatter, max_help_position=32)
        super().__init__(name, f"{name} {usage}", description, formatter_class=layout, allow_abbrev=False)
        self.register("action", None, _StoreLast)

    def format_help(self) -> str:
        return f"Example:\n  {self._example}\n\n{super().format_help()}"

    def parse_flags(self, argv: Sequence[str] | None) -> argparse.Namespace:
        given, unknown = self.parse_known_intermixed_args(argv)
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            actions = self._option_string_actions
            shown = (name for name, action in actions.items() if action.help != argparse.SUPPRESS)
            self.error(f"There is no option {flags[0]}.{did_you_mean(flags[0], shown)}")
        if unknown:
            self._refuse_stray(unknown[0])
        if bare := vars(given).pop("bare_data", None):
            given.dataset = [self._only_data(bare, given.dataset, sys.argv[1:] if argv is None else argv)]
        return given

    def _only_data(self, bare: list[str], flagged: list[str] | None, argv: Sequence[str]) -> str:
        """The one bare argument. Any other is more likely the rest of a value that lacks its quotes."""
        absent = [word for word in bare if not os.path.exists(os.path.expanduser(word))]  # noqa: PTH110, PTH111
        for flag, value, word in zip(argv, argv[1:], argv[2:], strict=False):
            if flag in _TEXT_FLAGS and " " not in value and word in absent and "/" not in word:
                self._refuse_stray(word)
        if len(bare) > 1 or flagged:
            if absent:
                self._refuse_stray(absent[-1])
            first, second = [*(flagged or ())[:1], *bare][:2]
            self.error(f"{first!r} and {second!r} are both data. To use several, put --dataset before each.")
        return bare[0]

    def _refuse_stray(self, word: str) -> NoReturn:
        self.error(f"{word!r} follows no option. Put quotes around a value that has spaces.")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {printable(message)}\nSee {self.prog} --help.\n")


def make_parser(
    name: str, description: str | None, example: str, names: Collection[str], usage: str = "[options]"
) -> Parser:
    parser = Parser(f"mlx-stable {name}", description, example, usage)
    parser.add_argument("--json", action="store_true", help="print one JSON object on standard output")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of options; flags override it")
    for group in options.GROUPS:
        section = parser.add_argument_group(group.__name__.removesuffix("Options").lower())
        for option in (option for option in fields(group) if option.name in names):
            flag = config.flag(option.name)
            text = option.metadata["help"].replace("%", "%%")
            if (kinds := config.kinds(option.name)) == [bool]:
                # --freeze-image-tokens can be on by default, so it needs a --no- form.
                is_negatable = option.name == "freeze_image_tokens"
                action: Any = argparse.BooleanOptionalAction if is_negatable else "store_true"
                section.add_argument(flag, action=action, default=None, help=text)
                continue
            is_path = config.accepts(option.name, os.PathLike)
            words = {int: "N", float: "X", str: "PATH" if is_path else "TEXT", Any: "DATA"}
            metavar = "|".join(str(words.get(kind, kind)) for kind in kinds)
            default = "" if option.default is None else f" (default: {option.default})"
            section.add_argument(flag, metavar=metavar, help=text + default, **_ARITY.get(option.name, {}))
    return parser


def make_data_parser(name: str, description: str | None, example: str, names: Collection[str]) -> Parser:
    """A parser that also takes the data as a bare argument."""
    parser = make_parser(name, description, example, names, "DATA [options]")
    text = "a file, a folder or a Hugging Face id, in place of --dataset"
    parser.add_argument("bare_data", nargs="*", metavar="DATA", help=text)
    return parser


def run(parser: Parser, argv: Sequence[str] | None, action: Callable[[dict[str, Any]], Result]) -> int:
    """Parse, call `action` with the flags, and turn its outcome into an exit status."""
    given = vars(parser.parse_flags(argv))
    as_json = given.pop("json")
    previous = {n: signal.signal(n, _interrupt) for n in stopping_signals() if n != signal.SIGINT}
    # Imports create millions of lasting objects, which the garbage collector would rescan too often.
    gc.set_threshold(50_000)
    torch_import.is_command = True
    try:
        with redirect_stdout(sys.stderr) if as_json else nullcontext():
            result = action(given)
    except InputError as error:
        result = _failure(str(error), 2)
    except UnstableTrainingError as error:
        result = _failure(str(error), 3)
    except KeyboardInterrupt as error:
        stop = error if isinstance(error, Interrupted) else Interrupted(signal.SIGINT)
        events.note(str(stop))
        result = Result({"error": str(stop)}, 128 + stop.number)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if as_json and not launched_rank():
        print(json.dumps(result.summary, allow_nan=False), file=display.stdout.file)
    return result.status


def is_printing_json() -> bool:
    return sys.stdout is sys.stderr


def _failure(message: str, status: int) -> Result:
    display.stderr.quiet = False
    display.stderr.print(printable(f"Error: {message}"), style="red")
    return Result({"error": message}, status)


def _interrupt(number: int, _: FrameType | None) -> None:
    raise Interrupted(number)
