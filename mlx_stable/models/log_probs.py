"""Log-probabilities of the supervised tokens, a chunk of logits at a time, in float32."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from mlx_stable.models import autograd, ops
from mlx_stable.models.base import Model
from mlx_stable.models.decoder import Inputs
from mlx_stable.models.precision import Block

CHUNK_LOGITS = 2**23
_MIN_CHUNK_TOKENS = 32
_PROBABILITY_SCALE = 1024.0
"""Most of a large vocabulary's probabilities would underflow in float16 on the way back through the head."""


def chunk_tokens(vocabulary_size: int) -> int:
    return max(CHUNK_LOGITS // vocabulary_size, _MIN_CHUNK_TOKENS)


@autograd.no_grad()
def supervised_log_probs(model: Model, inputs: Inputs) -> mx.array:
    """Log-probabilities of a collated batch's supervised tokens, with no gradient."""
    hidden = model.hidden_states(inputs, inputs["logit_positions"])
    score = partial(target_log_probs, model, hidden, inputs["targets"])
    return model.weights.run(model.output_modules, score)


def target_log_probs(model: Model, hidden: mx.array, targets: mx.array) -> mx.array:
    if autograd.needs_gradient() and (head := model.trained_head):
        return _through_trained_head(head, model.project, model.vocabulary_size, hidden, targets)
    return chunked_log_probs(model.project, model.vocabulary_size, hidden, targets)


def chunked_log_probs(project: Block, vocabulary_size: int, hidden: mx.array, targets: mx.array) -> mx.array:
    """log p(target) for each row of `hidden`. With no gradient, a row may have several targets.

    The head must be frozen. Each chunk's gradient is taken while its logits exist, and only that gradient
    is kept. Leaving it to the backward pass would keep every chunk's logits, or compute them twice.
    """
    size = chunk_tokens(vocabulary_size)
    if not autograd.needs_gradient():
        return _in_chunks(project, size, hidden, targets, with_gradients=False)[0]

    @autograd.CustomFunction
    def with_gradients(hidden: mx.array, targets: mx.array) -> tuple[mx.array, ...]:
        return _in_chunks(project, size, hidden, targets, with_gradients=True)

    @with_gradients.vjp
    def gradient(primals: Any, cotangents: Any, outputs: Any) -> tuple[mx.array, ...]:
        return cotangents[0][:, None] * outputs[1], mx.zeros_like(primals[1])

    return with_gradients(hidden, targets)[0]


def _through_trained_head(
    head: nn.Module, project: Block, vocabulary_size: int, hidden: mx.array, targets: mx.array
) -> mx.array:
    """`chunked_log_probs`, with a gradient for `head`'s trained weights too.

    That gradient depends on how the objective weighs each token, so the backward pass recomputes the logits.
    """
    size = chunk_tokens(vocabulary_size)
    names, weights = zip(*tree_flatten(head.trainable_parameters()), strict=True)

    def project_with(states: mx.array, *weights: mx.array) -> mx.array:
        head.update(tree_unflatten(list(zip(names, weights, strict=True))))
        return project(states)

    @autograd.CustomFunction
    def log_probs(hidden: mx.array, targets: mx.array, *weights: mx.array) -> mx.array:
        return _in_chunks(lambda x: project_with(x, *weights), size, hidden, targets, with_gradients=False)[0]

    @log_probs.vjp
    def gradient(primals: Any, cotangent: mx.array, _: Any) -> tuple[mx.array, ...]:
        hidden, targets, *weights = primals
        pieces, totals = [], [mx.zeros_like(weight) for weight in weights]
        for start in range(0, len(hidden), size):
            part = slice(start, start + size)
            states: Any = mx.depends(hidden[part], [cotangent, *totals])
            logits = project_with(states, *weights)
            is_target = mx.arange(logits.shape[-1]) == targets[part, None]
            gradients = (is_target - mx.softmax(logits, axis=-1)) * cotangent[part, None]
            _, (piece, *added) = mx.vjp(project_with, [states, *weights], [gradients])
            pieces.append(piece)
            totals = [total + more for total, more in zip(totals, added, strict=True)]
        return mx.concatenate(pieces), mx.zeros_like(targets), *totals

    return log_probs(hidden, targets, *weights)


def _in_chunks(
    project: Block, size: int, hidden: mx.array, targets: mx.array, with_gradients: bool
) -> tuple[mx.array, ...]:
    results: list[list[mx.array]] = []
    for start in range(0, len(hidden), size):
        states: Any = hidden[start : start + size]
        if results:  # Otherwise MLX may schedule several chunks at once, and hold all their logits.
            states = mx.depends(states, results[-1])
        results.append(_score(project, states, targets[start : start + size], with_gradients))
    return tuple(mx.concatenate(list(column)) for column in zip(*results, strict=True))


def _score(project: Block, states: mx.array, targets: mx.array, with_gradients: bool) -> list[mx.array]:
    logits = project(states)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    weights = ops.exp(shifted)
    total = weights.sum(axis=-1, keepdims=True)
    columns = targets.reshape(len(targets), -1)
    log_probs = (mx.take_along_axis(shifted, columns, axis=-1) - mx.log(total)).reshape(targets.shape)
    if not with_gradients:
        return [log_probs]
    is_target = mx.arange(logits.shape[-1]) == columns
    logit_gradients = (is_target - weights / total) * _PROBABILITY_SCALE
    # MLX is lazy, so the forward half of this call is never computed.
    _, (gradients,) = mx.vjp(project, [states], [logit_gradients])
    return [log_probs, gradients / _PROBABILITY_SCALE]
