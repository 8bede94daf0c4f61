"""Find what limits a run's speed. Takes the flags of lora, and writes no adapter."""

import argparse
import sys
from collections.abc import Sequence
from datetime import date
from typing import Any

from mlx_stable import command, config

GROUPS = (*config.TRAINING_GROUPS, "probe")


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.make_parser("probe", __doc__, GROUPS)
    text = "also replay one resident batch, which leaves only compute (default: yes)"
    parser.add_argument("--same-batch", action=argparse.BooleanOptionalAction, default=True, help=text)
    return command.run(parser, argv, _run)


def _run(given: dict[str, Any]) -> command.Result:
    from mlx_stable import console
    from mlx_stable.adapters.inherit import with_adapter
    from mlx_stable.diagnostics import timing, verdict
    from mlx_stable.training import host
    from mlx_stable.training.guard import warn_only
    from mlx_stable.training.job import Job
    from mlx_stable.training.preflight import preflight
    from mlx_stable.training.ranks import Ranks

    same_batch = given.pop("same_batch")
    given = with_adapter(config.gather(given, GROUPS))
    options = config.Options(**given)
    if idle := [config.flag(name) for name in config.names_in(["run", "scoring"]) if name in given]:
        console.note(
            f"The probe only times updates and writes nothing, so these do not apply: {', '.join(idle)}."
        )
    job = Job.prepare(options, date.today(), Ranks(options.peer_timeout))
    with host.staying_awake(), host.managing_device(job.plan):
        preflight(job, warn_only)
        result = verdict.judge(job, timing.measure(job, same_batch))
    verdict.show(result)
    return command.Result(result)


if __name__ == "__main__":
    sys.exit(main())
