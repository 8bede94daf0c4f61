import json
import math
import random
import re
from dataclasses import replace
from pathlib import Path

import jsonschema
import mlx.core as mx
import numpy as np
import pytest

import mlx_stable
from mlx_stable.core.config import Options
from mlx_stable.core.errors import UnusableData
from mlx_stable.data.tables import SequenceTable
from mlx_stable.session import decoding, key_value_cache
from mlx_stable.session.answering import Request
from mlx_stable.session.constraint import Constraint
from mlx_stable.session.generation import generate
from mlx_stable.session.sampling import Sampling
from mlx_stable.session.session import Session
from mlx_stable.tasks.box_styles import STYLES
from mlx_stable.tasks.detection import Detection
from mlx_stable.tasks.form import ANY_PROMPT, AnswerForm
from mlx_stable.tasks.json_fields import JsonFields
from mlx_stable.tasks.label import Label
from mlx_stable.tasks.multilabel import Multilabel
from tests.helpers import QUESTION, assert_close, picture, read_jsonl, succeed, write_jsonl
from tests.session.test_generation import prompts_for
from tests.tiny.families import FAMILIES, OUTSIDERS

DATE = {"type": "string", "pattern": "^[0-9]{4}-[0-9]{2}$"}
RECEIPT = {
    "type": "object",
    "properties": {"paid": {"type": "boolean"}, "date": DATE, "n": {"enum": [1, 22, None]}},
    "required": ["paid", "date", "n"],
    "additionalProperties": False,
}


def session_of(tiny):
    return Session(Options(model_path=tiny.path))


def answers(session, task, count=4, limit=80, reasons=False, **request):
    session.hold_to(AnswerForm(task, [ANY_PROMPT], reasons))
    rows = [{"question": f"Read {'it ' * number}"} for number in range(count)]
    split = session.checked(session.questions(SequenceTable("rows", None, rows)))
    return list(session.answer(split, range(count), Request(limit, **request)))


@pytest.mark.parametrize("name", [*FAMILIES, *list(OUTSIDERS)[:1]])
def test_forced_tokens_get_the_probabilities_of_running_the_whole_answer(models, name, monkeypatch):
    monkeypatch.setattr(key_value_cache, "_GROWTH", 2)
    model, prompts = prompts_for(models(name), (60, 60, 12, 60))
    tokenizer = session_of(models(name)).tokenizer
    guide = Constraint(AnswerForm(JsonFields((), "", RECEIPT), [ANY_PROMPT]), tokenizer).guide_for("?")
    # One free row stands among the guided ones.
    free = replace(prompts[1], max_new_tokens=1)
    prompts = [free if one.number == 1 else replace(one, guide=guide) for one in prompts]
    for done in generate(model, prompts, tokenizer.stop_ids, 3, prompts_at_once=2):
        tokens, sequence = done.all_token_ids, prompts[done.number].sequence
        logits = model.row_logits([decoding._extended(sequence, np.array(tokens[:-1], int))])[-len(tokens) :]
        assert_close(done.log_probs, decoding.token_log_probs(logits, mx.array(tokens)))
        assert done.overruled == (logits.argmax(-1) != mx.array(tokens)).tolist()
        if done.number in (0, 3):
            jsonschema.validate(json.loads(tokenizer.answer_text(done.token_ids)), RECEIPT)
        assert done.number != 2 or (len(tokens), done.stop_token) == (12, None)


def test_forced_tokens_cost_no_step_and_are_split_as_in_training(smol, monkeypatch):
    steps, step, session = [], decoding._Cached.step, session_of(smol)
    monkeypatch.setattr(decoding._Cached, "step", lambda *given: steps.append(1) or step(*given))
    keys = {"What colour": {"const": "It is red"}, "assistant": {"type": "boolean"}}
    schema = {"type": "object", "properties": keys, "required": list(keys), "additionalProperties": False}
    (row,) = answers(session, JsonFields((), "", schema), 1)
    assert row.token_ids[:-1] == session.tokenizer.answer_ids(row.answer)[:-1].tolist()
    assert len(steps) <= 4 < len(row.token_ids) / 5


def drawn_schema(chance, depth=0):
    leaves = [
        *(DATE, {"type": "boolean"}, {"type": "integer", "minimum": -5, "maximum": 500}),
        {"type": ["string", "null"], "maxLength": chance.randint(0, 6)},
        *({"type": "string"}, {"type": "number"}, {"enum": ["é", 'a"b', 3.5]}),
    ]
    if depth == 2 or (depth and chance.random() < 0.6):
        return chance.choice(leaves)
    if chance.random() < 0.3:
        return {"type": "array", "items": drawn_schema(chance, depth + 1), "maxItems": chance.randint(1, 2)}
    keys = chance.sample(["a", "red", "合計", "x.y", 'q"', "a b"], chance.randint(1, 3))
    return {
        "type": "object",
        "properties": {key: drawn_schema(chance, depth + 1) for key in keys},
        "required": [key for key in keys if chance.random() < 0.8],
        "additionalProperties": False,
    }


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3"])
def test_every_answer_that_is_not_cut_is_valid_for_drawn_schemas(models, name):
    session, chance, finished = session_of(models(name)), random.Random(name), 0
    for seed in range(12):
        schema = drawn_schema(chance)
        task = JsonFields((), "", schema, chance.choice(["spaced", "compact", "free"]))
        for row in answers(session, task, limit=64, sampling=Sampling(chance.choice([0, 1.0]), seed=seed)):
            if not row.is_cut:
                jsonschema.validate(json.loads(row.answer), schema)
                finished += 1
    assert finished >= 12  # Random weights seldom end a free string or number.


@pytest.mark.parametrize(
    "task",
    [
        Label(("red", "a/b (c)", "é.+"), "red"),
        Multilabel(("red", "x, y"), "red"),
        *(Detection(("red", 'a"b'), "[]", style) for style in STYLES),
    ],
    ids=lambda task: getattr(task, "box_style", task.name),
)
def test_other_tasks_give_only_well_formed_answers(smol, task):
    rows = answers(session_of(smol), task, 8, 120, sampling=Sampling(5.0))
    finished = [row.answer for row in rows if not row.is_cut]
    assert finished
    for answer in finished:
        if isinstance(task, Detection):
            style = STYLES[task.box_style]
            boxes = style.parse(answer, (64, 64))
            assert boxes or answer == style.nothing
            assert {box.label for box in boxes} <= set(task.classes)
        else:
            assert task.is_well_formed(replace(rows[0], answer=answer))


@pytest.mark.parametrize("thought", ["", "<think>\nIt is {blue}.\n</think>\n\n"])
def test_reasoning_is_free_and_the_answer_after_it_is_not(smol, thought):
    tokenizer = session_of(smol).tokenizer
    constraint = Constraint(AnswerForm(Label(("red", "green"), ""), [ANY_PROMPT], True), tokenizer)

    def is_allowed(text):
        return constraint.guide_for("?").copy()._matcher.consume_tokens(tokenizer.answer_ids(text).tolist())

    assert [is_allowed(thought + label) for label in ("red", "blue")] == [True, False]


def test_logits_of_nan_show_in_the_answers_probability(smol, monkeypatch):
    session = session_of(smol)
    monkeypatch.setattr(session.model, "project", lambda x: mx.full((len(x), 416), math.nan))
    (row,) = answers(session, JsonFields((), "", RECEIPT), 1)
    assert math.isnan(row.log_probability)


def test_a_label_adapter_says_a_label_to_its_own_prompt_alone(train, tmp_path, colours):
    train(steps=1, learning_rate=0)
    model, labels = mlx_stable.load_model(tmp_path / "run"), {"red", "green", "blue"}
    free = model.generate(images=picture(), unconstrained=True, max_new_tokens=8)
    assert model.generate(images=picture()) in labels
    assert model.generate(f" {QUESTION}\n", picture()) in labels
    assert {free, model.generate("And now?", picture(), max_new_tokens=8)}.isdisjoint(labels)

    picture().save("new.png")
    (row,) = succeed("predict", "new.png", adapter_path="run")["predictions"]
    assert row["answer"] in labels
    assert row["confidence"] < 0.01 < max(row["probabilities"].values())
    (row,) = succeed("predict", "new.png", adapter_path="run", unconstrained=True, max_new_tokens=8)[
        "predictions"
    ]
    assert row["answer"] == free

    scoring = {"adapter_path": "run", "dataset": colours, "max_new_tokens": 8}
    held = mlx_stable.evaluate(**scoring)
    lines = read_jsonl(tmp_path / "run/eval/predictions.jsonl")
    assert {line[side] for line in lines for side in ("prediction", "base_prediction")} <= labels
    unheld = mlx_stable.evaluate(**scoring, unconstrained=True)
    free_lines = read_jsonl(tmp_path / "run/eval/predictions.jsonl")
    assert [line["unconstrained_prediction"] for line in lines] == [line["prediction"] for line in free_lines]
    for name in ("exact_match", "character_error_rate", "loss"):
        assert held[name] == pytest.approx(unheld[name])


def receipts(count=10):
    values = ({"paid": n % 2 == 0, "date": f"0{n:03}-01", "n": None} for n in range(count))
    return [
        {"image": picture(n), "question": "Read it.", "answer": json.dumps(one)}
        for n, one in enumerate(values)
    ]


def test_an_adapter_and_its_export_keep_the_inferred_schema(train, tmp_path):
    rows = [row | {"answer": row["answer"].replace(', "n": null', "")} for row in receipts()]
    train(dataset=rows, steps=1)
    picture().save("new.png")
    (row,) = succeed("predict", "new.png", adapter_path="run")["predictions"]
    assert re.fullmatch(r"\d{4}-\d\d", row["date"])
    succeed("export", adapter_path="run", format="peft", output_path="peft")
    schema = json.loads((tmp_path / "peft/schema.json").read_text())
    assert schema["properties"] == {"paid": {"type": "boolean"}, "date": DATE}
    assert "--json-schema-file schema.json" in (tmp_path / "peft/README.md").read_text()


def test_a_given_schema_makes_rows_problems_and_guides_a_model_without_an_adapter(train, smol, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(RECEIPT), encoding="utf-8-sig")
    rows = receipts()
    rows[3]["answer"] = rows[3]["answer"].replace("0003-01", "Jan 2003")
    with pytest.raises(
        UnusableData, match=r"row 4: the answer breaks --schema at 'Jan 2003.*after .*\"date\""
    ):
        train(dataset=rows, schema="schema.json", steps=1)
    assert train(dataset=rows, schema="schema.json", steps=1, skip_bad_rows=True)["skipped_rows"] == 1

    picture().save("new.png")
    found = succeed("predict", "new.png", model_path=smol.path, prompt="Read.", schema="schema.json")
    (row,) = found["predictions"]
    jsonschema.validate({key: row[key] for key in RECEIPT["required"]}, RECEIPT)


def test_keys_that_are_spelled_with_escapes_drop_the_schema_with_the_fix():
    rows = [{"question": "Read it.", "answer": json.dumps({"é": n})} for n in range(4)]
    found = succeed("check", dataset=write_jsonl(Path("rows.jsonl"), rows))
    assert found["schema"] is None
    assert "in place of \\u escapes" in found["warnings"][0]["message"]


@pytest.mark.parametrize("name", ["idefics3", "gemma3", *list(OUTSIDERS)[:1]])
def test_guesses_save_steps_and_change_no_answer(models, name, monkeypatch):
    """The tokenizer has " red" and " green", so the space before each word is forced, but no whole token."""
    words = [f"{a} {b} {c}" for a in "ab" for b in ("red", "green", "q", "z") for c in ("is", "x", "y")]
    session, steps = session_of(models(name)), []
    kind = type(decoding.decoding_for(session.model, 1))
    step, take_back = kind.step, kind.take_back
    monkeypatch.setattr(kind, "step", lambda *given: steps.append(len(given[2])) or step(*given))
    monkeypatch.setattr(kind, "take_back", lambda *given: wrong.extend(given[1]) or take_back(*given))
    found, wrong = [], []
    for can_take_back in (True, False):
        monkeypatch.setattr(kind, "can_take_back", can_take_back)
        steps.clear()
        rows = answers(session, Label(tuple(words), ""), 8, sampling=Sampling(2.0))
        found.append((sum(steps), [row.token_ids for row in rows], [row.log_probability for row in rows]))
    with_guesses, without = found
    assert wrong
    assert with_guesses[0] < without[0]
    assert with_guesses[1] == without[1]
    assert_close(with_guesses[2], without[2])
