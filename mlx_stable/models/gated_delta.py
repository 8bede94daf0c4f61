"""The gated delta rule of Qwen3.5's linear attention, in float32."""

import mlx.core as mx
import numpy as np

from mlx_stable.models import fast_paths
from mlx_stable.models.precision import on_cpu

_KERNEL_WIDTH = 128
CHUNK = 32


def gated_delta(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    log_decays: mx.array,
    strengths: mx.array,
    initial: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    """The outputs, and the state after the last token: (rows, heads, value width, key width).

    All inputs but `initial` are (rows, tokens, heads). Queries, keys and values add a width axis.
    """
    has_kernel = not on_cpu() and keys.shape[-1] == values.shape[-1] == _KERNEL_WIDTH
    if (has_kernel or values.shape[1] == 1) and fast_paths.take("recurrence"):
        output, final = mx.fast.gated_delta_update(
            queries, keys, values, mx.exp(log_decays), strengths, initial_state=initial
        )
        return output, final
    # Without its kernel, MLX goes a token at a time and keeps a whole state for each.
    length, repeats = values.shape[1], values.shape[2] // keys.shape[2]

    def in_chunks(x: mx.array) -> mx.array:
        padded = mx.pad(x, [(0, 0), (0, -length % CHUNK), (0, 0), (0, 0)])
        return mx.unflatten(padded, 1, (-1, CHUNK)).transpose(1, 0, 3, 2, 4)

    queries, keys = (in_chunks(mx.repeat(x, repeats, axis=2)) for x in (queries, keys))
    values, log_decays, strengths = map(in_chunks, (values, log_decays[..., None], strengths[..., None]))
    # Sum the log decays of each pair of tokens anew: subtracting running sums loses small terms.
    between = mx.tril(mx.exp(mx.cumsum(log_decays * mx.tri(CHUNK, CHUNK, -1), axis=-2)))
    from_start, to_end = mx.exp(mx.cumsum(log_decays, axis=-2)), between[..., -1, :, None]
    solve = _unit_triangular_inverse(strengths * (keys @ keys.swapaxes(-1, -2)) * between)
    stages = (
        solve @ (strengths * values),
        solve @ (strengths * from_start * keys),
        from_start * queries,
        (queries @ keys.swapaxes(-1, -2)) * between,
        (to_end * keys).swapaxes(-1, -2),
        from_start[..., -1:, :],
    )
    state, outputs = mx.zeros((1, *values.shape[1:3], keys.shape[-1], values.shape[-1])), []
    state = state if initial is None else initial.swapaxes(-1, -2)[None]
    chunks = zip(*(mx.split(x, len(x)) for x in stages), strict=True)
    for written, erased, asked, within, carried, kept in chunks:
        changes = written - erased @ state
        outputs.append(asked @ state + within @ changes)
        state = kept * state + carried @ changes
    output = mx.concatenate(outputs).transpose(1, 0, 3, 2, 4).flatten(1, 2)
    return output[:, :length], state[0].swapaxes(-1, -2)


def _unit_triangular_inverse(matrix: mx.array) -> mx.array:
    """Invert the identity plus `matrix`'s strict lower triangle, in ever larger diagonal blocks."""
    down, across = np.indices((CHUNK, CHUNK))
    inverse, size = mx.eye(CHUNK), 1
    while size < CHUNK:
        joins_halves = (down // size == across // size + 1) & (down // size % 2 == 1)
        inverse = inverse - inverse @ (matrix * mx.array(joins_halves)) @ inverse
        size *= 2
    return inverse
