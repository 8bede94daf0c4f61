import csv
import json
from pathlib import Path

import pytest

import mlx_stable
from mlx_stable.data import label_sets
from mlx_stable.processing import opening
from mlx_stable.tasks.base import Answer, TrainingAnswers
from mlx_stable.tasks.multilabel import Multilabel
from tests.helpers import assert_close, dump, picture, read_jsonl, succeed, write_jsonl

PETS = ["cat", "dog, cat", "cat, dog", "dog", "bird, dog", "bird"]
PETS_LEARNED = ["cat", "cat, dog", "cat, dog", "dog", "bird, dog", "bird"]


def table(answers, column="answer", question="Which?"):
    return write_jsonl(Path("rows.jsonl"), [{"question": question, column: one} for one in answers])


def checked(dataset, **options):
    result = succeed("check", dataset=dataset, dump="dump.jsonl", **options)
    learned = [row["learned"][0] for row in read_jsonl("dump.jsonl")]
    Path("dump.jsonl").unlink()
    return result["task"], learned


@pytest.mark.parametrize(
    ("column", "answers", "learned"),
    [
        ("labels", [["wide", "red"]], ["red, wide"]),
        ("labels", [["b", "A"], ["b"], []], ["A, b", "b", "none"]),
        ("labels", [["nuts", "Bolts, hex"], ["Bolts, hex"]], ['"Bolts, hex", nuts', '"Bolts, hex"']),
        ("label", ["['dog', 'cat']", "['cat']", "[]"], ["cat, dog", "cat", "none"]),
        ("answer", [text.split(", ") for text in PETS], PETS_LEARNED),
        *(("answer", [t.replace(", ", mark) for t in PETS], PETS_LEARNED) for mark in (",", "; ", "|", "、")),
        ("answer", ["cat; dog", " dog ,cat,", *PETS], ["cat, dog", "cat, dog", *PETS_LEARNED]),
        (
            "answer",
            ["nuts|Bolts, hex", "Bolts, hex", "nuts", "Bolts, hex|nuts"],
            ['"Bolts, hex", nuts', '"Bolts, hex"', "nuts", '"Bolts, hex", nuts'],
        ),
    ],
)
def test_auto_takes_plain_sets_and_learns_them_in_one_order(column, answers, learned):
    assert checked(table(answers, column)) == ("multilabel", learned)


@pytest.mark.parametrize(
    ("answers", "task"),
    [
        (["A cat, asleep.", "A dog.", "A cat.", "A dog, asleep."] * 3, "label"),
        ([f"a photo of car {n}, parked, at night" for n in range(9)] + ["parked"], "text"),
        (["Paris, France", "Lyon, France", "Singapore", "Austin, Texas, USA", "Texas, USA"] * 3, "label"),
        (["Bolts, hex", "Nuts, hex", "Nuts, wing", "Washers", "Bolts"] * 3, "label"),
        (["tench, Tinca tinca", "goldfish, Carassius auratus", "crane"] * 3, "label"),
        (["Yes", "No", "Yes, it is", "No, it is not"] * 3, "label"),
        (["1,250", "250", "1", "250,1"] * 3, "label"),
        (["red, blue", "blue, red"] * 3, "label"),
        (["yes", "no", "red", "blue"] * 5 + ["red, blue"], "label"),
        ([["up", "up", "left"], ["left", "up"], ["left", "left"]] * 3, "json"),
        ([[1, 2], [2], [1]] * 3, "json"),
        ([[f"line {n}", f"line {n + 10}"] for n in range(9)] + [["end"]], "json"),
    ],
)
def test_auto_leaves_other_answers_as_they_are(answers, task):
    written = [one if isinstance(one, str) else json.dumps(one) for one in answers]
    assert checked(table(answers)) == (task, written)


def test_lists_stay_json_where_the_user_asks_for_it():
    answers, learned = [["dog", "cat"], ["cat"]], ("json", ['["dog", "cat"]', '["cat"]'])
    assert checked(table(answers, "labels"), task="json") == learned
    assert checked(table(answers, "labels", "Give the tags as JSON.")) == learned


def test_a_folders_name_is_one_class():
    for seed, name in enumerate(PETS * 2):
        Path("pets", name).mkdir(parents=True, exist_ok=True)
        picture(seed).save(f"pets/{name}/{seed}.png")
    assert checked("pets", prompt="Which?")[0] == "label"


def test_the_flag_splits_what_auto_would_not():
    answers = ["7|3", [3], "<think>b, a</think>b, a, b"]
    assert checked(table(answers), task="multilabel") == (
        "multilabel",
        ["3, 7", "3", "<think>b, a</think>a, b"],
    )


def test_a_blank_answer_and_labels_between_spaces_are_reported():
    _, (warning,), (problem,) = dump(table(["haze road", "road", ""]), task="multilabel")
    assert "spaces do not separate" in warning
    assert problem == "row 3: the answer is empty. Fill it in, with none if no label applies."


def test_classes_keeps_every_row_and_leaves_the_other_labels_out():
    learned = ["cat", "cat, dog", "cat, dog", "dog", "dog", "none"]
    assert checked(table(PETS), classes="cat,dog") == ("multilabel", learned)
    assert "'cow', which no training row has" in dump(table(PETS), classes="cat,cow")[2][0]


@pytest.mark.parametrize(
    "labels", [[], ['12" pipe', '"a"'], ["[x]"], ["a;b", "c, d", "e|f"], ["cat", "none"]]
)
def test_what_is_written_reads_back(labels):
    assert set(label_sets.read(label_sets.write(labels))) == set(labels)


def test_answers_are_scored_as_sets():
    pairs = [
        ("cat, dog", "Dog, cat."),
        ("cat", '["cat", "dog", "yeti"]'),
        ("none", "None."),
        ("bird", "none"),
    ]
    rows = [Answer(expected=expected, answer=answer) for expected, answer in pairs]
    task = Multilabel(("bird", "cat", "dog"), "cat")
    scores = task.scores(rows)
    names = "precision", "recall", "f1", "macro_f1", "exact_match"
    assert_close([scores[name] for name in names], [3 / 5, 3 / 4, 6 / 9, (0 + 1 + 2 / 3) / 3, 1 / 2])
    assert scores["per_class"]["dog"] == {"precision": 0.5, "recall": 1, "f1": 2 / 3, "expected": 1}
    assert task.overall(rows) == scores["f1"]
    assert list(map(task.reward, rows)) == [1, 0.5, 1, 0]
    assert task.cells(rows[0]) == {"predicted_labels": ["cat", "dog"]}
    assert not task.is_right(Answer(expected="none", answer=""))


def test_the_constant_answer_has_the_best_f1():
    counts = {"cat": 4, "Cat, dog": 3, "dog": 2, "bird": 1}
    task = Multilabel.fit(TrainingAnswers([], counts, "plain", ()))
    assert (task.classes, task.constant) == (("bird", "cat", "dog"), "cat, dog")


def test_a_run_is_judged_scored_and_used(train):
    picture().save("0.png")
    rows = [{"image": "0.png", "labels": labels} for labels in (["red", "big"], ["big", "red"])]
    data = write_jsonl(Path("rows.jsonl"), rows)
    result = train(dataset=data, validation_dataset=data, prompt="Which?", steps=40)
    assert (result["task"], result["verdict"]["score"]) == ("multilabel", "f1")
    assert "Each class" in Path("run/report.html").read_text()
    # Releases without the task refuse this format.
    assert json.loads(Path("run/adapter_config.json").read_text())["format_version"] == 2

    assert mlx_stable.train(output_path="run", resume=True, steps=41)["task"] == "multilabel"

    typed = write_jsonl(Path("typed.jsonl"), [{"image": "0.png", "labels": "red;big"}])
    scores = mlx_stable.evaluate(adapter_path="run", dataset=typed, max_new_tokens=12)
    assert (scores["task"], scores["f1"], scores["constant_answer"]) == ("multilabel", 1, "big, red")
    assert read_jsonl(scores["predictions_path"])[0]["expected"] == "big, red"

    succeed("predict", "rows.jsonl", adapter_path="run", output_path="found.csv")
    row, _ = csv.DictReader(Path("found.csv").read_text("utf-8-sig").splitlines())
    assert (row["labels"], row["predicted_labels"]) == ('["red", "big"]', '["big", "red"]')


def test_eval_keeps_only_the_classes_of_training(train):
    train(dataset=table(PETS), classes="cat", steps=1)
    scores = mlx_stable.evaluate(adapter_path="run", dataset=table(["dog, cat", "dog"]), max_new_tokens=2)
    assert [row["expected"] for row in read_jsonl(scores["predictions_path"])] == ["cat", "none"]


def test_a_run_from_before_the_task_resumes_and_is_scored_as_it_began(train, monkeypatch):
    data = table([["dog", "cat"], ["cat"]], "labels")
    with monkeypatch.context() as earlier:
        earlier.setattr(opening, "_label_sets", lambda *_: None)
        train(dataset=data, steps=1)
    run = json.loads(Path("run/run.json").read_text())
    del run["finds_label_sets"]
    Path("run/run.json").write_text(json.dumps(run))
    result = mlx_stable.train(output_path="run", resume=True, steps=2)
    assert (result["task"], result["steps"]) == ("json", 2)
    assert json.loads(Path("run/adapter_config.json").read_text())["format_version"] == 1
    scores = mlx_stable.evaluate(adapter_path="run", dataset=data, max_new_tokens=2)
    assert read_jsonl(scores["predictions_path"])[0]["expected"] == '["dog", "cat"]'
