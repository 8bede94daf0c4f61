"""Train a LoRA adapter."""

import sys
from collections.abc import Sequence
from typing import Any

from mlx_stable import api
from mlx_stable.core import config
from mlx_stable.core.options import TrainOptions
from mlx_stable.terminal import command, peer_flags

EXAMPLE = """mlx-stable lora photos/ --auto
  mlx-stable lora photos/ --model-path HuggingFaceTB/SmolVLM-256M-Instruct \\
    --prompt 'What is this?' --validation-fraction 0.1"""
NAMES = config.names_in(TrainOptions)


def main(argv: Sequence[str] | None = None) -> int:
    peer_flags.add_to(parser := command.make_data_parser("lora", __doc__, EXAMPLE, NAMES))
    return command.run(parser, argv, _run)


def _run(given: dict[str, Any]) -> command.Result:
    return command.Result(api.train(**peer_flags.translate(given, "lora", NAMES)))


if __name__ == "__main__":
    sys.exit(main())
