"""Find what limits a run's speed. Takes the flags of lora, and writes no adapter."""

import argparse
from collections.abc import Sequence
from typing import Any

from mlx_stable.core import config, events
from mlx_stable.core.options import ProbeOptions, RunOptions, TrainOptions
from mlx_stable.terminal import command, peer_flags

EXAMPLE = "mlx-stable probe photos/ --auto"
NAMES = config.names_in(TrainOptions, ProbeOptions)
_VALIDATION = ["validate_every", "early_stopping", "samples", "score_rows", "best_by", "max_new_tokens"]
_WITHOUT_EFFECT = [*config.names_in(RunOptions), *_VALIDATION]


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.make_data_parser("probe", __doc__, EXAMPLE, NAMES)
    text = "also replay one resident batch, which leaves only compute (default: yes)"
    parser.add_argument("--same-batch", action=argparse.BooleanOptionalAction, default=True, help=text)
    peer_flags.add_to(parser)
    return command.run(parser, argv, _run)


def _run(given: dict[str, Any]) -> command.Result:
    from mlx_stable.adapters.inherit import with_adapter
    from mlx_stable.core import host
    from mlx_stable.core.ranks import ProcessGroup
    from mlx_stable.probe import timing, verdict
    from mlx_stable.training import auto
    from mlx_stable.training.checkpointing.run import Run
    from mlx_stable.training.trainer import Trainer

    same_batch = given.pop("same_batch")
    given = with_adapter(config.gather(peer_flags.translate(given, "probe", NAMES), NAMES))
    options = config.Options(**given)
    options.require_allowed("probe")
    if idle := [config.flag(name) for name in _WITHOUT_EFFECT if name in given]:
        events.note(
            f"The probe only times updates and writes nothing, so these do not apply: {', '.join(idle)}."
        )
    auto.require_inputs(options, "probe")
    group = ProcessGroup(options.peer_timeout)
    chosen = auto.choose(given, group, leaving=_WITHOUT_EFFECT)
    trainer = Trainer(Run(config.Options(**given | chosen), given, group))
    with host.staying_awake(), trainer.memory.in_force():
        events.note(trainer.describe_plan())
        trainer.check_first_batch()
        trainer.memory.load_decoder()
        result = verdict.judge(trainer, timing.measure(trainer, same_batch))
    verdict.show(result)
    return command.Result(result)
