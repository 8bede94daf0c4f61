"""Score a model and its adapter side by side."""

import sys
from collections.abc import Sequence

from mlx_stable import api
from mlx_stable.core import config
from mlx_stable.core.options import EvalOptions
from mlx_stable.terminal import command

EXAMPLE = "mlx-stable eval photos/ --adapter-path adapters"


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.make_data_parser("eval", __doc__, EXAMPLE, config.names_in(EvalOptions))
    parser.add_argument(
        "--output-path", metavar="PATH", help="the folder to write (default: eval/ in the adapter)"
    )
    return command.run(parser, argv, lambda given: command.Result(api.evaluate(**given)))


if __name__ == "__main__":
    sys.exit(main())
