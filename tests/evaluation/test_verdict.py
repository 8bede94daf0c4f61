import html
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mlx_stable
from mlx_stable.evaluation import ridge
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.evaluation.verdict import Comparison, paired_gain
from mlx_stable.tasks.base import Answer
from mlx_stable.tasks.label import Label
from tests.helpers import (
    COLOURS,
    QUESTION,
    assert_close,
    events,
    picture,
    read_jsonl,
    succeed,
    write_colours,
    write_jsonl,
)
from tests.tasks import box_data

SPELLINGS = {"label": str, "text": "It is {}.".format, "json": lambda name: json.dumps({"c": name})}


@pytest.mark.parametrize("task", [*SPELLINGS, "detection"])
def test_an_adapter_with_one_answer_for_everything_is_no_better_than_the_constant(train, task):
    if task == "detection":
        usual, other = box_data.BOXES[:1], box_data.BOXES[1:]
        same = box_data.write("voc", "same", {"train": [usual, usual]})
        mixed = box_data.write("voc", "mixed", {"train": [usual, other] * 3}, orientation=3)
    else:
        rows = [{"image": picture(n), "question": "?", "answer": SPELLINGS[task]("red")} for n in range(8)]
        same, mixed = rows[:2], rows[2:5] + [row | {"answer": SPELLINGS[task]("blue")} for row in rows[5:]]
    options = {"no_image_splitting": True, "samples": 0, "steps": 50, "validate_every": 50}
    options |= {"box_style": "plain"} if task == "detection" else {}
    result = train(dataset=same, validation_dataset=mixed, task=task, **options)
    verdict, scores = result["verdict"], result["scores"]
    assert scores["adapter"][verdict["score"]] == scores["constant"][verdict["score"]] >= 0.5
    assert not verdict["learned"]
    assert verdict["message"].startswith("The adapter is no better than a constant answer")
    assert "hardly depend on the image" in verdict["message"]


def test_an_adapter_that_learned_is_told_so_in_the_run_the_report_and_eval(train, tmp_path, capsys):
    unseen = write_colours(tmp_path / "unseen", 18, 50)
    result = train(validation_dataset=unseen, epochs=25, validate_every=25, best_by="score", samples=0)
    verdict = result["verdict"]
    assert verdict["learned"]
    assert verdict["unchanged_by_swap"] == 0
    assert_close(verdict["over_constant"]["gain"], 2 / 3)
    assert result["scores"]["ridge"]["accuracy"] == 1
    assert [line["validation_score"] for line in events("run", "validation")][-1] == 1
    assert capsys.readouterr().err.strip().endswith(verdict["message"])
    page = html.unescape(Path("run/report.html").read_text())
    assert page.index(verdict["message"]) < page.index("Scores") < page.index("mistakes first")

    scored = succeed("eval", adapter_path="run", dataset=unseen, max_new_tokens=4)
    assert (scored["task"], scored["constant_answer"], scored["ridge"]["accuracy"]) == ("label", "blue", 1)
    assert scored["verdict"]["learned"]
    assert scored["base"].keys() == scored["adapter"].keys() == scored["constant"].keys()


def test_rows_that_were_trained_on_prove_nothing(train, colours):
    assert "unknown whether" in events(train(epochs=25)["output_path"], "verdict")[0]["message"]
    verdict = succeed("eval", adapter_path="run", dataset=colours, max_new_tokens=4)["verdict"]
    assert not verdict["learned"]
    assert "trained on 12 rows of this test" in verdict["message"]


def test_a_tie_with_one_baseline_and_an_unsure_lead_over_the_other_are_told_apart():
    def answers(given):
        return [Answer(expected=right, answer=own) for right, own in zip("aabb" * 5, given * 5, strict=True)]

    sides = {"adapter": answers("aaba"), "base": answers("aaab"), "constant": answers("aaaa")}
    for side in ("adapter", "base"):
        sides[side][4:] = sides["constant"][4:]
    message = Comparison(Label(("a", "b"), "a"), sides, range(20), None, 0).verdict()["message"]
    assert "no better than the base model, and not clearly better than the best constant answer." in message


@pytest.mark.parametrize(("written", "is_told"), [("{}", False), ("Hmm, {}", True)])
def test_an_adapter_that_ranks_the_labels_but_cannot_write_them_is_told_so(written, is_told):
    rows = [
        Answer(expected=right, answer=written.format(right), probabilities={right: 1}) for right in "ab" * 10
    ]
    sides = {"adapter": rows, "base": rows, "constant": list(map(Label((), "a").by_constant, rows))}
    message = Comparison(Label(("a", "b"), "a"), sides, range(20), None, 0).verdict()["message"]
    assert ("writes freely, as in other tools, is right for only 0.0%" in message) == is_told


def test_the_interval_is_wide_for_few_rows_and_for_rows_that_share_an_image():
    def low(wins, groups):
        return paired_gain(np.tile([1.0, 1], (wins, 1)), np.tile([0.0, 1], (wins, 1)), groups)["interval"][0]

    assert low(2, [0, 1]) <= 0 < low(20, range(20))
    assert low(20, [0, 1] * 10) < low(20, range(20))


@pytest.mark.parametrize("width", [5, 40])
def test_leave_one_out_scores_equal_those_of_fitting_again(width, monkeypatch):
    monkeypatch.setattr(ridge, "_PENALTIES", np.array([0.3]))
    features, codes = np.random.default_rng(0).normal(size=(15, width)), np.arange(15) % 3
    _, scores = ridge.fit(features, list(map(str, codes)))
    design = np.hstack([(features - features.mean(0)) / features.std(0), np.ones((15, 1))])
    penalty = np.diag([0.3 * width] * width + [0])
    for row in range(15):
        others, targets = np.delete(design, row, 0), np.eye(3)[np.delete(codes, row)]
        assert_close(
            scores[row], design[row] @ np.linalg.solve(others.T @ others + penalty, others.T @ targets)
        )


def test_check_lists_a_wrong_label_and_a_near_duplicate(smol, tmp_path):
    rows = read_jsonl(data := write_colours(tmp_path / "data", 30))
    rows[4]["answer"] = "red"
    write_jsonl(data, rows)
    shutil.copy(data.with_name("7.png"), "copy.png")
    with Path("copy.png").open("ab") as file:
        file.write(b"\0")
    picture(99, (30, 60), np.mean(list(COLOURS.values()), axis=0)).save("new.png")
    held_out = [{"image": name, "question": QUESTION, "answer": "green"} for name in ("copy.png", "new.png")]
    held_out = write_jsonl(Path("validation.jsonl"), held_out)
    result = succeed("check", dataset=data, validation_dataset=held_out, model_path=smol.path, suspects=True)
    assert [(one["row"], one["label"], one["suggested"]) for one in result["suspects"]] == [
        (5, "red", "green")
    ]
    assert [(one["image"], one["similar_to"]["image"]) for one in result["near_duplicates"]] == [
        ("copy.png", "7.png")
    ]
    assert Path(result["suspects_path"]).read_text().count("<img") == 3


def test_a_run_that_makes_its_starting_adapter_worse_says_so(train, colours, tmp_path):
    unseen = {"validation_dataset": write_colours(tmp_path / "unseen", 18, 50), "samples": 0}
    train(**unseen, steps=75, validate_every=75, output_path="good")
    wrong = [
        row | {"answer": "red" if row["answer"] == "blue" else row["answer"]} for row in read_jsonl(colours)
    ]
    data = write_jsonl(
        tmp_path / "wrong.jsonl", [row | {"image": str(colours.with_name(row["image"]))} for row in wrong]
    )
    result = train(**unseen, adapter_path="good", dataset=data, steps=20, validate_every=20)
    verdict, scores = result["verdict"], result["scores"]
    assert scores["base"]["accuracy"] <= scores["adapter"]["accuracy"] < scores["start"]["accuracy"]
    assert (verdict["learned"], verdict["message"].startswith("This run made the adapter worse")) == (
        False,
        True,
    )
    assert_close(verdict["over_start"]["gain"], -1 / 3)


@pytest.mark.parametrize("given", ["abab", "aaaa", "abba"])
def test_four_rows_are_too_few_to_tell(given):
    sides = {"adapter": given, "base": "????", "constant": "aaaa"}
    rows = {
        side: [Answer(expected=a, answer=b) for a, b in zip("abab", own, strict=True)]
        for side, own in sides.items()
    }
    message = Comparison(Label(("a", "b"), "a"), rows, range(4), None, 0).verdict()["message"]
    assert message.startswith("It is unknown whether")
    assert ("too few rows to tell" in message, "--epochs" in message) == (True, False)


@pytest.mark.parametrize("has_adapter", [True, False])
def test_evals_limit_on_answers_has_room_for_long_answers(train, smol, monkeypatch, has_adapter):
    rows, limits, ask = [{"question": "Say.", "answer": "x" * 400}], set(), Assessment.ask
    if has_adapter:
        train(dataset=rows, steps=1)

    def ask_briefly(self, side, session, split, rows, limit, *rest):
        limits.add(limit)
        ask(self, side, session, split, rows, 1, *rest)

    monkeypatch.setattr(Assessment, "ask", ask_briefly)
    mlx_stable.evaluate(model_path=smol.path, adapter_path="run" if has_adapter else None, dataset=rows)
    assert 600 < min(limits) <= max(limits) <= 605


def test_the_limit_on_answers_follows_training_and_the_verdict_names_a_cut(train):
    rows = [{"question": f"Say {n}.", "answer": "x" * 200} for n in range(2)]
    train(dataset=rows, steps=1)
    limit = json.loads(Path("run/adapter_config.json").read_text())["answer_limit"]
    assert 300 < limit <= 305
    Path("ask.jsonl").write_text(json.dumps({"question": "Say."}))
    assert succeed("predict", "ask.jsonl", adapter_path="run", output_path="out.csv")["cut"] == 1
    assert read_jsonl(".out.csv.json")[1]["cut_at"] == limit
    scored = mlx_stable.evaluate(adapter_path="run", dataset=rows, max_new_tokens=5)
    assert [row["review"] for row in read_jsonl(scored["predictions_path"])] == ["cut", "cut"]
    assert "2 of its answers got cut" in scored["verdict"]["message"]
    assert scored["verdict"]["message"].endswith(
        "Raise --max-new-tokens, and score it again with mlx-stable eval."
    )


@pytest.mark.parametrize(("count", "words"), [(12, "too few to judge"), (30, "no better than a constant")])
def test_no_label_is_accused_where_the_classifier_cannot_judge(smol, tmp_path, count, words):
    rows = read_jsonl(data := write_colours(tmp_path / "data", count))
    write_jsonl(data, [row | {"answer": list(COLOURS)[3 * place // count]} for place, row in enumerate(rows)])
    result = succeed("check", dataset=data, model_path=smol.path, suspects=True)
    assert (result["suspects"], words in result["unjudged"]) == ([], True)
