"""Every class is validated, and the record of trained rows follows the weights."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

import mlx_stable
from tests.helpers import QUESTION, dump, picture, read_jsonl, succeed, write_colours, write_jsonl
from tests.tasks import box_data


def write_classes(counts):
    for name, count in counts.items():
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            picture(1000 * ord(name[0]) + number).save(f"photos/{name}/{number}.png")
    return {"dataset": "photos", "prompt": QUESTION}


@pytest.mark.parametrize("seed", range(4))
def test_every_class_of_two_photos_or_more_has_one_held_out_and_one_to_learn(seed):
    data = write_classes({"common": 30, "rare": 2, "few": 3, "lone": 1})
    rows = dump(**data, validation_fraction=0.05, seed=seed)[0]
    held, trained = (
        Counter(r["learned"][0] for r in rows if r["split"] == one) for one in ("validation", "train")
    )
    assert min(held[name] * trained[name] for name in ("common", "rare", "few")) > 0
    assert held.total() <= 5


def test_every_class_of_boxes_is_held_out():
    folder = box_data.write("voc", "boxes", {"train": [box_data.BOXES[:1]] * 18 + [box_data.BOXES[1:]] * 2})
    for number, path in enumerate(sorted(folder.rglob("*.png"))):
        path.write_bytes(path.read_bytes() + bytes(number))
    rows = dump(folder, validation_fraction=0.05)[0]
    assert sorted(
        json.loads(row["learned"][0])[0]["label"] for row in rows if row["split"] == "validation"
    ) == [
        "blue",
        "red",
    ]


@pytest.mark.parametrize("fraction", [None, 0.2])
def test_a_class_that_is_added_later_is_validated(train, fraction):
    usual = {"steps": 1, "samples": 0, "max_new_tokens": 2}
    train(**write_classes({"cat": 10, "dog": 10}), **usual, validation_fraction=0.2, output_path="first")
    later = train(**write_classes({"eel": 2}), **usual, validation_fraction=fraction, adapter_path="first")
    assert later["scores"]["adapter"]["per_class"]["eel"]["expected"] == 1
    assert later["seen_in_training"] == 0


@pytest.mark.parametrize("kind", ["peft", "merged", "full fine-tuning"])
def test_the_record_of_trained_rows_goes_with_the_weights(train, colours, kind):
    usual = {"steps": 1, "samples": 0, "max_new_tokens": 2}
    is_full = kind == "full fine-tuning"
    train(
        **usual, validation_fraction=0.25, full_fine_tuning=is_full, output_path="first" if is_full else "run"
    )
    if not is_full:
        succeed("export", adapter_path="run", format=kind, output_path="first")
    start = {"adapter_path" if kind == "peft" else "model_path": "first"}
    scored = mlx_stable.evaluate(**start, dataset=colours, all_rows=True, max_new_tokens=2, output_path="e")
    assert (
        scored["seen_in_training"]
        == 12 - mlx_stable.evaluate(**start, dataset=colours, max_new_tokens=2, output_path="e")["rows"]
        > 0
    )
    other = write_colours(Path("other"), seed=50)
    result = train(**usual | start, dataset=other, validation_dataset=colours, output_path="second")
    assert result["seen_in_training"] == scored["seen_in_training"]
    assert "which flatters it" in result["verdict"]["message"]


def test_where_the_record_is_missing_the_verdict_says_so(train, colours):
    train(steps=1)
    config = json.loads(Path("run/adapter_config.json").read_text())
    Path("bare").mkdir()
    Path("bare/adapter_config.json").write_text(
        json.dumps({n: v for n, v in config.items() if n != "data_history"})
    )
    shutil.copy("run/adapters.safetensors", "bare")
    verdict = mlx_stable.evaluate(adapter_path="bare", dataset=colours, max_new_tokens=2)["verdict"]
    assert "unknown whether it was trained on these rows" in verdict["message"]


def test_several_data_sets_are_all_trained_on_resumed_and_scored(usual, colours):
    other = write_colours(Path("other"), 6, seed=50)
    write_jsonl(other.with_name("validation.jsonl"), read_jsonl(other)[:2])
    write_jsonl(other, read_jsonl(other)[2:])
    options = usual | {"dataset": "other", "max_new_tokens": 2}
    succeed("lora", "--dataset", str(colours), **options, steps=1)
    assert json.loads(Path("run/run.json").read_text())["rows"] == {"train": 16, "validation": 2}
    assert succeed("lora", output_path="run", resume=True, steps=2)["steps"] == 2
    both = {"adapter_path": "run", "dataset": [colours, "other", "./other"], "all_rows": True}
    assert mlx_stable.evaluate(**both, max_new_tokens=2)["rows"] == 14
    assert (
        succeed("export", adapter_path="run", format="peft", output_path="out")["judged_on"]
        == "training rows"
    )
