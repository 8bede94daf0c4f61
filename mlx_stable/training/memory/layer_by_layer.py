"""The loss and gradient of one batch, with one layer's activations and weights in memory at a time.

The forward pass keeps only each layer's input. Going back, each layer is read if it is not resident, run
again, differentiated and evaluated before the next.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from mlx_stable.adapters.lora import Adapter
from mlx_stable.models.base import Model
from mlx_stable.models.decoder import Context, Inputs
from mlx_stable.processing.batch import Batch, collate
from mlx_stable.training.memory.backward import Backward
from mlx_stable.training.objectives.base import Totals
from mlx_stable.training.objectives.log_probs import target_log_probs

HIDDEN = "hidden"
"""The residual stream's name among a stage's inputs and outputs. The others are the model's states."""


@dataclass(frozen=True)
class Stages:
    """An adapter's matrices, by where in the forward pass they are used."""

    before: Inputs
    layers: list[Inputs]
    after: Inputs

    @classmethod
    def of(cls, model: Model, matrices: Inputs) -> "Stages":
        stages, inside = cls({}, [{} for _ in model.layers], {}), f"{model.layers_path}."
        for name, matrix in matrices.items():
            if name.startswith(inside):
                stages.layers[int(name.removeprefix(inside).partition(".")[0])][name] = matrix
            else:
                is_late = name.startswith((f"{model.head_path}.", f"{model.decoder_path}.norm."))
                (stages.after if is_late else stages.before)[name] = matrix
        if model.head is None:  # The embedding is the head too.
            table = f"{model.decoder_path}.embed_tokens.weight"
            stages.after.update({table: matrices[table]} if table in matrices else {})
        return stages

    @property
    def from_last_to_first(self) -> list[Inputs]:
        return [self.after, *reversed(self.layers), self.before]

    @property
    def first_trained_layer(self) -> int:
        """No gradient is needed below it."""
        return 0 if self.before else next((n for n, own in enumerate(self.layers) if own), len(self.layers))


def run_layer(model: Model, context: Context, index: int, arrays: Inputs) -> Inputs:
    states = {name: value for name, value in arrays.items() if name != HIDDEN}
    hidden, added = model.run_layer(index, context, context.inputs["logit_positions"], arrays[HIDDEN], states)
    return {HIDDEN: hidden} | added


def differentiate_layer(
    model: Model,
    adapter: Adapter,
    context: Context,
    index: int,
    arrays: Inputs,
    wanted: Inputs,
    cotangents: Inputs,
) -> tuple[list[mx.array], Inputs]:
    """The layer's outputs, and the gradient of each of `wanted`: its matrices, and some of `arrays`."""

    def layer(*values: mx.array) -> list[mx.array]:
        given = dict(zip(wanted, values, strict=True))
        adapter.assign({name: value for name, value in given.items() if name not in arrays})
        outputs = run_layer(model, context, index, {name: given.get(name, arrays[name]) for name in arrays})
        return [outputs[name] for name in cotangents]

    try:
        outputs, gradients = mx.vjp(layer, list(wanted.values()), list(cotangents.values()))
    finally:
        adapter.assign({name: value for name, value in wanted.items() if name not in arrays})
    return outputs, dict(zip(wanted, gradients, strict=True))


class LayerByLayer(Backward):
    def __call__(self, weights: mx.array, batch: Batch, loss_scale: float, dropout_key: mx.array) -> Totals:
        model, constants = self.objective.model, self.objective.constants(batch)
        with self.adapter.using(weights):
            self.adapter.bind(matrices := self.adapter.split(weights), dropout_key)
            stages = Stages.of(model, matrices)
            arrays, context = self._enter(batch, {})
            inputs = context.inputs | constants
            saved = self._forward(context, arrays, stages.first_trained_layer)
            score = partial(
                self._score, inputs, self.adapter.widened(stages.after), saved.pop()[HIDDEN], loss_scale
            )
            totals, gradients = model.weights.run(model.output_modules, score)
            del score
            finish = partial(self.finish_stage, gradients=gradients, factor=totals["count"] / loss_scale)
            finish(stages.after)
            self._backward(context, saved, stages, gradients, finish)
            if stages.before:
                entry = partial(
                    self._differentiate_entry, batch, self.adapter.widened(stages.before), gradients
                )
                gradients |= model.weights.run(model.input_modules, entry)
                del entry
                finish(stages.before)
        return totals | {"gradient": self.joined(gradients) * (totals["count"] / loss_scale)}

    def finish_stage(self, matrices: Inputs, gradients: Inputs, factor: mx.array) -> None:
        """These matrices' gradients are complete. Times `factor`, they are those of the summed loss."""

    def joined(self, gradients: Inputs) -> mx.array:
        shapes = self.adapter.shapes.items()
        return mx.concatenate([gradients.get(name, mx.zeros(shape)).flatten() for name, shape in shapes])

    def _enter(self, batch: Batch, matrices: Inputs) -> tuple[Inputs, Context]:
        self.adapter.assign(matrices)
        model = self.objective.model
        hidden, context = model.enter_layers(
            collate(model, batch, gradient_checkpointing=True, pack=self.pack)
        )
        return {HIDDEN: hidden} | context.states, context

    def _forward(self, context: Context, arrays: Inputs, first_trained: int) -> list[Inputs]:
        """The inputs of each layer from `first_trained` on, and then the last one's outputs."""
        model, saved = self.objective.model, []
        for index, layer in enumerate(model.layers):
            if index >= first_trained:
                saved.append(arrays)
            run = partial(run_layer, model, context, index, arrays)
            arrays = arrays | model.weights.run([layer], run, model.layers[index + 1 : index + 2])
            mx.eval(arrays)
        return [*saved, arrays]

    def _score(
        self, inputs: Inputs, matrices: Inputs, hidden: mx.array, loss_scale: float
    ) -> tuple[Totals, Inputs]:
        model = self.objective.model

        def scaled_loss(given: Inputs) -> tuple[mx.array, Totals]:
            self.adapter.assign({name: given[name] for name in matrices})
            log_probs = target_log_probs(model, model.decoder.norm(given[HIDDEN]), inputs["targets"])
            totals = self.objective.loss(log_probs, inputs)
            return totals["loss"] * (loss_scale / mx.maximum(totals["count"], 1)), totals

        (_, totals), gradients = mx.value_and_grad(scaled_loss)(matrices | {HIDDEN: hidden})
        mx.eval(totals, gradients)
        return totals, gradients

    def _backward(
        self,
        context: Context,
        saved: list[Inputs],
        stages: Stages,
        gradients: Inputs,
        finish: Callable[[Inputs], None],
    ) -> None:
        """Adds to `gradients` each layer's matrices', and replaces its outputs' with its inputs'."""
        model, first = self.objective.model, stages.first_trained_layer
        constant = () if stages.before else context.states
        for index in reversed(range(first, len(model.layers))):
            arrays = saved.pop()
            outputs = [name for name in gradients if name not in self.adapter.shapes and name not in arrays]
            cotangents = {name: gradients.pop(name) for name in [HIDDEN, *outputs]}
            wanted = stages.layers[index] | {name: arrays[name] for name in arrays if name not in constant}
            run = partial(
                differentiate_layer, model, self.adapter, context, index, arrays, wanted, cotangents
            )
            upcoming = model.layers[max(index - 1, first) : index]
            found = model.weights.run([model.layers[index]], lambda run=run: run()[1], upcoming)  # type: ignore[misc]
            gradients |= {
                name: gradients[name] + new if name in gradients else new for name, new in found.items()
            }
            mx.eval([gradients[name] for name in found])
            del found
            finish(stages.layers[index])

    def _differentiate_entry(self, batch: Batch, matrices: Inputs, gradients: Inputs) -> Inputs:
        """For an adapter that reaches the embedding, the projector or the tower."""
        names = [name for name in gradients if name not in self.adapter.shapes]

        def enter(*values: mx.array) -> list[mx.array]:
            arrays, _ = self._enter(batch, dict(zip(matrices, values, strict=True)))
            return [arrays[name] for name in names]

        _, found = mx.vjp(enter, list(matrices.values()), [gradients[name] for name in names])
        return dict(zip(matrices, found, strict=True))
