"""Score a model and its adapter side by side. Writes to --output-path, by default eval/ in the adapter."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_stable import command, config

GROUPS = (
    "model",
    "compute",
    "data",
    "cache",
    "batch_size",
    "objective",
    "beta",
    "max_new_tokens",
    "output_path",
)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(command.make_parser("eval", __doc__, GROUPS), argv, _run)


def _run(given: dict[str, Any]) -> command.Result:
    from mlx_stable.adapters.inherit import with_adapter
    from mlx_stable.diagnostics.evaluation import evaluate

    # A config file's output_path is the run's folder, so only the flag counts.
    options = config.Options(**with_adapter(config.gather(given, GROUPS)))
    adapter = Path(options.adapter_path or ".").expanduser()
    output = given["output_path"] or (adapter.parent if adapter.is_file() else adapter) / "eval"
    return command.Result(evaluate(options, Path(output).expanduser()))


if __name__ == "__main__":
    sys.exit(main())
