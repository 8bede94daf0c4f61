"""Direct preference optimisation. Its reference is the same model, under the reference weights."""

from contextlib import nullcontext
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlx_stable import storage
from mlx_stable.models.decoder import Inputs
from mlx_stable.processing.batch import Batch, collate
from mlx_stable.training.objectives.base import Totals
from mlx_stable.training.objectives.preference import Preference, answer_log_probs, pair_totals


class Dpo(Preference):
    def constants(self, batch: Batch) -> Inputs:
        pairs = [self._reference(batch.only(number)) for number in range(len(batch.rows))]
        return {"reference": mx.array(np.concatenate(pairs))}

    def loss(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        rewards = self.options.beta * (answer_log_probs(log_probs, inputs) - inputs["reference"])
        margins = rewards[:, 0] - rewards[:, 1]
        return pair_totals(mx.logaddexp(-margins, 0).sum(), margins)

    @cached_property
    def _references(self) -> dict[str, np.ndarray]:
        return {}

    def _reference(self, pair: Batch) -> np.ndarray:
        """Computed once, and alone, so that it is the same in any batch, on any rank and after a resume."""
        key = storage.digest_values(
            sorted(self.model.precision.promoted),
            [(part.token_ids.tobytes(), part.answer_starts) for part in pair.sequences],
            [placed.image.digest for placed in pair.rows[0].images],
        )
        if (known := self._references.get(key)) is not None:
            return known
        weights = self.reference_weights
        with self.adapter.using(weights) if self.adapter and weights is not None else nullcontext():
            inputs = collate(self.model, pair)
            scores = np.array(answer_log_probs(self.log_probs(inputs), inputs))
        # A traced or widened pass does not use the precision that training does.
        if np.isfinite(scores).all() and self.model.precision.is_usual:
            self._references[key] = scores
        return scores
