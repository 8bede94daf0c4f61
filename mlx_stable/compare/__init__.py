"""Set adapters side by side, and say which to ship."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_stable.core import config, events
from mlx_stable.core.errors import InputError
from mlx_stable.core.options import EvalOptions
from mlx_stable.terminal import command

EXAMPLE = "mlx-stable compare last-week/ this-week/ --dataset photos/"
_OF_EVAL_ALONE = ("adapter_path", "all_rows", "batch_size", "beta")
NAMES = [name for name in config.names_in(EvalOptions) if name not in _OF_EVAL_ALONE]
_OUTPUT = "comparison"


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.make_parser("compare", __doc__, EXAMPLE, NAMES, "[options] ADAPTER...")
    parser.add_argument(
        "adapters", nargs="*", metavar="ADAPTER", help="runs, adapters, or a folder of them; the oldest first"
    )
    parser.add_argument(
        "--output-path", metavar="PATH", help=f"the folder for the report (default: {_OUTPUT})"
    )
    return command.run(parser, argv, _run)


def _run(given: dict[str, Any]) -> command.Result:
    from mlx_stable.compare import candidates, overview, publishing, scoring
    from mlx_stable.reporting.evaluation import require_free

    # A config file's output_path is the run's folder, so only the flag counts.
    flags = [config.flag(name) for name, value in given.items() if value and name in (*NAMES, "output_path")]
    names, output = given.pop("adapters"), given.pop("output_path")
    if not names:
        raise InputError(f"Name two adapters or more, or a folder of them, as in: {EXAMPLE}")
    options = config.gather(given, NAMES)
    found = candidates.find(names)
    if "dataset" not in options:
        if flags:
            events.warn(f"Without --dataset nothing is scored, so there is no use for {', '.join(flags)}.")
        return command.Result(overview.publish(found))
    require_free(folder := Path(output or _OUTPUT).expanduser())
    return command.Result(publishing.publish(scoring.score(found, options), folder))
