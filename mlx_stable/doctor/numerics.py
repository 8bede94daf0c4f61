"""The operations that training relies on, each against a float64 NumPy reference."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_stable.core import events
from mlx_stable.models import attention, cpu_products
from mlx_stable.models.decoder import Attention
from mlx_stable.models.log_probs import chunked_log_probs
from mlx_stable.models.masks import Mask
from mlx_stable.models.precision import DTYPES

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}
"""Limits on the relative error, by norm. In half precision they allow about ten roundings."""
_TOKENS = _WIDTH = 64
_HEADS = 2
_VOCABULARY = 1024
_DIRECTIONS = 4


@dataclass(frozen=True)
class Case:
    name: str
    x: np.ndarray
    ours: Callable[[mx.array], mx.array]
    reference: Callable[[np.ndarray], np.ndarray]


def rounds_float32_products() -> bool:
    """Whether float32 matmuls keep only TF32's 11 bits, as on an M5 unless MLX_ENABLE_TF32 is 0."""
    values = mx.full((256, 256), 1 + 2.0**-14)
    return not mx.array_equal(values @ mx.eye(256), values)


def check_all() -> Iterator[dict[str, Any]]:
    for dtype_name, dtype in events.track(DTYPES.items(), "Testing each dtype"):
        for case in _cases(dtype):
            yield _check(case, dtype_name)


def _check(case: Case, dtype_name: str) -> dict[str, Any]:
    """The reference's gradient is a central difference, along the computed gradient and random directions."""
    random = np.random.default_rng(0)
    x = mx.array(case.x.astype(np.float32)).astype(DTYPES[dtype_name])
    rounded = _float64(x)
    expected = case.reference(rounded)
    weights = random.normal(size=expected.shape).astype(np.float32)
    for _ in range(2):  # The first pass builds the kernels.
        started = time.perf_counter()
        (output,), (gradient,) = mx.vjp(lambda x: case.ours(x).astype(mx.float32), [x], [mx.array(weights)])
        mx.eval(output, gradient)
        seconds = time.perf_counter() - started
    found, step = _float64(gradient), 1e-4 * rounded.std()
    finite = np.nan_to_num(found)
    directions = [*random.normal(size=(_DIRECTIONS, *x.shape)), finite / (np.linalg.norm(finite) or 1)]
    differences = [
        ((case.reference(rounded + step * d) - case.reference(rounded - step * d)) * weights).sum()
        for d in directions
    ]
    slopes = np.array([(found * d).sum() for d in directions])
    errors = {
        "output_error": _error(_float64(output), expected),
        "gradient_error": _error(slopes, np.array(differences) / (2 * step)),
    }
    passed = all(error is not None and error <= TOLERANCES[dtype_name] for error in errors.values())
    return {"name": f"{case.name}, {dtype_name}", "passed": passed, **errors, "seconds": seconds}


def _float64(x: mx.array) -> np.ndarray:
    return np.array(x.astype(mx.float32)).astype(np.float64)


def _error(found: np.ndarray, expected: np.ndarray) -> float | None:
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    return error if np.isfinite(error) else None


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _attention(name: str, x: np.ndarray, mask: Mask, visible: np.ndarray, rows: int = _TOKENS) -> Case:
    def reference(x: np.ndarray) -> np.ndarray:
        scores = np.where(visible, x[0] @ x[1].swapaxes(-1, -2) / np.sqrt(_WIDTH), -np.inf)
        return (np.exp(_log_softmax(scores)) @ x[2]).swapaxes(1, 2).reshape(1, _TOKENS, -1)[:, :rows]

    return Case(
        f"attention ({name})", x, lambda x: attention.attend(x[0], x[1], x[2], mask)[:, :rows], reference
    )


def _cases(dtype: mx.Dtype) -> Iterator[Case]:
    random = np.random.default_rng(1)
    heads, causal = random.normal(size=(3, 1, _HEADS, _TOKENS, _WIDTH)), np.tri(_TOKENS, dtype=bool)
    window, real = causal & ~np.tri(_TOKENS, k=-16, dtype=bool), _TOKENS // 2
    yield _attention("causal", heads, "causal", causal)
    yield _attention("boolean mask", heads, mx.array(window), window)
    padded = heads * np.where(np.arange(_TOKENS) < real, 1, 30)[:, None]
    yield _attention("padded", padded, "causal", causal & (np.arange(_TOKENS) < real), real)

    # These values' squares overflow float16, as those of a real residual stream do.
    large = 300 * random.normal(size=(_TOKENS, _WIDTH))
    rms, layer = nn.RMSNorm(_WIDTH), nn.LayerNorm(_WIDTH)

    def by_rms(x: np.ndarray) -> np.ndarray:
        return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + 1e-5)

    yield Case("RMSNorm", large, rms, by_rms)
    yield Case("LayerNorm", large, layer, lambda x: by_rms(x - x.mean(axis=-1, keepdims=True)))

    def rotated(x: np.ndarray) -> np.ndarray:
        angles = np.arange(_TOKENS)[:, None] / 10000 ** (np.arange(0, _WIDTH, 2) / _WIDTH)
        turned = (x[..., : _WIDTH // 2] + 1j * x[..., _WIDTH // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)[:, None]

    yield Case("RoPE", heads[0, 0], Attention(_WIDTH, nn.RoPE(_WIDTH), None).heads, rotated)

    states, head = random.normal(size=(_TOKENS, _WIDTH)), nn.Linear(_WIDTH, _VOCABULARY, bias=False)
    head.weight = mx.array(random.normal(scale=0.3, size=(_VOCABULARY, _WIDTH))).astype(dtype)
    for bits in (4, 8):
        yield _product(f"{bits}-bit matmul", states, head.to_quantized(bits=bits))
    targets, matrix = random.integers(_VOCABULARY, size=_TOKENS), _float64(head.weight)

    def logits(x: mx.array) -> mx.array:
        return head(x.astype(dtype)).astype(mx.float32)

    yield Case(
        "loss",
        states,
        lambda x: chunked_log_probs(logits, _VOCABULARY, x.astype(mx.float32), mx.array(targets)),
        lambda x: _log_softmax(x @ matrix.T)[np.arange(_TOKENS), targets],
    )


def _product(name: str, x: np.ndarray, layer: nn.Module) -> Case:
    matrix = _float64(cpu_products.dense_weight(layer))
    cpu_products.route(layer)
    return Case(name, x, layer, lambda x: x @ matrix.T)
