import gzip
from pathlib import Path

import pytest

from mlx_stable.data import limits
from mlx_stable.tasks.base import Answer
from mlx_stable.tasks.json_fields import JsonFields
from tests.helpers import chat, dump


def nested(depth):
    return '{"a": ' * depth + "1" + "}" * depth


@pytest.mark.parametrize(
    "answer",
    [nested(600), "[" * 600 + "]" * 600, f"```json\n{nested(600)}\n```", f"<think>a</think>{nested(600)}"],
    ids=["objects", "lists", "fenced", "reasoned"],
)
def test_deep_json_inside_an_answer_is_a_problem(answer):
    brackets_in_a_string = '{"a": "\\"' + "[" * 600 + '"}'
    rows, _, problems = dump([chat("Q", one) for one in (answer, nested(100), brackets_in_a_string)])
    assert problems == ["row 1: the answer's JSON nests more than 100 levels deep. Flatten it."]
    assert [row["row"] for row in rows] == [2, 3]


def test_a_model_that_writes_deep_json_is_merely_wrong():
    scores = JsonFields(("a",), "{}").scores([Answer(expected=nested(1), answer=nested(600))])
    assert (scores["parse_rate"], scores["field_accuracy"]) == (0, 0)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.gz", "a.csv.gz"])
def test_a_gzip_file_that_unpacks_to_too_much_is_refused(name, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 2_000_000)
    Path(name).write_bytes(gzip.compress(b"\n" * 1_000_000) * 10)
    assert f"{name} unpacks to more than the limit of 2 MB" in dump(name)[2][0]


def test_a_large_gzip_file_is_read_if_it_is_packed_as_data_is(monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 10)
    Path("a.csv.gz").write_bytes(gzip.compress(b"question,answer\nQ,A\n"))
    assert dump("a.csv.gz")[0][0]["learned"] == ["A"]
