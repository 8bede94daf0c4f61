"""The plan is at or above the measured peak, and close to it where activations dominate."""

import gc

import pytest

from tests.helpers import FROM_DISK, exhaustive, force_plan, picture
from tests.tiny.families import FAMILIES, VISION_FAMILIES

pytestmark = [pytest.mark.on_cpu, pytest.mark.exact_memory]

WAYS = {"whole": {}, "checkpointing": {"backward": "checkpointing"}, "from disk": FROM_DISK}


def long_rows(name, words=500):
    return [
        {"question": f"{n} " + "red " * words, "answer": "blue green"}
        | ({"image": picture(n)} if name in VISION_FAMILIES else {})
        for n in range(4)
    ]


def every_family_in_one_way_first():
    for number, name in enumerate(FAMILIES):
        for place, way in enumerate(WAYS):
            yield (name, way) if number % len(WAYS) == place else exhaustive(name, way)


@pytest.mark.parametrize(("name", "way"), list(every_family_in_one_way_first()))
def test_the_plan_bounds_the_peak(models, train, monkeypatch, name, way):
    force_plan(monkeypatch, **WAYS[way])
    gc.collect()
    result = train(model_path=models(name).path, dataset=long_rows(name), steps=2, learning_rate=1e-4)
    assert 1 <= result["planned_memory_bytes"] / result["peak_memory_bytes"] < 1.5


def test_12_megapixel_photos_are_in_the_plan(train):
    rows = [{"image": picture().resize((4032, 3024)), "question": "Hm?", "answer": "red"}]
    result = train(dataset=rows, steps=1)
    assert 1 <= result["planned_memory_bytes"] / result["peak_memory_bytes"] <= 1.6


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float16", "quantize": 4},
        {"dora": True, "lora_dropout": 0.1, "lora_plus_ratio": 2},
        {"train_vision": True, "train_projector": True},
        {"validation_dataset": long_rows("idefics3", 1500), "samples": 1},
        {"group_size": 4, "objective": "grpo", "max_new_tokens": 20, "beta": 0.1},
        {"objective": "orpo", "dataset": [row | {"rejected": "no " * 99} for row in long_rows("idefics3")]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_plan_bounds_other_kinds_of_run(train, options):
    gc.collect()
    result = train(**{"dataset": long_rows("idefics3"), "steps": 2, "learning_rate": 1e-4} | options)
    assert result["planned_memory_bytes"] >= result["peak_memory_bytes"]
