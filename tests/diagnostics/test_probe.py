"""Planted bottlenecks. A fake clock that only the planted stages advance keeps the verdicts exact."""

from pathlib import Path

import pytest
from PIL import Image

from mlx_stable.data import images
from mlx_stable.models.families.idefics3 import Idefics3
from mlx_stable.probe import device
from mlx_stable.processing import pixels
from mlx_stable.processing.stopwatch import Stopwatch
from mlx_stable.session import session as session
from mlx_stable.training.backward import Backward
from tests.helpers import events, succeed, text_rows, write_jsonl


@pytest.fixture
def costs(monkeypatch):
    """Seconds for each call, by stage. Decoding costs by the megapixel."""
    costs, now = {"read": 0.001, "decode": 0.02, "preprocess": 0, "tower": 0.01, "step": 0.2}, [0.0]

    def charge(owner, name, price):
        original = getattr(owner, name)

        def timed(*arguments, **keywords):
            result = original(*arguments, **keywords)
            now[0] += price(result)
            return result

        monkeypatch.setattr(owner, name, timed)

    monkeypatch.setattr(session, "Stopwatch", lambda: Stopwatch(lambda: now[0]))
    monkeypatch.setattr(device, "_LARGEST_SIDE", 256)
    charge(images, "read_bytes", lambda _: costs["read"])
    charge(images, "decode", lambda decoded: costs["decode"] * decoded.size / 3e6)
    charge(pixels, "preprocess", lambda _: costs["preprocess"])
    charge(Idefics3, "encode_image", lambda _: costs["tower"])
    charge(Backward, "__call__", lambda _: costs["step"])
    return costs


@pytest.fixture
def probe(smol, colours):
    usual = {"model_path": smol.path, "dataset": colours, "workers": 0, "no_image_splitting": True}
    return lambda **options: succeed("probe", "--same-batch", **usual | options)


def test_a_heavy_model_is_compute_bound_and_nothing_is_written(probe, costs, tmp_path):
    result = probe(epochs=10)
    assert (result["verdict"], result["slowest_stage"], result["within_noise"]) == (
        "compute",
        "forward_backward",
        False,
    )
    assert result["same_batch_seconds"] == pytest.approx(0.2)
    assert result["stages"]["first_epoch"]["vision_tower"] == pytest.approx(0.04)
    assert (
        result["stages"]["cached_epochs"]["vision_tower"] == result["stages"]["cached_epochs"]["decode"] == 0
    )
    assert result["projected_seconds"] == pytest.approx(30 * 0.2 + 12 * 0.011, rel=0.01)
    assert result["device_busy_share"] > 0.95
    assert result["peak_flops"] > result["achieved_flops"] > 0
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
    assert not list(tmp_path.rglob("*.features"))


def test_slow_storage_is_data_bound(probe, costs):
    costs["read"] = 0.2
    result = probe(no_feature_cache=True)
    assert (result["verdict"], result["slowest_stage"]) == ("data", "read")
    assert result["waiting_share"] == pytest.approx(0.8 / 1.04, abs=0.01)
    assert result["loader_seconds"] > 5 * result["same_batch_seconds"]
    assert "internal disk" in result["advice"]


def test_huge_images_are_data_bound_until_the_cache_has_them(probe, costs):
    Image.new("RGB", (2000, 1500), "teal").save("huge.jpg")
    costs["decode"], rows = 0.1, write_jsonl(Path("rows.jsonl"), [{"image": "huge.jpg", "caption": "teal"}])
    result = probe(dataset=rows, epochs=1, probe_steps=1)
    assert (result["verdict"], result["slowest_stage"]) == ("data", "decode")
    assert probe(dataset=rows, epochs=50, probe_steps=1)["verdict"] == "compute"


def test_a_heavy_tower_without_the_cache_is_told_to_use_it(probe, costs):
    costs["tower"] = 1
    result = probe(no_feature_cache=True)
    assert (result["verdict"], result["slowest_stage"]) == ("compute", "vision_tower")
    assert "--no-feature-cache" in result["advice"]


def test_a_heavy_tower_with_the_cache_is_named(probe, costs):
    costs["tower"] = 1
    assert "vision tower" in probe(no_image_splitting=True)["advice"]


def test_a_margin_within_the_noise_is_called_that(probe, costs, monkeypatch):
    read, prices = images.read_bytes, iter([0.005] * 24 + [0.03] * 999)
    monkeypatch.setattr(images, "read_bytes", lambda source: costs.update(read=next(prices)) or read(source))
    assert probe(no_feature_cache=True)["within_noise"]


def test_lora_warns_once_when_it_keeps_waiting(train, costs):
    costs["read"] = 0.2
    train(workers=0, no_feature_cache=True, steps=12)
    assert len(events("run", "data_bound")) == 1


def test_it_runs_on_the_real_clock_with_workers_and_text(probe, models):
    result = probe(
        model_path=models("llama").path, dataset=write_jsonl(Path("rows.jsonl"), text_rows()), workers=2
    )
    assert list(result["stages"]) == ["first_epoch"]
    assert result["loader_seconds"] > 0 < result["same_batch_seconds"]


def test_the_gpu_figure_is_read_and_never_made_up():
    assert device.parse_gpu_utilization('"PerformanceStatistics" = {"Device Utilization %"=87,"x"=1}') == 0.87
    assert device.parse_gpu_utilization("") is None


def test_resizing_on_the_device_is_the_data_side(probe, train, costs):
    costs["preprocess"] = 0.5
    result = probe()
    assert (result["verdict"], result["slowest_stage"]) == ("data", "preprocess")
    assert result["waiting_share"] < 0.01 < 0.7 < result["data_share"]
    train(workers=0, no_feature_cache=True, steps=6)
    assert "Scale the photos down" in events("run", "data_bound")[0]["message"]
