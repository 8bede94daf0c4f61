"""The blocks that vision towers share, under the same precision policy as the decoder."""

import mlx.core as mx
import mlx.nn as nn

from mlx_stable.models import ops
from mlx_stable.models.precision import Precision


def attention(
    precision: Precision, module: nn.Module, output: nn.Module, x: mx.array, mask: mx.array | None
) -> mx.array:
    def block(x: mx.array) -> mx.array:
        projections = (module.q_proj, module.k_proj, module.v_proj)
        queries, keys, values = (ops.split_heads(project(x), module.num_heads) for project in projections)
        return output(ops.attend(queries, keys, values, mask))

    return precision.run(module, block, x)


def mlp(precision: Precision, module: nn.Module, activation: str, x: mx.array) -> mx.array:
    return precision.run(module, lambda x: module.fc2(ops.ACTIVATIONS[activation](module.fc1(x))), x)
