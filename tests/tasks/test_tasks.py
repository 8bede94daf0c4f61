import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mlx_stable
from mlx_stable.session.answering import Request
from mlx_stable.tasks.base import Answer, TrainingAnswers
from mlx_stable.tasks.json_fields import JsonFields
from mlx_stable.tasks.label import Label
from mlx_stable.tasks.text import Text
from mlx_stable.training.scorer import mean_metrics
from tests.helpers import assert_close, make_trainer, picture, read_jsonl, succeed, write_jsonl


def answers(*pairs):
    return [Answer(expected=expected, answer=answer) for expected, answer in pairs]


def asking(texts):
    return write_jsonl(Path("rows.jsonl"), [{"question": "What?", "answer": text} for text in texts])


@pytest.mark.parametrize(
    ("texts", "task"),
    [
        (["cat", "Cat.", "dog", "dog"], "label"),
        (['{"a": 1}', '{"a": 2}'], "json"),
        (["A cat.", "Two dogs.", "A bird on a wire."], "text"),
    ],
)
def test_auto_chooses_by_the_answers_and_says_so(texts, task, capsys):
    assert succeed("check", dataset=asking(texts))["task"] == task
    assert f"The task is {task}" in capsys.readouterr().err


def test_imbalance_is_warned_of():
    (warning,) = succeed("check", dataset=asking(["cat"] * 12 + ["dog"] * 2))["warnings"]
    assert "'cat' has 12 rows and 'dog' has 2" in warning["message"]


def test_accuracy_takes_the_likeliest_label_and_exact_match_what_was_generated():
    rows = answers(("cat", "It is a cat"), ("cat", "dog"), ("dog", "dog"))
    rows[0] = replace(rows[0], probabilities={"cat": 0.8, "dog": 0.2})
    scores = Label(("cat", "dog"), "cat").scores(rows)
    assert_close([scores[name] for name in ("accuracy", "exact_match", "macro_f1")], [2 / 3, 1 / 3, 2 / 3])
    assert scores["per_class"]["cat"] == {"precision": 1, "recall": 0.5, "f1": 2 / 3, "expected": 2}


def test_the_confusion_table_takes_any_number_of_classes():
    classes = tuple(f"kind {n}" for n in range(50))
    table = Label(classes, classes[0]).scores(answers(*((name, "kind 7") for name in classes)))["confusion"]
    assert [row["kind 7"] for row in table.values()] == [1] * 50


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_labels_probability_is_that_of_its_whole_answer_in_each_spelling(models, family):
    labels = ["red", "red and green", "blue", "green", "very very blue"]
    texts = [text for label in labels for text in (label, label.capitalize(), f"{label.capitalize()}.")]
    rows = [{"image": picture(), "question": "Which?", "answer": text} for text in texts]
    trainer = make_trainer(model_path=models(family).path, dataset=rows, task="label")
    loader, counts = trainer.loader, trainer.loader.split.stats.rows["supervised"]
    naive = -counts * np.array(
        [mean_metrics(trainer.objective, loader, [n], "")["loss"] for n in range(len(rows))]
    )
    naive = np.logaddexp.reduce(naive.reshape(-1, 3), 1)
    (row,) = trainer.session.answer(loader.split, [0], Request(2, labels))
    assert_close(
        np.log([row.probabilities[label] for label in labels]), naive - np.logaddexp.reduce(naive), 1e-3
    )


def test_json_fields_are_scored_one_by_one():
    right = '{"shop": {"name": "Aldi"}, "total": 10}'
    rows = answers(
        (right, '```json\n{"total": 12.5, "shop": {"name": "aldi"}}\n```'), (right, '{"total": 10')
    )
    task = JsonFields.fit(TrainingAnswers(rows, {}, "plain", ()))
    scores = task.scores(rows)
    assert (scores["parse_rate"], scores["field_accuracy"]) == (0.5, 0.25)
    assert scores["fields"]["total"] == {"accuracy": 0, "numeric_error": 2.5, "expected": 2}
    assert task.cells(rows[0]) == {"shop.name": "aldi", "total": 12.5}


def test_anls_takes_the_closest_accepted_answer_and_gives_nothing_under_a_half():
    rows = [Answer(expected="abcd", answer="wxyq", accepted=["wxyz"]), *answers(("abcd", "abxy"))]
    assert Text((), "").scores(rows)["anls"] == 0.75 / 2


def test_predict_gives_a_column_for_each_field_and_a_field_cannot_replace_its_own(train):
    picture().save("0.png")
    train(dataset=[{"image": "0.png", "question": "?", "answer": '{"n": 5, "file": "=a"}'}], steps=80)
    succeed("predict", "0.png", adapter_path="run", output_path="found.csv")
    (row,) = csv.DictReader(Path("found.csv").read_text("utf-8-sig").splitlines())
    assert (row["file"], row["n"], row["answer_file"]) == ("0.png", "5", "'=a")


def test_the_adapter_records_its_task_and_predict_gives_each_labels_probability(train, colours):
    train(steps=1)
    record = json.loads(Path("run/adapter_config.json").read_text())["task"]
    assert record == {"name": "label", "classes": ["blue", "green", "red"], "constant": "blue"}
    succeed(
        "predict",
        str(colours.with_name("0.png")),
        adapter_path="run",
        output_path="a.jsonl",
        max_new_tokens=2,
    )
    (row,) = read_jsonl("a.jsonl")
    assert row["likeliest"] == max(row["probabilities"], key=row["probabilities"].get)
    assert_close(sum(row["probabilities"].values()), 1, 1e-3)


def test_a_task_that_the_answers_do_not_suit_is_refused(smol):
    for task, words in (("json", "none is"), ("detection", "needs boxes")):
        with pytest.raises(mlx_stable.InputError, match=words):
            mlx_stable.train(model_path=smol.path, dataset=asking(["cat", "dog"]), task=task)
