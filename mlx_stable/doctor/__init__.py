"""Test this machine's numerics. With --model-path, also the model's headroom in float16."""

from collections.abc import Sequence
from typing import Any

from mlx_stable.core import config
from mlx_stable.terminal import command

EXAMPLE = "mlx-stable doctor"
NAMES = ["model_path", "trust_remote_code", "quantize"]


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(command.make_parser("doctor", __doc__, EXAMPLE, NAMES), argv, _run)


def _run(given: dict[str, Any]) -> command.Result:
    from mlx_stable.doctor import health

    options = config.Options(**config.gather(given, NAMES))
    if options.quantize:
        options.require("model_path")
    result = health.examine(options)
    health.show(result)
    return command.Result(result, 0 if all(check["passed"] for check in result["checks"]) else 1)
