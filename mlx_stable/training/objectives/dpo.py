"""Direct preference optimisation. Its reference is the same model, under the reference weights."""

from contextlib import nullcontext
from functools import cached_property, partial

import mlx.core as mx
import numpy as np

from mlx_stable import storage
from mlx_stable.models.decoder import Inputs
from mlx_stable.processing.batch import Batch, collate
from mlx_stable.training.objectives.base import Totals
from mlx_stable.training.objectives.preference import Preference, answer_log_probs, pair_totals


class Dpo(Preference):
    def constants(self, batch: Batch) -> Inputs:
        pairs = map(batch.only, range(len(batch.rows)))
        scores = [
            self.scores.get(self._reference_key, pair, partial(self._reference, pair)) for pair in pairs
        ]
        return {"reference": mx.array(np.stack(scores))}

    def loss(self, log_probs: mx.array, inputs: Inputs) -> Totals:
        rewards = self.options.preference_beta * (answer_log_probs(log_probs, inputs) - inputs["reference"])
        margins = rewards[:, 0] - rewards[:, 1]
        return pair_totals(mx.logaddexp(-margins, 0).sum(), margins)

    @cached_property
    def _reference_key(self) -> str:
        """Every new adapter starts as the base model, whatever its seed and rank."""
        if self.adapter is None or self.reference_weights is None:
            return ""
        spec, matrices = self.adapter.spec, self.adapter.matrices(self.reference_weights)
        changes = (
            spec.dora or spec.whole or any(m.any() for name, m in matrices.items() if name.endswith("lora_b"))
        )
        content = (spec.scale, storage.digest(np.array(self.reference_weights).tobytes())) if changes else ()
        return storage.digest_values(list(matrices), content)

    def _reference(self, pair: Batch) -> np.ndarray:
        """Alone, so that it is the same in any batch, on any rank and after a resume."""
        weights = self.reference_weights
        with self.adapter.using(weights) if self.adapter and weights is not None else nullcontext():
            inputs = collate(self.model, pair)
            return np.array(answer_log_probs(self.log_probs(inputs), inputs))
