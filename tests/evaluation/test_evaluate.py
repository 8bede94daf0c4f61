import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_stable.processing import pixels
from mlx_stable.tasks import text_scores
from tests.helpers import QUESTION, assert_close, read_jsonl, succeed, write_colours, write_jsonl


def test_exact_match_ignores_case_outer_spaces_and_final_punctuation():
    assert text_scores.matches(" Glass. ", "glass")
    assert not any(
        text_scores.matches(*pair) for pair in [("1.5", "15"), ("a glass", "glass"), ("", "?"), ("5%", "5")]
    )


def test_scores():
    scores = text_scores.score([("Cat.", "cat"), ("cat", "dog"), ("bird", "dog"), ("dog", "dog")])
    assert scores["exact_match"] == 0.5
    assert scores["character_error_rate"] == (2 + 3 + 4) / 12
    assert scores["confusion"] == {
        "cat": {"cat": 1, "dog": 0, "(other)": 0},
        "dog": {"cat": 1, "dog": 1, "(other)": 1},
    }
    assert_close(text_scores.wilson_interval(51, 60), (0.7389, 0.9190))


@given(st.text("abé", max_size=5), st.text("abé", max_size=5))
def test_the_character_error_rate_equals_its_definition(first, second):
    def naive(a, b):
        if not a or not b:
            return len(a + b)
        return min(naive(a[1:], b) + 1, naive(a, b[1:]) + 1, naive(a[1:], b[1:]) + (a[0] != b[0]))

    rate = text_scores.score([(first, second)])["character_error_rate"]
    assert rate == naive(first, second) / max(len(second), 1)


@pytest.fixture
def labelled(tmp_path):
    def write(name, seed):
        rows = read_jsonl(write_colours(tmp_path / name, 6 if seed else 12, seed))
        return write_jsonl(
            tmp_path / name / "train.jsonl", [{"image": r["image"], "label": r["answer"]} for r in rows]
        )

    return write("seen", 0), write("unseen", 50)


def test_base_and_adapter_are_scored_with_the_saved_settings_and_the_cache(
    train, labelled, smol, monkeypatch
):
    seen, unseen = labelled
    run = train(
        dataset=seen,
        validation_dataset=unseen,
        prompt=QUESTION,
        no_image_splitting=True,
        epochs=25,
        samples=0,
    )
    monkeypatch.setattr(pixels, "preprocess", lambda *_: pytest.fail("encoded again"))
    result = succeed("eval", adapter_path="run", dataset=unseen, max_new_tokens=4)
    assert (result["rows"], result["exact_match"], result["base"]["exact_match"]) == (6, 1, 0)
    assert_close(
        [result["base"]["loss"], result["loss"]], [run["baseline_validation_loss"], run["validation_loss"]]
    )
    predictions = read_jsonl("run/eval/predictions.jsonl")
    assert [(line["row"], line["prediction"], line["correct"]) for line in predictions[:2]] == [
        (1, "red", True),
        (2, "green", True),
    ]

    unlabelled = write_jsonl(
        unseen.with_name("new.jsonl"), [{"image": "1.png"}, {"image": "2.png", "label": ""}]
    )
    result = succeed("eval", adapter_path="run", dataset=unlabelled, max_new_tokens=4, output_path="guesses")
    assert (result["rows"], result["loss"], result["exact_match"]) == (2, None, None)
    assert [line["prediction"] for line in read_jsonl("guesses/predictions.jsonl")] == ["green", "blue"]

    alone = succeed(
        "eval",
        model_path=smol.path,
        dataset=unseen,
        prompt=QUESTION,
        no_image_splitting=True,
        max_new_tokens=4,
    )
    assert_close(alone["loss"], run["baseline_validation_loss"])
