import gc
import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest
import transformers as tf

import mlx_stable
from mlx_stable import InputError
from mlx_stable.memory import image_limit, manager, measure
from mlx_stable.memory.plan import Strategy
from mlx_stable.training.backward import Backward
from tests.helpers import (
    assert_close,
    events,
    losses,
    make_trainer,
    picture,
    succeed,
    text_rows,
    updates,
    write_jsonl,
)
from tests.tiny import edit_json, families

pytestmark = [pytest.mark.on_cpu, pytest.mark.exact_memory]

LONG_ROWS = [*text_rows(30), {"question": "Go on.", "answer": "red green blue " * 100}]


@pytest.fixture(autouse=True)
def no_garbage():
    """Other tests' arrays count as memory in use."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def steady_measurements(monkeypatch):
    """A measurement varies a little with timing. Within a test, each is made once."""
    known = {}

    def once(function):
        def measured(model, trained, *arguments):
            key = function, trained is None, *(one for one in arguments if isinstance(one, int))
            return known[key] if key in known else known.setdefault(key, function(model, trained, *arguments))

        return measured

    for name in ("measure_rows", "measure_head"):
        monkeypatch.setattr(measure, name, once(getattr(measure, name)))


@pytest.fixture
def long(models):
    return {"model_path": models("llama").path, "dataset": LONG_ROWS}


@pytest.fixture(scope="module")
def heavy(models, tmp_path_factory):
    """Its weights, 190 MB, outweigh everything else."""
    config = tf.Qwen2Config(**families.text(hidden_size=512, intermediate_size=2048, num_hidden_layers=12))
    return models("qwen2").save(tf.AutoModelForCausalLM.from_config(config), tmp_path_factory.mktemp("heavy"))


def room_for(options, strategy):
    needed = make_trainer(**options).memory.planner.footprint.peak(strategy).total
    gc.collect()
    return 1.02 * needed / 1e9


def recorded_plan():
    return json.loads(Path("run/run.json").read_text())["plan"]


def test_auto_takes_the_largest_batch_that_fits_the_longest_row(long):
    assert make_trainer(**long).memory.planner.footprint.tokens > 300
    for size, way in ((5, "plain"), (1, "checkpointing")):
        room = room_for(long, Strategy(size, way)) * (1 if size > 1 else 0.99)
        plan = make_trainer(**long, batch_size="auto", max_memory_gb=room).memory.plan
        assert (plan.batch_size, plan.strategy) == (size, Strategy(size, way))
        gc.collect()


def test_a_batch_that_does_not_fit_is_split_and_learns_the_same(long, train, capsys):
    room = room_for(long, Strategy(2))
    result = train(**long, batch_size=8, steps=4, learning_rate=1e-3, max_memory_gb=room)
    assert "batches of 8, 2 rows at a time" in capsys.readouterr().err
    assert result["peak_memory_bytes"] <= result["planned_memory_bytes"] <= 1e9 * room
    train(**long, batch_size=8, steps=4, learning_rate=1e-3, output_path="roomy")
    assert_close(losses("run"), losses("roomy"))
    assert sorted(line["examples"] for line in updates("run")) == [7, 8, 8, 8]


def test_a_model_trains_is_scored_and_exported_in_less_memory_than_its_weights(heavy, train):
    weights, data = (heavy / "model.safetensors").stat().st_size, write_jsonl(Path("rows.jsonl"), text_rows())
    room = mx.get_active_memory() + 0.8 * weights
    result = train(model_path=heavy, dataset=data, steps=3, learning_rate=2e-4, max_memory_gb=room / 1e9)
    assert result["peak_memory_bytes"] <= result["planned_memory_bytes"] <= room
    assert 0 < recorded_plan()["parts_on_disk"] < 14
    gc.collect()
    mlx_stable.evaluate(adapter_path="run", dataset=data, max_new_tokens=2, max_memory_gb=room / 1e9)
    assert mx.get_peak_memory() <= room
    gc.collect()
    for kind in ("merged", "transformers"):
        mx.reset_peak_memory()
        assert (
            succeed("export", adapter_path="run", format=kind, output_path=kind)["max_logit_difference"]
            < 1e-4
        )
        assert mx.get_peak_memory() <= room
    train(model_path=heavy, dataset=data, steps=3, learning_rate=2e-4, output_path="roomy")
    assert_close(losses("run"), losses("roomy"))


@pytest.mark.parametrize(
    ("options", "share"), [({"dtype": "bfloat16"}, 0.56), ({"quantize": 4}, 0.25)], ids=str
)
def test_loading_never_holds_two_copies(heavy, options, share):
    before = mx.get_active_memory()
    trainer = make_trainer(model_path=heavy, dataset=text_rows(), lora_rank=1, **options)
    trainer.model.weights.keep([])
    mx.reset_peak_memory()
    trainer.memory.load_decoder()
    assert mx.get_peak_memory() - before < share * (heavy / "model.safetensors").stat().st_size


def test_what_cannot_fit_in_any_way_is_refused_by_its_row(long, train, tmp_path):
    room = room_for(long, Strategy(1, "layer_by_layer", parts_on_disk=3)) - 2e-4
    with pytest.raises(
        InputError, match=r"row 31: this row of 3\d\d tokens needs at least .*--max-seq-length"
    ):
        train(**long, max_memory_gb=room)
    assert not (tmp_path / "run").exists()


def test_explicit_flags_win(long):
    assert make_trainer(**long, gradient_checkpointing=True).memory.plan.strategy == Strategy(
        4, "checkpointing"
    )


def test_the_budget_heeds_other_programs(long, monkeypatch, capsys):
    needed, total = 1e9 * room_for(long, Strategy(1)), psutil.virtual_memory().total
    monkeypatch.setattr(mx, "get_cache_memory", lambda: 0)
    for free, warns in ((needed - mx.get_active_memory(), False), (0, True)):
        monkeypatch.setattr(
            psutil, "virtual_memory", lambda free=free: SimpleNamespace(available=free / 0.85, total=total)
        )
        assert make_trainer(**long).memory.rows_at_once == 1
        assert ("Other programs leave only" in capsys.readouterr().err) == warns
        gc.collect()


def test_a_resume_keeps_its_plan_if_it_fits_and_says_so_if_not(long, train, capsys):
    rooms = [room_for(long, Strategy(size)) for size in (2, 1)]
    train(**long, steps=1, max_memory_gb=rooms[0])
    train(**long, steps=2, resume=True, max_memory_gb=1)
    assert (recorded_plan()["rows_at_once"], "no longer fits" in capsys.readouterr().err) == (2, False)
    gc.collect()
    train(**long, steps=3, resume=True, max_memory_gb=rooms[1])
    assert (recorded_plan()["rows_at_once"], "no longer fits" in capsys.readouterr().err) == (1, True)


def test_when_memory_runs_out_the_update_is_retried_one_way_down(long, train, monkeypatch):
    train(**long, steps=3, learning_rate=1e-3, output_path="roomy")
    call = Backward.__call__

    def short_of_memory(self, weights, batch, *rest):
        if len(batch.rows) > 1:
            raise RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory")
        return call(self, weights, batch, *rest)

    monkeypatch.setattr(Backward, "__call__", short_of_memory)
    train(**long, steps=3, learning_rate=1e-3)
    assert_close(losses("run"), losses("roomy"))
    assert (len(events("run", "memory_plan")), recorded_plan()["rows_at_once"]) == (2, 1)


def test_a_peak_over_the_plan_takes_the_run_one_way_down(long, train):
    def hog(record):
        if record.get("step") == 1:
            mx.eval(mx.zeros(10**8, mx.uint8))

    assert (
        train(**long, steps=3, max_memory_gb=room_for(long, Strategy(4)), callbacks=[hog])[
            "peak_memory_bytes"
        ]
        > 1e8
    )
    assert (len(events("run", "memory_plan")), recorded_plan()["rows_at_once"]) == (1, 2)


def test_a_tower_is_never_loaded_when_every_image_is_cached(train, usual):
    train(epochs=1)
    trainer = make_trainer(**usual)
    trainer.loader.load(range(12))
    assert not any(
        leaf.is_loaded and not leaf.is_pinned
        for leaf in trainer.model.weights.leaves(trainer.model.visual_modules)
    )


def test_images_that_cannot_fit_are_shrunk_announced_and_recorded(models, train, monkeypatch, capsys):
    monkeypatch.setattr(image_limit, "AUTOMATIC_TOKENS", 64)
    path = Path(shutil.copytree(models("qwen2_5_vl").path, "model"))
    edit_json(path / "preprocessor_config.json", lambda settings: settings["size"].update(longest_edge=10**7))
    usual = {
        "model_path": path,
        "dataset": [{"image": picture(0, (240, 200)), "question": "Hm?", "answer": "red"}],
        "steps": 1,
    }
    train(**usual, output_path="roomy")
    assert "--max-image-tokens 64 would remove 8" in capsys.readouterr().err
    train(**usual, max_memory_gb=room_for(usual | {"max_image_tokens": 128}, Strategy(1)))
    assert "images are shrunk to --max-image-tokens 64" in capsys.readouterr().err
    assert json.loads(Path("run/adapter_config.json").read_text())["preprocessing"]["max_image_tokens"] == 64
    train(**usual | {"steps": 2}, resume=True, max_memory_gb=1)
    train(**usual, adapter_path="run", output_path="later")
    assert all(56 < line["input_tokens"] < 100 for line in updates("run") + updates("later"))


@pytest.mark.parametrize(
    ("name", "limit"), [("idefics3", 7), ("qwen2_vl", 9), ("pixtral", 10), ("gemma4", 20)]
)
def test_max_image_tokens_shrinks_only_what_is_larger(models, name, limit):
    rows = [{"image": picture(0, (200, 150)), "question": "Hm?", "answer": "red"}]

    def tokens(**options):
        trainer = make_trainer(model_path=models(name).path, dataset=rows, **options)
        return int((trainer.loader.split.tokenize(0).token_ids == trainer.model.image_token_id).sum())

    assert limit / 2 < tokens(max_image_tokens=limit) <= limit < tokens() == tokens(max_image_tokens=999)


def test_a_limit_that_a_model_cannot_keep_to_is_refused(models, train):
    with pytest.raises(InputError, match="takes at least 16 tokens for an image"):
        train(model_path=models("llava").path, max_image_tokens=8)


def test_wired_memory_is_raised_to_the_plan_and_put_back(monkeypatch):
    limits = []
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 1000})
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: limits.append(size) or 7)
    for size in (600, 5000):
        with ExitStack() as undo:
            manager._wire(size, undo)
    assert limits == [600, 7, 1000, 7]
