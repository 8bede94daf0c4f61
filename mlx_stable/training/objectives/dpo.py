"""Direct preference optimisation. Its reference is the same model, under the reference weights."""

import mlx.core as mx

from mlx_stable.data.supervision import Supervision
from mlx_stable.models.decoder import Inputs
from mlx_stable.training.objectives.base import Totals
from mlx_stable.training.objectives.preference import PAIR_METRICS, ComparingObjective, by_answer, pair_totals


class Dpo(ComparingObjective):
    metrics = PAIR_METRICS
    row_needs = Supervision(pairs=True)

    def loss(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        rewards = self.options.preference_beta * (by_answer(log_probs, inputs) - inputs["reference"])
        margins = rewards[0::2] - rewards[1::2]
        return pair_totals(mx.logaddexp(-margins, 0).sum(), margins)
