"""`mlx-stable NAME ...` runs the same command as `python -m mlx_stable.NAME ...`."""

import argparse
import importlib
import sys

from mlx_stable import __version__

COMMANDS = ("lora", "check", "probe", "eval", "export", "doctor")


def main() -> int:
    parser = argparse.ArgumentParser("mlx-stable", description="A LoRA trainer for vision-language models.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, help="each takes --help")
    command = parser.parse_args(sys.argv[1:2]).command
    return importlib.import_module(f"mlx_stable.{command}").main(sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
