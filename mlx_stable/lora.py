"""Train a LoRA adapter."""

import sys
from collections.abc import Sequence

import mlx_stable
from mlx_stable import command, config


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.make_parser("lora", __doc__, config.TRAINING_GROUPS)
    return command.run(parser, argv, lambda given: command.Result(mlx_stable.train(**given)))


if __name__ == "__main__":
    sys.exit(main())
