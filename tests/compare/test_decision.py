"""The decision, on made-up answers."""

import numpy as np
import pytest

from mlx_stable.compare.candidates import Candidate
from mlx_stable.compare.decision import Decision
from mlx_stable.compare.scoring import Side
from mlx_stable.evaluation.verdict import paired_gain, rows_to_tell
from mlx_stable.tasks.base import Answer
from mlx_stable.tasks.json_fields import JsonFields
from mlx_stable.tasks.label import Label

TASK = Label(("cat", "dog", "owl"), "cat")


def side(name, answers, expected, task=TASK, **more):
    pairs = enumerate(zip(answers, expected, strict=True))
    rows = [Answer(index, expected=right, answer=given) for index, (given, right) in pairs]
    return Side(Candidate(name, name, None), task, rows, **more)


def decide(groups=None, **hits):
    """Each keyword is an adapter, with whether it gets each row right."""
    sides = [side(name, np.where(own, "cat", "dog"), ["cat"] * len(own)) for name, own in hits.items()]
    count = len(sides[0].answers)
    return Decision(sides, groups or list(range(count)), [{"cat"}] * count)


def right(count, of=100):
    return np.arange(of) < count


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_clear_gain_is_shipped_in_either_order(names):
    found = decide(**{name: right(90 if name == "b" else 70) for name in names})
    assert (found.best.name, found.rows_needed) == ("b", None)
    assert found.message.startswith("Ship b: it is clearly better than a. On 100 rows")
    moved = {"fixed": list(range(70, 90)), "broken": []}
    assert found.changes == (moved if names == "ab" else {"fixed": [], "broken": moved["fixed"]})


def test_a_small_gain_cannot_be_told_and_says_how_many_rows_would():
    found = decide(old=np.roll(right(80), 8), new=right(83))
    assert (found.best, found.leader.name) == (None, "new")
    assert f"about {found.rows_needed:,} unseen rows would tell" in found.message


def test_equal_scores_get_no_number_of_rows():
    found = decide(old=right(80), new=right(80))
    assert (found.best, found.rows_needed) == (None, None)
    assert "scores are equal" in found.message


def test_rows_of_one_photo_count_as_one():
    hits = {"old": right(70), "new": right(90)}
    assert decide(groups=[index // 10 for index in range(100)], **hits).best is None


def test_a_gain_that_is_clear_between_two_is_not_among_many():
    assert decide(a=right(73), b=right(80)).best.name == "b"
    found = decide(a=right(73), b=right(80), **{f"poor{n}": right(20) for n in range(9)})
    assert (found.best, [one.name for one in found.rivals]) == (None, ["a"])
    assert "99.5% interval" in found.message
    assert "poor7 and poor8 are clearly worse" in found.message


def test_the_estimated_rows_usually_do_tell():
    def gain(wins, losses, rows):
        first, second = np.tile([0.0, 1], (2, rows, 1))
        first[:wins, 0], second[wins : wins + losses, 0] = 1, 1
        return paired_gain(first, second, range(rows))

    needed = rows_to_tell(gain(12, 6, 60), 60)
    draws = np.random.default_rng(0).multinomial(needed, [0.2, 0.1, 0.7], 20)
    told = sum(gain(wins, losses, needed)["interval"][0] > 0 for wins, losses, _ in draws)
    assert 13 <= told <= 19


def test_a_gain_on_a_new_class_does_not_hide_a_loss_on_the_others():
    expected = ["owl"] * 60 + ["cat"] * 40
    old = side("old", ["cat"] * 100, expected, untaught=frozenset(["owl"]))
    new = side("new", ["owl"] * 75 + ["cat"] * 25, expected)
    found = Decision([old, new], range(100), [{name} for name in expected])
    assert found.best is new
    assert "old was not trained on 'owl'" in found.message
    assert "On the other 40 rows, new is worse (-37.5 points" in found.message


def test_a_document_with_more_right_fields_counts_as_fixed():
    task, expected = JsonFields(("a", "b"), "{}"), ['{"a": 1, "b": 2}'] * 2
    old = side("old", ["?", expected[0]], expected, task)
    new = side("new", ['{"a": 1, "b": 0}'] * 2, expected, task)
    assert Decision([old, new], [0, 1], [set(), set()]).changes == {"fixed": [0], "broken": [1]}
