"""Labels that differ only in case."""

import json
from pathlib import Path

import datasets
import pytest

from mlx_stable.data.boxes import Box
from mlx_stable.evaluation.verdict import Comparison
from mlx_stable.session.answering import by_choice
from mlx_stable.tasks.base import Answer, Scene, TrainingAnswers
from mlx_stable.tasks.detection import Detection
from mlx_stable.tasks.label import Label
from tests.helpers import picture, succeed, write_jsonl


def check(labels, **options):
    rows = [{"question": "Which?", "answer": label} for label in labels * 3]
    result = succeed("check", dataset=write_jsonl(Path("rows.jsonl"), rows), **options)
    return result["classes"], any("only in case" in one["message"] for one in result["warnings"])


@pytest.mark.parametrize(
    ("labels", "options", "classes", "is_warned"),
    [
        (["K", "k", "Co", "CO"], {}, ["CO", "Co", "K", "k"], False),
        (["Yes", "yes", "No", "no", "Yes", "No"], {}, ["No", "Yes"], True),
        (["Rex", "Rex", "rex", "cat"], {}, ["Rex", "cat"], True),
        (["Rex", "rex", "cat"], {"classes": "Rex,rex"}, ["Rex", "rex"], False),
        (["K", "k", "Q", "q"], {"classes": "K,Q"}, ["K", "Q"], False),
        (["A", "B", "C"], {"classes": "a,b"}, ["A", "B"], False),
    ],
)
def test_typed_labels_are_kept_apart_if_they_are_short_or_named(labels, options, classes, is_warned):
    assert check(labels, **options) == (classes, is_warned)


def test_folders_and_categories_are_kept_apart():
    datasets.Dataset.from_dict(
        {"question": ["?"] * 6, "label": [0, 1] * 3},
        datasets.Features(
            question=datasets.Value("string"), label=datasets.ClassLabel(names=["King", "king"])
        ),
    ).save_to_disk("declared")
    picture().save("0.png")
    coco = {
        "images": [{"id": 0, "file_name": "0.png"}],
        "categories": [{"id": 0, "name": "King"}, {"id": 1, "name": "king"}],
        "annotations": [{"image_id": 0, "category_id": n, "bbox": [1, 1, 9, 9]} for n in range(2)],
    }
    Path("coco.json").write_text(json.dumps(coco))
    for number in range(6):
        Path(folder := f"photos/{('King', 'king')[number % 2]}").mkdir(parents=True, exist_ok=True)
        picture(number).save(f"{folder}/{number}.png")
    is_case_sensitive = len(list(Path("photos").iterdir())) == 2
    for dataset in ["declared", "coco.json", *["photos"] * is_case_sensitive]:
        assert succeed("check", dataset=dataset)["classes"] == ["King", "king"]


def test_an_adapter_with_every_answer_right_has_learned():
    task = Label.fit(TrainingAnswers([], {"a": 10, "A": 10}, "plain", ()))
    right = [Answer(expected=label, answer=label) for label in "aA" * 10]
    wrong = [Answer(expected=row.expected, answer=row.answer.swapcase()) for row in right]
    sides = {"adapter": right, "base": wrong, "constant": list(map(task.by_constant, right))}
    assert Comparison(task, sides, range(20), None, 0).verdict()["learned"]
    assert [task.scores(wrong)[name] for name in ("accuracy", "exact_match", "macro_f1")] == [0, 0, 0]
    assert task.scores(wrong)["confusion"]["a"] == {"A": 10, "a": 0, "(other)": 0}


def test_a_capital_that_is_another_label_earns_nothing():
    assert by_choice(["K", "k"], [0.5, 0.25, 0.125, 0.0625, 1]) == {"K": 0.75, "k": 0.1875}


@pytest.mark.parametrize(("labels", "f1"), [(("K", "k"), 0), (("Rex", "rex"), 1)])
def test_boxes_follow_the_same_rule(labels, f1):
    scene = Scene((100, 100), (100, 100), [Box(labels[0], 0.1, 0.1, 0.5, 0.5)])
    row = Answer(expected="", answer=f"10 10 50 50 {labels[1]}", scene=scene)
    assert Detection.fit(TrainingAnswers([row], {}, "plain", labels)).scores([row])["f1"] == f1


def test_a_class_with_no_expected_and_no_given_row_does_not_count_in_macro_f1():
    rows = [Answer(expected=label, answer=label) for label in ("cat", "dog")]
    assert Label(("cat", "dog", "eel"), "cat").scores(rows)["macro_f1"] == 1
