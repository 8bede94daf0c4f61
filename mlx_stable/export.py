"""Export an adapter for PEFT, or merge it into a model for MLX or for transformers."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_stable import command, config

GROUPS = (
    "model",
    "adapter_path",
    "quantize",
    "dataset",
    "split",
    "image_root",
    "export",
    "output_path",
    "overwrite",
)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(command.make_parser("export", __doc__, GROUPS), argv, _run)


def _run(given: dict[str, Any]) -> command.Result:
    from mlx_stable.adapters.inherit import with_adapter
    from mlx_stable.errors import InputError
    from mlx_stable.shipping.exporter import export

    # A config file's output_path is the run's folder, so only the flag counts.
    if not given["output_path"]:
        raise InputError("--output-path must be given.")
    options = config.Options(**with_adapter(config.gather(given, GROUPS)))
    return command.Result(export(options, Path(given["output_path"]).expanduser()))


if __name__ == "__main__":
    sys.exit(main())
