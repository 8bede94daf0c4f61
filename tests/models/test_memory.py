"""What keeps less in memory, each beside its naive twin."""

import gc

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from PIL import Image

from mlx_stable.adapters.lora import LoraLinear, LoraSpec
from mlx_stable.memory.measure import usage
from mlx_stable.models import attention, cpu_products, gated_delta, masks, ops
from mlx_stable.models.images import ImagePlan
from mlx_stable.processing import pixels
from tests.helpers import assert_close, make_trainer, mixed_rows

pytestmark = [pytest.mark.on_cpu, pytest.mark.exact_memory]


def with_gradients(function, *arrays):
    output = function(*arrays)
    cotangent = mx.random.normal(output.shape, key=mx.random.key(1)).astype(output.dtype)
    outputs, gradients = mx.vjp(function, list(arrays), [cotangent])
    return [np.array(array.astype(mx.float32)) for array in (*outputs, *gradients)]


def usage_of(function, *arrays):
    mx.eval(arrays, cotangent := mx.ones_like(function(*arrays)))
    gc.collect()
    previous = mx.set_memory_limit(0)
    try:
        return usage(lambda: mx.vjp(function, list(arrays), [cotangent]))
    finally:
        mx.set_memory_limit(previous)


def runs(length):
    return masks.number_runs(np.stack([np.arange(length) // 20 % 2 == row for row in (0, 1, 0)]))


MASKS = {
    "none": lambda length: None,
    "causal": lambda length: "causal",
    "window": lambda length: masks.causal(length, 24),
    "two-way": lambda length: masks.causal(length, 24, runs(length)),
    "padding": lambda length: (mx.arange(length) < mx.array([9, 50, 70])[:, None])[:, None, None],
}


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("kind", MASKS)
def test_attention_in_blocks_equals_the_whole(kind, cap, monkeypatch):
    arrays = [mx.random.normal((3, heads, 70, 8)) for heads in (4, 2, 2)]

    def attend(queries, keys, values):
        return attention.attend(queries, keys, values, MASKS[kind](70), cap=cap)

    expected = with_gradients(attend, *arrays)
    for scores in (1, 2 * 4 * 70 * 70):  # Blocks of queries, and blocks of rows.
        monkeypatch.setattr(attention, "BLOCK_SCORES", scores)
        for found, whole in zip(with_gradients(attend, *arrays), expected, strict=True):
            assert_close(found, whole, 1e-5)


def test_masked_attention_takes_memory_in_proportion_to_the_length(monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_SCORES", 1)

    def peak(length):
        arrays = [mx.random.normal((3, 2, length, 8)) for _ in range(3)]
        return usage_of(lambda *heads: attention.attend(*heads, MASKS["two-way"](length)), *arrays).peak

    assert peak(2048) < 5.5 * peak(512)


def test_the_chunked_gated_delta_rule_equals_mlxs():
    queries, keys = (
        x / mx.linalg.norm(x, axis=-1, keepdims=True) for x in mx.random.normal((2, 2, 75, 2, 8)) + 2
    )
    values, (decays, strengths) = mx.random.normal((2, 75, 4, 6)), mx.random.uniform(shape=(2, 2, 75, 4))
    arrays = queries, keys, values, -30 * decays**8, strengths

    def theirs(queries, keys, values, log_decays, strengths):
        return mx.fast.gated_delta_update(queries, keys, values, mx.exp(log_decays), strengths)[0]

    def ours(*arrays):
        return gated_delta.gated_delta(*arrays)[0]

    for found, expected in zip(with_gradients(ours, *arrays), with_gradients(theirs, *arrays), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_a_widened_product_is_the_exact_one_rounded_once(dtype, bits, monkeypatch):
    monkeypatch.setattr(cpu_products, "BLOCK_BYTES", 4 * 128 * 30)
    layer = nn.Linear(128, 100)
    layer.set_dtype(dtype)
    layer, x = layer.to_quantized(bits=bits) if bits else layer, mx.random.normal((2, 5, 128)).astype(dtype)
    matrix = cpu_products.dense_weight(layer)
    expected = with_gradients(lambda x: (x.astype(mx.float32) @ matrix.T + layer.bias).astype(dtype), x)
    cpu_products.route(layer)
    assert layer(x).dtype == dtype
    for found, exact in zip(with_gradients(layer, x), expected, strict=True):
        assert (found != exact).mean() < 0.01
        np.testing.assert_allclose(found, exact, rtol=mx.finfo(dtype).eps, atol=1e-6)


def test_a_widened_product_never_holds_the_whole_matrix(monkeypatch):
    monkeypatch.setattr(cpu_products, "BLOCK_BYTES", 2**18)
    layer = nn.Linear(1024, 4096, bias=False).to_quantized()
    mx.eval(layer.parameters())
    cpu_products.route(layer)
    assert usage_of(layer, mx.ones((2, 1024))).peak < 4 * 1024 * 4096 / 8


def test_the_cpu_routes_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("MLX_STABLE_CPU_ROUTES", "0")
    cpu_products.route(layer := nn.Linear(64, 64).to_quantized())
    assert (type(layer), ops.has_slow_exp(mx.ones(1))) == (nn.QuantizedLinear, False)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_lora_keeps_no_float32_copy_of_its_input(dropout):
    linear, x = nn.Linear(2048, 32, bias=False), mx.ones((512, 2048), mx.bfloat16)
    linear.set_dtype(mx.bfloat16)
    layer = LoraLinear(linear, LoraSpec(8, 16, dropout, ()))
    layer._dropout_key = mx.random.key(0) if dropout else None
    mx.eval(layer.parameters())

    def adapted(x, a):
        layer.lora_a = a
        return layer(x)

    assert usage_of(adapted, x, layer.lora_a).kept < x.nbytes / 4


def test_an_activation_keeps_none_of_its_intermediates():
    gate, up = mx.ones((512, 1024)), mx.ones((512, 1024))
    assert usage_of(lambda g, u: nn.gelu_approx(g) * u, gate, up).kept > 3 * gate.nbytes
    assert usage_of(lambda g, u: ops.activate(nn.gelu_approx, g, u), gate, up).kept < 1.1 * gate.nbytes


@pytest.mark.parametrize("resizes", [((1536, 2048), (512, 512)), ((2996, 4004),)], ids=str)
def test_resizing_12_megapixels_is_bounded_and_gives_the_same_pixels(smol, resizes, monkeypatch):
    recipe, plan = (
        make_trainer(model_path=smol.path, dataset=mixed_rows()).loader.features.recipe,
        ImagePlan.single_tile(*resizes),
    )
    photo = np.array(
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)).resize(
            (4032, 3024)
        )
    )
    bound = pixels.working_bytes((3024, 4032), plan)
    assert 0.5 * bound < usage(lambda: (pixels.preprocess(photo, plan, recipe), [])).peak <= bound
    in_strips = pixels.resize(mx.array(photo), resizes[0], recipe.resample)
    monkeypatch.setattr(pixels, "STRIP_BYTES", 2**40)
    assert (in_strips != pixels.resize(mx.array(photo), resizes[0], recipe.resample)).mean() < 1e-4
