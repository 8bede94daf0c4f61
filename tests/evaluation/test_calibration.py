import math

import numpy as np
import pytest

from mlx_stable.evaluation import calibration
from mlx_stable.tasks.base import Answer
from mlx_stable.tasks.label import Label

TRIALS = 100
MODELS = {"overconfident": (3.0, 1.0), "underconfident": (0.3, 0.0), "calibrated": (1.0, 0.0)}
"""How each model distorts the true log-odds: a factor and a shift."""


def draw(random, count, model, skill=3.0):
    """The odds that the model states, and the true chance that each answer is right."""
    true = random.normal(skill, 2.5, count)
    factor, shift = MODELS[model]
    return np.clip(factor * true + shift, -14, 14), 1 / (1 + np.exp(-true))


def thresholds(random, precision, rows, draw_rows):
    for _ in range(TRIALS):
        odds, chances = draw_rows(rows)
        order = np.argsort(-odds)
        is_right = (random.random(rows) < chances)[order]
        yield calibration.Calibration(odds[order], is_right, 1, 0).threshold(precision)


@pytest.mark.parametrize("model", ["overconfident", "underconfident"])
@pytest.mark.parametrize(
    ("precision", "rows", "skill"), [(0.9, 60, 3), (0.9, 200, 3), (0.95, 200, 3), (0.99, 1000, 6)]
)
def test_the_promised_precision_holds_and_takes_many_answers(model, precision, rows, skill):
    random = np.random.default_rng(0)
    odds, chances = draw(random, 20_000, model, skill)
    found = list(thresholds(random, precision, rows, lambda count: draw(random, count, model, skill)))
    kept = [chances[odds >= least].mean() >= precision for least in found if math.isfinite(least)]
    assert np.mean(kept) >= 0.9  # Among the trials that promise anything.
    running = np.cumsum(chances[np.argsort(-odds)]) / np.arange(1, len(odds) + 1)
    best_share = (running >= precision).mean()
    assert np.mean([(odds >= least).mean() for least in found]) > best_share / 3


@pytest.mark.parametrize("rows", [60, 700])
def test_a_model_just_short_of_the_precision_is_rarely_promised_it(rows):
    """The hardest case, in which every threshold is wrong and the luckiest one would often pass."""
    random = np.random.default_rng(1)
    found = thresholds(random, 0.9, rows, lambda count: (random.normal(size=count), np.full(count, 0.895)))
    assert sum(map(math.isfinite, found)) <= 0.1 * TRIALS


@pytest.mark.parametrize(("precision", "needed"), [(0.9, 29), (0.95, 59), (0.99, 299)])
def test_the_rows_that_are_said_to_be_needed_are_just_enough(precision, needed):
    def threshold(rows):
        return calibration.fit(np.linspace(1, 9, rows), np.ones(rows, bool)).threshold(precision)

    assert calibration.rows_needed(precision) == needed
    assert (threshold(needed - 1), threshold(needed)) == (math.inf, 1)


def test_one_confident_mistake_does_not_cost_a_large_set_its_threshold():
    assert calibration.fit(np.linspace(12, 2, 400), np.arange(400) != 3).threshold(0.95) == 2


def test_equal_odds_are_taken_together_or_not_at_all():
    assert calibration.fit(np.full(100, 14.0), np.arange(100) < 70).threshold(0.9) == math.inf


@pytest.mark.parametrize("model", MODELS)
def test_calibrated_confidence_is_near_the_true_chance(model):
    random = np.random.default_rng(2)
    odds, chances = draw(random, 500, model)
    fitted = calibration.fit(odds, random.random(500) < chances)
    odds, chances = draw(random, 500, model)
    assert np.abs(np.array(list(map(fitted.confidence, odds))) - chances).mean() < 0.03


def test_a_few_right_rows_claim_no_certainty_and_keep_the_order():
    fitted = calibration.fit(np.full(8, 12.0), np.ones(8, bool))
    assert fitted.confidence(-3) < fitted.confidence(2) < fitted.confidence(14) <= 0.9


def test_the_odds_are_those_of_the_label_that_was_written():
    task, probabilities = Label(("cat", "dog"), "cat"), {"cat": 0.8, "dog": 0.2}
    written = (Answer(answer=text, probabilities=probabilities) for text in ("Cat.", "dog", "a bird"))
    odds = [calibration.log_odds(task, row) for row in written]
    assert odds == pytest.approx([math.log(4), -math.log(4), -math.inf])
    assert calibration.fit(np.array(odds), np.array([True, False, False])).confidence(-math.inf) == 0
