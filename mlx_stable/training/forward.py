"""From a batch to its objective's totals. Training differentiates this; scoring only runs it."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_stable import storage
from mlx_stable.adapters.lora import Adapter
from mlx_stable.models.base import Model
from mlx_stable.models.decoder import Inputs
from mlx_stable.pipeline.batch import Batch, collate
from mlx_stable.training.log_probs import chunked_log_probs, log_probs_through_trained_head
from mlx_stable.training.objectives import Objective, Totals, answer_log_probs


@dataclass
class Forward:
    model: Model
    objective: Objective
    adapter: Adapter | None = None
    reference_weights: mx.array | None = None
    """The adapter weights of DPO's reference, which is this same model."""
    _references: dict[str, np.ndarray] = field(default_factory=dict)

    def constants(self, batch: Batch, mean_supervised: float) -> Inputs:
        """What the objective needs besides the batch. `mean_supervised` is over the whole update."""
        constants = {"mean_supervised": mx.array(mean_supervised, mx.float32)}
        if self.objective.needs_reference:
            pairs = [self._reference(batch.only(number)) for number in range(len(batch.rows))]
            constants["reference"] = mx.array(np.concatenate(pairs))
        return constants

    def log_probs(self, inputs: Inputs, differentiable: bool = False, recompute: bool = False) -> mx.array:
        hidden = self.model.hidden_states(inputs, inputs["predictors"], recompute)
        head = self.model.find(self.model.head_path) if self.model.has_fast_paths else None
        if differentiable and head is not None and tree_flatten(head.trainable_parameters()):
            return log_probs_through_trained_head(
                head, self.model.project, self.model.vocabulary_size, hidden, inputs["targets"]
            )
        return chunked_log_probs(
            self.model.project, self.model.vocabulary_size, hidden, inputs["targets"], differentiable
        )

    def evaluate(self, batch: Batch, mean_supervised: float = 1.0) -> Totals:
        """Under the installed weights, with no gradient and no dropout."""
        inputs = self.constants(batch, mean_supervised) | collate(self.model, batch)
        return self.objective.totals(self.log_probs(inputs), inputs)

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
        # A watched or widened pass does not use the precision that training does.
        if np.isfinite(scores).all() and self.model.precision.is_usual:
            self._references[key] = scores
        return scores
