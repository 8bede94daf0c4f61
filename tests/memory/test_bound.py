"""The plan is at or above the measured peak, and close to it where activations dominate."""

import gc

import mlx.core as mx
import pytest

import mlx_stable
from mlx_stable.memory import measure, planner
from mlx_stable.session.session import Session
from tests.helpers import FROM_DISK, exhaustive, force_plan, make_trainer, picture
from tests.tiny.families import FAMILIES, VISION_FAMILIES

pytestmark = [pytest.mark.on_cpu, pytest.mark.exact_memory]

SPARE_SHARE = planner._SPARE_SHARE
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


def labelled_rows(name):
    return [
        row | {"answer": f"{colour} {shade}"}
        for row, shade in zip(long_rows(name, 100), ("red", "green", "blue", "no"), strict=True)
        for colour in ("red", "green", "blue")
    ]


@pytest.mark.parametrize("name", ["idefics3", "mllama", "qwen3_5", "gemma4"])
def test_the_plan_bounds_reading_prompts_together(models, monkeypatch, name):
    plans, adopt = [], Session.adopt_plan
    monkeypatch.setattr(
        Session, "adopt_plan", lambda own, *rest: adopt(own, *rest) or plans.append(own.memory.plan)
    )
    rows = [row | {"question": f"{n} {row['question']}"} for n, row in enumerate(labelled_rows(name))]
    gc.collect()
    mlx_stable.evaluate(model_path=models(name).path, dataset=rows, task="label", max_new_tokens=3)
    assert plans[0].strategy.prompts_at_once > 4
    assert plans[0].planned_bytes >= mx.get_peak_memory()


@pytest.mark.estimated_memory
@pytest.mark.parametrize("name", FAMILIES)
def test_far_below_the_budget_nothing_is_measured_or_limited_and_the_plan_is_a_bound(
    models, train, monkeypatch, name
):
    monkeypatch.setattr(mx, "set_memory_limit", lambda _: pytest.fail("Memory was measured or limited."))
    gc.collect()
    result = train(model_path=models(name).path, dataset=long_rows(name, 40), steps=1)
    assert result["planned_memory_bytes"] >= result["peak_memory_bytes"]


def test_measurements_are_remembered_until_what_they_depend_on_changes(train, monkeypatch):
    calls, usage = [], measure.usage
    monkeypatch.setattr(measure, "usage", lambda build: calls.append(1) or usage(build))

    def measures(**options):
        calls.clear()
        train(steps=1, overwrite=True, **options)
        return bool(calls)

    assert [measures(), measures(), measures(learning_rate=1e-3)] == [True, False, False]
    for change in (
        {"lora_rank": 4},
        {"dtype": "float16"},
        {"lora_dropout": 0.1},
        {"no_image_splitting": True},
    ):
        assert measures(**change), change


def test_the_limit_leaves_room_for_spare_buffers_where_the_budget_has_it(usual, monkeypatch):
    monkeypatch.setattr(planner, "_SPARE_SHARE", SPARE_SHARE)
    memory = make_trainer(**usual).memory
    peak = memory.planner.footprint.peak(memory.plan.strategy)
    assert peak.total < memory.plan.limit_bytes < memory.plan.planned_bytes
