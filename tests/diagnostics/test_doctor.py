import os
import platform

import mlx.core as mx
import pytest

from mlx_stable.doctor import health, numerics, rehearsal
from mlx_stable.models import attention
from mlx_stable.probe import device
from tests import surgery
from tests.helpers import command


@pytest.fixture(autouse=True)
def quick_peak(monkeypatch):
    monkeypatch.setattr(device, "_LARGEST_SIDE", 256)


def failures(result):
    # Whether OpenBLAS loads first depends on what else the test run has imported.
    return {check["name"] for check in result["checks"] if not check["passed"]} - {"BLAS"}


def test_every_operation_passes_in_every_dtype_and_headroom_is_found(models, tmp_path):
    path = surgery.scaled(models("idefics3").path, tmp_path / "loud", {"layers.1.mlp.up_proj.weight": 1e5})
    _, result = command("doctor", model_path=path)
    assert failures(result) == set()
    assert sum("output_error" in check for check in result["checks"]) == 27
    assert [entry["block"] for entry in result["headroom"] if entry["headroom"] < 1] == [
        "language_model.layers.1.mlp"
    ]
    assert any(entry["layer"].startswith("vision_model.encoder") for entry in result["headroom"])


@pytest.fixture
def no_rehearsal(monkeypatch):
    monkeypatch.setattr(health, "rehearse", list)


def test_a_kernel_with_wrong_results_fails_against_its_twin(monkeypatch):
    attend = mx.fast.scaled_dot_product_attention
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", lambda *x, **how: 1.1 * attend(*x, **how))
    assert [check["name"] for check in rehearsal.rehearse() if not check["passed"]] == [
        f"updates and answers with {title}" for title in ("fused attention", "every fast path")
    ]


def test_a_wrong_gradient_fails_its_checks(monkeypatch, no_rehearsal):
    attend = attention.attend
    monkeypatch.setattr(attention, "attend", lambda q, k, v, mask: attend(q, mx.stop_gradient(k), v, mask))
    status, result = command("doctor")
    assert status == 1
    assert {name.split()[0] for name in failures(result)} == {"attention"}
    assert len(failures(result)) == 9


def test_tf32_is_turned_off_and_named_if_it_is_on_all_the_same(monkeypatch, no_rehearsal):
    assert (os.environ["MLX_ENABLE_TF32"], numerics.rounds_float32_products()) == ("0", False)
    monkeypatch.setattr(numerics, "rounds_float32_products", lambda: True)
    monkeypatch.setattr(platform, "mac_ver", lambda: ("13.6.1", ("", "", ""), "arm64"))
    assert failures(command("doctor")[1]) == {"float32 products", "macOS version"}
