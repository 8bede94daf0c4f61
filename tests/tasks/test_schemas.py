import json
import math
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_stable.core.errors import InputError
from mlx_stable.data.boxes import Box
from mlx_stable.tasks import from_record, schemas
from mlx_stable.tasks.base import Answer, Piece, TrainingAnswers
from mlx_stable.tasks.box_styles import STYLES
from mlx_stable.tasks.detection import Detection
from mlx_stable.tasks.form import AnswerForm
from mlx_stable.tasks.grammars import Recogniser
from mlx_stable.tasks.json_fields import JsonFields


def fit(texts):
    sample = [Answer(expected=text) for text in texts]
    return JsonFields.fit(TrainingAnswers(sample, {}, "plain", (), everything=lambda: texts))


KEYS = st.sampled_from(["a", "b", "a b", "x.y", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
LAYOUTS = [{}, {"ensure_ascii": False}, {"separators": (",", ":")}, {"indent": 2}]


@given(
    st.lists(st.dictionaries(KEYS, VALUES), min_size=1, max_size=10), st.sampled_from(LAYOUTS), st.booleans()
)
def test_an_inferred_schema_fits_every_answer_and_survives_saving(values, layout, is_fenced):
    texts = [json.dumps(value, **layout) for value in values]
    task = fit([f"```json\n{texts[0]}\n```" if is_fenced else texts[0], *texts[1:]])
    assert from_record(json.loads(json.dumps(task.to_record()))) == task
    recogniser = Recogniser(task.grammar())
    for value, text in zip(values, texts, strict=True):
        jsonschema.validate(value, task.schema)
        assert recogniser.accepts(text)
    assert "enum" not in json.dumps(task.schema)


@pytest.mark.parametrize(
    ("form", "fitting", "unfitting"),
    [
        ("2026-03-1{}", "1999-12-31", "20 Mar 2026"),
        ("1{}.50", "-1234.05", "12.5"),
        ("1{},50", "7,00", "7.00"),
        ("INV-0012{}", "ABC-99999", "INV-12"),
        ("$1{}.00", "$125.10", "12.00"),
        ("1{} Mar 2026", "01 Dec 1999", "2026-03-10"),
        ("1{}", "123456", "1a"),
    ],
)
def test_values_of_one_shape_get_a_pattern_that_leaves_room(form, fitting, unfitting):
    pattern = schemas.infer([form.format(n) for n in range(9)])["pattern"]
    assert [bool(re.search(pattern, text)) for text in (fitting, unfitting)] == [True, False]


@pytest.mark.parametrize(
    "values",
    [
        ["Aldi", "Lidl", "Spar", "Coop", "Rewe", "Asda", "Ikea", "Zara", "Nike"],
        [f"{n} {'High' + 'h' * n} Street" for n in range(9)],
        ["2026-01-01", "2026-01-02"] * 20,
        [*(f"2026-01-0{n}" for n in range(9)), "unknown"],
    ],
)
def test_names_few_values_and_mixed_shapes_get_no_pattern(values):
    assert schemas.infer(values) == {"type": "string"}


def test_keys_keep_their_order_unless_the_answers_disagree_or_the_keys_are_data():
    schema = schemas.infer([{"z": 1, "a": 2.5}, {"z": 1, "m": None, "a": 2}, {"z": None, "m": "x", "a": 1}])
    assert (list(schema["properties"]), schema["required"]) == (["z", "m", "a"], ["z", "a"])
    assert [one["type"] for one in schema["properties"].values()] == [
        ["integer", "null"],
        ["string", "null"],
        "number",
    ]
    for values in ([{"a": 1, "b": 2}, {"b": 1, "a": 2}], [{f"item {n}": n} for n in range(9)]):
        assert schemas.infer(values) == {"type": "object", "additionalProperties": {"type": "integer"}}


def test_one_broken_answer_drops_the_schema_with_a_warning():
    texts = [*(f'{{"n": {n}}}' for n in range(20)), '{"n": ']
    answers = TrainingAnswers([Answer(expected=texts[0])], {}, "plain", (), everything=lambda: texts)
    task = JsonFields.fit(answers)
    assert task.grammar() is None
    assert "follow no schema" in task.warnings(answers)[0]


def test_a_schema_as_pydantic_writes_it_names_its_fields_and_items(tmp_path):
    item = {"type": "object", "properties": {"name": {}, "tax": {"properties": {"rate": {}}}}}
    items = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/Item"}}, {"type": "null"}]}
    schema = {"$defs": {"Item": item}, "type": "object", "properties": {"shop": item, "items": items}}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-16")
    task = JsonFields.of_schema_file(path, None)
    assert task.classes == ("shop.name", "shop.tax.rate", "items")
    assert task.item_fields == {"items": ("name", "tax.rate")}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        ("{,}", "not valid JSON.*line 1"),
        ('{"shop": "Aldi"}', "is no JSON Schema"),
        ('{"type": "object", "if": {}}', 'cannot be followed: Unimplemented keys: ."if"'),
        ('{"type": "object", "properties": {"a": {"type": "text"}}}', "Invalid type: text"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused_with_its_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "s.json").write_text(content)
    with pytest.raises(InputError, match=f"--schema s.json .*{cause}"):
        JsonFields.of_schema_file("s.json", None)


@pytest.mark.parametrize("style", STYLES)
def test_the_boxes_of_training_fit_their_grammar(style):
    boxes = [Box("a, b", 0, 0, 1, 1), Box("é", 0.01, 0.5, 0.2, 0.51)]
    recogniser = Recogniser(Detection(("a, b", "é"), "[]", style).grammar())
    for count in range(3):
        assert recogniser.accepts(STYLES[style].write(boxes[:count], (1400, 2800)))
    assert not recogniser.accepts(STYLES[style].write([Box("c", 0, 0, 1, 1)], (64, 64)))


def test_a_prompt_with_columns_covers_any_of_their_values():
    form = AnswerForm(JsonFields((), ""), ["<image>Read the {kind}, as {{a}}.", "Or this?"])
    questions = ["Read the tax bill,\nas {a}.", "Or this?", "Read the bill.", "Or this? No."]
    assert list(map(form.applies_to, questions)) == [True, True, False, False]


def spelled(*pieces, **more):
    pieces = [Piece(text, math.log(probability), probability < 0.1) for text, probability in pieces]
    return Answer(answer="".join(piece.text for piece in pieces), pieces=pieces, **more)


def test_each_field_has_the_probability_of_its_own_tokens_and_the_gravest_doubt():
    rows = (
        {"shop": {"name": "A"}, "total": f"{n}.50", "items": [{"price": n}], "tip": n} for n in range(10, 20)
    )
    task = fit(list(map(json.dumps, rows)))
    start = [("<think>{a}</think>", 0.3), (' {"', 0.2), ('shop": {"name":', 0.9), (' "', 1), ("Bo", 0.5)]
    start += [('"},', 0.9), (' "total":', 1), (' "12.', 0.05), ('00",', 1), (' "items":', 1)]
    row = spelled(*start, (' [{"price": 900}],', 0.99), (' "tip": 2', 1), ("1", 0.95), ("}", 0.9), ("", 0.5))
    expected = {"shop.name": 0.45, "total": 0.05, "items": 0.99, "tip": 0.855}
    assert task.confidences(row) == pytest.approx(expected)
    assert list(map(str, task.doubts(row))) == ["unsure shop.name", "forced total", "unusual items"]
    cut = spelled(*start, (' [{"pri', 1), is_cut=True)
    assert list(task.confidences(cut)) == ["shop.name", "total"]
    assert str(task.doubts(cut)[0]) == "cut"
