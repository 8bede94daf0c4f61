"""`mlx-stable NAME ...` runs the same command as `python -m mlx_stable.NAME ...`."""

import importlib
import sys

from mlx_stable import __version__, lora
from mlx_stable.core.wording import did_you_mean
from mlx_stable.terminal import command

COMMANDS = (
    *("lora", "sweep", "check", "probe", "eval", "compare"),
    *("predict", "serve", "studio", "export", "doctor"),
)


def main() -> int:
    modules = {name: importlib.import_module(f"mlx_stable.{name}") for name in COMMANDS}
    listing = "".join(
        f"\n  {name:9}{(module.__doc__ or '').splitlines()[0]}" for name, module in modules.items()
    )
    description = f"A LoRA trainer for vision-language models.\n\ncommands:{listing}"
    parser = command.Parser("mlx-stable", description, lora.EXAMPLE, "COMMAND [options]")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", nargs="?", metavar="COMMAND", help="one of the above; each takes --help")
    name = parser.parse_flags(sys.argv[1:2]).command
    if name is None:
        parser.print_help(sys.stderr)
        return 2
    if name not in modules:
        hint = " Did you mean 'lora'?" if name == "train" else did_you_mean(name, COMMANDS)
        parser.error(f"There is no command {name!r}.{hint}")
    return modules[name].main(sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
