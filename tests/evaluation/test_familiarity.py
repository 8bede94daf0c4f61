import numpy as np
import pytest

from mlx_stable.evaluation import familiarity
from mlx_stable.evaluation.trust_files import varied_rows

WIDTH = 96


def photos(random, count, width=WIDTH):
    """Vectors that vary along a few directions, far from the origin, and with features of unequal scale."""
    fixed = np.random.default_rng(0)
    directions, scales = fixed.normal(size=(12, width)), np.exp(fixed.normal(size=width))
    return (random.normal(size=(count, 12)) @ directions + random.normal(size=(count, width)) + 30) * scales


def flagged(known, vectors):
    return np.mean([known.is_unfamiliar(vector.astype(np.float32)) for vector in vectors])


def others(random, count):
    usual = photos(random, count)
    return usual + 1.5 * photos(random, 50).std(0) * random.choice([-1, 1], WIDTH)


@pytest.mark.parametrize(("count", "most"), [(10, 0.13), (40, 0.08), (300, 0.08)])
def test_few_new_photos_of_the_same_kind_are_unfamiliar_and_most_others_are(count, most):
    random = np.random.default_rng(count)
    fits = [familiarity.fit(photos(random, count)) for _ in range(20)]
    assert 0.01 < np.mean([flagged(known, photos(random, 50)) for known in fits]) < most
    assert np.mean([flagged(known, others(random, 20)) for known in fits]) > 0.8


@pytest.mark.parametrize("noise", [0, 0.03])
def test_copies_and_bursts_do_not_make_new_photos_unfamiliar(noise):
    random = np.random.default_rng(1)
    bursts = np.repeat(photos(random, 100), 4, axis=0)
    known = familiarity.fit(bursts + noise * bursts.std(0) * random.normal(size=bursts.shape))
    assert len(known.codes) == 100
    assert flagged(known, photos(random, 300)) < 0.12
    assert flagged(known, bursts) == 0


def test_a_few_tight_groups_are_familiar_and_a_new_group_is_not():
    random = np.random.default_rng(4)
    kinds = photos(random, 4)
    shots = kinds[:, None] + 0.05 * kinds.std(0) * random.normal(size=(4, 40, WIDTH))
    known = familiarity.fit(shots[:3, :20].reshape(-1, WIDTH))
    assert [flagged(known, own[20:]) for own in shots] == [0, 0, 0, 1]


def test_too_few_different_photos_give_no_judgement():
    assert familiarity.fit(np.repeat(photos(np.random.default_rng(0), 9), 5, axis=0)) is None


def test_a_feature_that_never_varied_does_not_decide_alone():
    random = np.random.default_rng(2)
    trained, new = photos(random, 100), photos(random, 100)
    trained[:, 0], new[:, 0] = 1, 1.001
    assert flagged(familiarity.fit(trained), new) < 0.12


def test_what_is_kept_is_bounded_and_covers_a_rare_class():
    rows = np.zeros(20_000, [("index", "i4"), ("group", "u8"), ("answer", "u8")])
    rows["index"] = rows["group"] = np.arange(len(rows))
    rows["answer"][:15] = 1
    chosen = varied_rows(rows, familiarity.MOST_PHOTOS)
    assert len(chosen) == familiarity.MOST_PHOTOS
    assert chosen[:15] == list(range(15))
    known = familiarity.fit(photos(np.random.default_rng(3), 1500))
    assert known.codes.nbytes == familiarity.MOST_PHOTOS * WIDTH
