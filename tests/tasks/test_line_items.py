import itertools
import json
import random

import pytest

from mlx_stable.tasks.base import Answer
from mlx_stable.tasks.json_fields import JsonFields

TASK = JsonFields(("shop", "items"), "{}")
TEA = {"name": "Tea", "price": 2}
JAM = {"name": "Jam", "price": 3}
EGG = {"name": "Egg", "price": 4}


def row(expected, given, **more):
    return Answer(expected=json.dumps(expected), answer=json.dumps(given), **more)


def receipt(*items):
    return {"shop": "Aldi", "items": list(items)}


@pytest.mark.parametrize(
    ("given", "tally", "wrong"),
    [
        (receipt(JAM, TEA), (5, 5), []),
        (receipt(JAM | {"price": 8}, TEA), (4, 5), ["items.price"]),
        (receipt(JAM), (3, 5), ["items.name", "items.price"]),
        (receipt(EGG, TEA), (3, 5), ["items.name", "items.price"]),
        (receipt(TEA, JAM, TEA), (5, 7), ["items.name", "items.price"]),
        (receipt(TEA | {"tax": 1}, JAM | {"tax": None}), (5, 6), ["items.tax"]),
        (receipt(TEA, JAM, {}), (5, 6), ["items"]),
        (receipt(TEA, JAM, None), (5, 6), ["items"]),
        (receipt(TEA, "Jam"), (3, 6), ["items.name", "items.price", "items"]),
        ({"shop": "Aldi", "items": "Tea"}, (1, 6), ["items.name", "items.price", "items"]),
        ({"shop": "Aldi"}, (1, 5), ["items.name", "items.price"]),
        ("not an object", (0, 5), ["shop", "items.name", "items.price"]),
    ],
)
def test_each_field_of_each_item_counts_once(given, tally, wrong):
    answer = row(receipt(TEA, JAM), given)
    assert TASK.tally(answer) == tally
    assert TASK.wrong_fields(answer) == wrong
    assert TASK.is_right(answer) == (not wrong) == TASK.scores([answer])["document_accuracy"]


@pytest.mark.parametrize(
    ("expected", "given", "tally"),
    [
        ({"a": [1, 2], "b": None}, {"a": [2, 1]}, (1, 2)),
        ({"a": {"b": "X."}}, {"a": {"b": "x", "c": 1, "d": None}}, (1, 2)),
        ({"a": 1}, {"a": 1, "things": [TEA, JAM]}, (1, 2)),
        (receipt(), receipt(), (2, 2)),
        (receipt(), receipt(TEA, JAM), (1, 2)),
        ({"a": None}, "not an object", (0, 1)),
        ({}, {}, (1, 1)),
    ],
)
def test_in_a_document_without_line_items_a_list_is_one_value(expected, given, tally):
    answer = row(expected, given)
    scores = TASK.scores([answer])
    assert TASK.tally(answer) == tally
    assert [scores[name] for name in ("item_precision", "item_recall", "item_f1", "line_items")] == [None] * 4


def test_precision_and_recall_of_items_and_of_their_fields():
    rows = [
        row(receipt(TEA, JAM), receipt(JAM, TEA)),
        row(receipt(TEA, JAM, EGG), receipt(JAM | {"price": 5}, {"name": "Tea"})),
        row(receipt(), receipt(EGG, EGG)),
    ]
    scores = TASK.scores(rows)
    assert list(scores)[:2] == ["field_accuracy", "document_accuracy"]
    assert (scores["field_accuracy"], scores["document_accuracy"]) == (9 / 14, 1 / 3)
    assert (scores["item_precision"], scores["item_recall"]) == (2 / 6, 2 / 5)
    assert {path: list(one.values()) for path, one in scores["line_items"].items()} == {
        "items": [2 / 6, 2 / 5, 4 / 11, None, 5],
        "items.name": [4 / 6, 4 / 5, 8 / 11, None, 5],
        "items.price": [2 / 5, 2 / 5, 4 / 10, 2 / 3, 5],
    }
    assert list(scores["fields"]) == ["shop", "items"]
    assert scores["fields"]["items"] == {"accuracy": 1 / 3, "numeric_error": None, "expected": 3}
    assert TASK.scores([]).keys() == scores.keys()


def test_lists_within_items_are_matched_too_and_an_answer_may_be_a_list():
    def menu(*extras):
        return {"name": "Menu", "extras": list(extras)}

    expected = [menu(TEA, JAM), menu(EGG, TEA)]
    assert TASK.is_right(row(expected, [menu(TEA, EGG), menu(JAM, TEA)]))
    answer = row(expected, [menu(TEA, EGG | {"price": 9}), menu(JAM, TEA)])
    assert TASK.wrong_fields(answer) == ["items.extras.price"]
    assert {path: one["recall"] for path, one in TASK.scores([answer])["line_items"].items()} == {
        "items": 1 / 2,
        "items.name": 1,
        "items.extras": 3 / 4,
        "items.extras.name": 1,
        "items.extras.price": 3 / 4,
    }


def test_the_deepest_lists_that_are_allowed_can_be_scored():
    def deep(value):
        return json.loads('[{"a":' * 49 + str(value) + "}]" * 49)

    assert TASK.scores([row(deep(1), deep(2)), row(deep(1), deep(1))])["field_accuracy"] == 0.5


def test_the_closest_accepted_answer_is_used():
    assert TASK.is_right(row(receipt(TEA), receipt(EGG, JAM), accepted=[json.dumps(receipt(JAM, EGG))]))


def test_spelling_decides_between_items_that_are_equally_wrong():
    expected = receipt({"name": "Butter", "price": 10.5}, {"name": "Coffee", "price": 72.25})
    given = receipt({"name": "Boffee", "price": 72.75}, {"name": "Cutter", "price": 10.0})
    assert TASK.scores([row(expected, given)])["line_items"]["items.price"]["numeric_error"] == 0.5


def test_the_matching_is_the_best_of_all_and_no_score_depends_on_order():
    chance = random.Random(0)

    def draw(least):
        count = chance.randint(least, 4)
        return [{key: chance.randint(0, 2) for key in "abc"} for _ in range(count)]

    for _ in range(200):
        expected, given = draw(1), draw(0)
        shorter, longer = sorted([expected, given], key=len)
        best = max(
            sum(len(one.items() & other.items()) for one, other in zip(shorter, order, strict=False))
            for order in itertools.permutations(longer)
        )
        assert TASK.tally(row(expected, given)) == (best, 3 * len(longer))
        shuffled = [chance.sample(items, len(items)) for items in (expected, given)]
        assert TASK.own_scores([row(*shuffled)]) == TASK.own_scores([row(expected, given)])
