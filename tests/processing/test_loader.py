import threading
import time
from contextlib import closing
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_stable import InputError
from mlx_stable.data import images
from mlx_stable.processing.buckets import FINEST, Buckets
from mlx_stable.processing.sampler import Sampler
from tests import surgery
from tests.helpers import (
    adapter_vector,
    assert_close,
    loss_and_gradient,
    losses,
    make_trainer,
    picture,
    random_weights,
    write_colours,
)
from tests.models.test_parity import bound
from tests.tiny.families import VISION_FAMILIES


@given(
    st.lists(st.integers(2, 500), min_size=1, max_size=120),
    st.integers(1, 9),
    st.integers(0, 99),
    st.booleans(),
)
def test_each_epoch_has_every_row_once_and_can_be_entered_anywhere(lengths, size, seed, grouped):
    order = Sampler(
        np.arange(len(lengths)), np.array(lengths), size, seed, np.array(lengths) % 5 if grouped else None
    )
    updates = list(islice(order.updates(), 2 * order.updates_per_epoch))
    for epoch in (updates[: order.updates_per_epoch], updates[order.updates_per_epoch :]):
        assert sorted(row for rows in epoch for row in rows) == list(range(len(lengths)))
    assert next(order.updates(len(updates) - 1)) == updates[-1]


def test_batches_have_rows_of_like_length():
    lengths = np.random.default_rng(0).integers(20, 2000, 800)
    batches = islice(Sampler(np.arange(800), lengths, 4, 0).updates(), 200)
    assert sum(4 * lengths[rows].max() for rows in batches) < 1.15 * lengths.sum()


def test_bucketing_bounds_shapes_and_waste():
    round_up = Buckets(FINEST, 8192).tokens
    assert len({round_up(size) for size in range(1, 8193)}) <= 64
    assert all(size <= round_up(size) <= 1.125 * size for size in range(64, 8193))


def test_the_result_depends_on_the_seed_and_not_on_the_workers(train):
    for name, options in {"a": {"workers": 0}, "b": {"workers": 3}, "c": {"seed": 1}}.items():
        train(output_path=name, steps=4, **options)
    assert np.array_equal(adapter_vector("a"), adapter_vector("b"))
    assert losses("a") != losses("c")


def test_the_queue_is_bounded_and_fills_off_the_main_thread(usual):
    loader, threads = make_trainer(**usual, workers=2).loader, []
    loader.fetch = lambda indices: threads.append(threading.current_thread())
    with closing(loader.prefetch([n] for n in count())) as batches:
        next(batches)
        deadline = time.monotonic() + 30
        while len(threads) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
    assert len(threads) == 4
    assert threading.main_thread() not in threads


def test_a_workers_error_names_its_row(smol, tmp_path):
    trainer = make_trainer(model_path=smol.path, dataset=write_colours(tmp_path / "data"))
    (tmp_path / "data/4.png").unlink()
    with pytest.raises(InputError, match=r"train.jsonl, row 5: .*4.png"):
        list(trainer.loader.prefetch([[0, 1], [4, 5]]))


def entries(tmp_path):
    return sorted((tmp_path / "cache/mlx_stable/features").iterdir())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cached_equals_uncached_and_each_image_is_encoded_once(train, dtype):
    usual = {"dtype": dtype, "split": "train[:4]", "epochs": 2, "no_image_splitting": True}
    checked = dtype != "float32"  # The comparison with float32 runs the tower itself, on one row.
    assert train(output_path="off", no_feature_cache=True, **usual)["images_encoded"] == 8 + checked
    assert train(output_path="cold", **usual)["images_encoded"] == 4 + checked
    assert train(output_path="warm", **usual)["images_encoded"] == checked
    assert losses("off") == losses("cold") == losses("warm")


def test_training_starts_without_encoding_every_image(train):
    assert train(steps=1)["images_encoded"] == 4


def test_a_hit_skips_decoding(train, monkeypatch):
    train(epochs=1)
    monkeypatch.setattr(images, "decode", lambda *_: pytest.fail("decoded"))
    assert train(epochs=1, overwrite=True)["cache_hits"] == 12


def test_the_key_covers_content_settings_weights_and_dtype(train, smol, tmp_path):
    data = write_colours(tmp_path / "data", count=1)
    other = surgery.scaled(smol.path, tmp_path / "other", {"post_layernorm.weight": 2})
    changes = [
        {},
        {"no_image_splitting": True},
        {"max_image_size": 20},
        {"model_path": other},
        {"dtype": "float16"},
    ]
    for change in changes:
        assert train(dataset=data, steps=1, overwrite=True, **change)["cache_hits"] == 0
    picture(99).save(tmp_path / "data/0.png")
    assert [train(dataset=data, steps=1, overwrite=True)["cache_hits"] for _ in range(2)] == [0, 1]


def test_a_damaged_entry_is_recomputed(train, tmp_path):
    train(epochs=1, output_path="sound")
    first, second, third, *_ = entries(tmp_path)
    first.write_bytes(first.read_bytes()[:-5])
    second.write_bytes(second.read_bytes()[:-1] + b"\x7f")
    third.write_bytes(b"")
    assert train(epochs=1)["images_encoded"] == 3
    assert losses("run") == losses("sound")


def test_the_cache_keeps_to_its_size(train, tmp_path, capsys):
    result = train(epochs=2, cache_size_gb=1e-5)
    assert 0 < sum(entry.stat().st_size for entry in entries(tmp_path)) <= 10_000
    assert result["cache_hits"] == len(entries(tmp_path))
    assert capsys.readouterr().err.count("Raise --cache-size-gb") == 1


@pytest.mark.batched_tower
@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_images_of_one_shape_get_the_same_features_together_as_alone(models, monkeypatch, name):
    monkeypatch.setenv("MLX_STABLE_CPU_ROUTES", "0")
    rows = [
        {"image": picture(n, (40 + 30 * (n == 2), 30)), "question": "?", "answer": "red"} for n in range(4)
    ]
    trainer = make_trainer(model_path=models(name).path, dataset=rows, no_feature_cache=True)
    assert (trainer.loader.features.images_at_once > 1) == trainer.model.batches_images
    weights = random_weights(trainer.adapter)
    together = loss_and_gradient(trainer, [0, 1, 2, 3], weights)
    trainer.loader.features.images_at_once = 1
    for found, expected in zip(together, loss_and_gradient(trainer, [0, 1, 2, 3], weights), strict=True):
        assert_close(found, expected, bound(name))
