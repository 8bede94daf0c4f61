"""Try several settings, and keep the best as an ordinary run."""

from collections.abc import Sequence
from typing import Any

from mlx_stable.core import config
from mlx_stable.lora import NAMES
from mlx_stable.sweep import grid
from mlx_stable.terminal import command, peer_flags

EXAMPLE = "mlx-stable sweep photos/ --auto --try learning-rate=2e-4,1e-3 --try lora-rank=8,32"


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.make_data_parser("sweep", __doc__, EXAMPLE, NAMES)
    parser.add_argument(
        "--try",
        action="append",
        metavar="OPTION=A,B",
        help="values to try, in every combination if repeated; four learning rates if unset",
    )
    peer_flags.add_to(parser)
    return command.run(parser, argv, _run)


def _run(given: dict[str, Any]) -> command.Result:
    flags = given.pop("try")
    tried = grid.combinations(flags) if flags else []
    options = config.gather(peer_flags.translate(given, "lora", NAMES), NAMES)
    from mlx_stable.sweep.halving import sweep

    return command.Result(sweep(options, tried))
