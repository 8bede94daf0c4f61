"""Find what limits a run's speed. Takes the flags of lora, and writes no adapter."""

import argparse
import sys
from collections.abc import Sequence
from datetime import date
from typing import Any

from mlx_stable import command, config, peer_flags
from mlx_stable.errors import InputError
from mlx_stable.options import ProbeOptions, RunOptions, TrainOptions

EXAMPLE = (
    "mlx-stable probe --model-path HuggingFaceTB/SmolVLM-256M-Instruct --dataset photos/ --prompt 'What?'"
)
NAMES = config.names_in(TrainOptions, ProbeOptions)
_WITHOUT_EFFECT = [
    *config.names_in(RunOptions),
    "validate_every",
    "early_stopping",
    "samples",
    "score_rows",
    "best_by",
    "max_new_tokens",
]


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.make_parser("probe", __doc__, EXAMPLE, NAMES)
    text = "also replay one resident batch, which leaves only compute (default: yes)"
    parser.add_argument("--same-batch", action=argparse.BooleanOptionalAction, default=True, help=text)
    peer_flags.add_to(parser)
    return command.run(parser, argv, _run)


def _run(given: dict[str, Any]) -> command.Result:
    from mlx_stable import console
    from mlx_stable.adapters.inherit import with_adapter
    from mlx_stable.diagnostics import timing, verdict
    from mlx_stable.training import host
    from mlx_stable.training.distributed import ProcessGroup
    from mlx_stable.training.trainer import Trainer

    same_batch = given.pop("same_batch")
    given = with_adapter(config.gather(peer_flags.translate(given, "probe", NAMES), NAMES))
    options = config.Options(**given)
    if options.full_fine_tuning:
        raise InputError("probe does not time --full-fine-tuning. Leave it out to time the data.")
    if options.objective == "grpo":
        raise InputError(
            "probe replays fixed batches, and grpo samples its own. Leave out --objective to time the data."
        )
    if idle := [config.flag(name) for name in _WITHOUT_EFFECT if name in given]:
        console.note(
            f"The probe only times updates and writes nothing, so these do not apply: {', '.join(idle)}."
        )
    trainer = Trainer(options, ProcessGroup(options.peer_timeout), date.today(), settled=given)
    with host.staying_awake(), trainer.memory.in_force():
        console.note(trainer.describe_plan())
        trainer.check_first_batch()
        trainer.memory.load_decoder()
        result = verdict.judge(trainer, timing.measure(trainer, same_batch))
    verdict.show(result)
    return command.Result(result)


if __name__ == "__main__":
    sys.exit(main())
