"""Group relative policy optimisation, with TRL's defaults: the mean is over all of an update's tokens."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing

import mlx.core as mx
import numpy as np

from mlx_stable.config import Options
from mlx_stable.errors import InputError
from mlx_stable.models.decoder import Inputs
from mlx_stable.processing.batch import Batch, collate
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.split import Split
from mlx_stable.processing.tokens import Supervision
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.tasks.base import Answer
from mlx_stable.training.objectives.base import Totals
from mlx_stable.training.objectives.rewards import Rewards
from mlx_stable.training.objectives.rollouts import Rollouts, SampledUpdate
from mlx_stable.training.objectives.sft import Sft
from mlx_stable.training.update import Update


class Grpo(Sft):
    """On a row's own answer, as in `eval` and the checks before a run, its loss is the ordinary one."""

    supervision = Supervision(samples=True)
    uses_beta = True

    def prepare(self, options: Options, data: ValidatedData) -> None:
        self.model.require("--objective grpo")
        for flag, is_set in (
            ("--freeze-image-tokens", options.freeze_image_tokens),
            ("--compile on", options.compile == "on"),
        ):
            if is_set:
                raise InputError(f"{flag} cannot be used with --objective grpo. Leave it out.")
        self.metrics = ("loss", "kl") if options.beta else ("loss",)
        rewards = Rewards.from_options(options, data)
        self.rollouts = Rollouts(
            rewards, options.group_size, options.answer_limit, options.seed, bool(options.beta)
        )

    def updates(
        self,
        loader: Loader,
        schedule: Iterable[list[int]],
        own_batches: Callable[[list[int]], list[list[int]]],
        start: int = 0,
    ) -> Generator[Update, None, None]:
        with closing(self.fetched(loader, schedule, own_batches)) as updates:
            for position, (rows, fetched) in enumerate(updates, start):
                yield SampledUpdate(rows, fetched, loader, self.rollouts, position)

    def rewards(self, split: Split, answers: list[Answer], position: int) -> list[float]:
        found = (float(self.rollouts.rewards(split, [answer], position)[0]) for answer in answers)
        return [reward for reward in found if not np.isnan(reward)]

    def constants(self, batch: Batch) -> Inputs:
        if batch.advantages is None or batch.copies is None:
            return {}
        lengths = [int(row.supervised.sum()) for row in batch.rows]
        constants = {
            "advantages": mx.array(batch.advantages.repeat(lengths)),
            "copies": mx.array(batch.copies.repeat(lengths)),
        }
        if self.options.beta and self.adapter and self.reference_weights is not None:
            with self.adapter.using(self.reference_weights):
                constants["reference"] = self.log_probs(collate(self.model, batch))
                mx.eval(constants)
        return constants

    def loss(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        if "advantages" not in inputs:
            return super().loss(log_probs, inputs)
        # Answers are used once, by the weights that sampled them. So this is 1, and PPO's clip never acts.
        ratio = mx.exp(log_probs - mx.stop_gradient(log_probs))
        totals = {"loss": -(ratio * inputs["advantages"]).sum(), "count": inputs["copies"].sum()}
        if self.options.beta:
            gap = inputs["reference"] - log_probs
            totals["kl"] = (inputs["copies"] * ratio * (mx.exp(gap) - gap - 1)).sum()
            totals["loss"] += self.options.beta * totals["kl"]
        return totals
