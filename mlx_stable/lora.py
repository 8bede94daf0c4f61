"""Train a LoRA adapter."""

import sys
from collections.abc import Sequence

from mlx_stable import api, command, config
from mlx_stable.options import TrainOptions

EXAMPLE = """mlx-stable lora --model-path HuggingFaceTB/SmolVLM-256M-Instruct --dataset photos/ \\
    --prompt 'What is this?' --validation-fraction 0.1"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.make_parser("lora", __doc__, EXAMPLE, config.names_in(TrainOptions))
    return command.run(parser, argv, lambda given: command.Result(api.train(**given)))


if __name__ == "__main__":
    sys.exit(main())
