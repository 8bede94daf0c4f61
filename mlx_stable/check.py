"""Check every row of a data set, without loading any weights."""

import sys
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from mlx_stable import command, config

GROUPS = ("model", "data", "validation", "objective", "seed", "check")


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(command.make_parser("check", __doc__, GROUPS), argv, _run)


def _run(given: dict[str, Any]) -> command.Result:
    from mlx_stable.diagnostics import data_summary
    from mlx_stable.models.folder import ModelFolder
    from mlx_stable.pipeline.vetting import vet

    options = config.Options(**config.gather(given, GROUPS))
    options.require("dataset")
    folder = ModelFolder.open(options.model_path, options.trust_remote_code) if options.model_path else None
    data = vet(options, folder, date.today(), "check")
    summary = data_summary.summarise(data)
    data_summary.show(data, summary)
    if options.preview:
        data_summary.write_previews(data, Path(options.preview).expanduser())
    can_go_on = options.skip_bad_rows and all(len(survey.rows) for survey in data.surveys.values())
    return command.Result(summary, 2 if data.problems and not can_go_on else 0)


if __name__ == "__main__":
    sys.exit(main())
