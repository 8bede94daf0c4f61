from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_stable.diagnostics import text_scores
from tests.helpers import QUESTION, assert_close, picture, read_jsonl, succeed, write_colours, write_jsonl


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
def test_edit_distance_equals_its_definition(first, second):
    def naive(a, b):
        if not a or not b:
            return len(a + b)
        return min(naive(a[1:], b) + 1, naive(a, b[1:]) + 1, naive(a[1:], b[1:]) + (a[0] != b[0]))

    assert text_scores.edit_distance(first, second) == naive(first, second)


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
    from mlx_stable.models.families.idefics3 import Idefics3

    seen, unseen = labelled
    run = train(
        dataset=seen,
        validation_dataset=unseen,
        prompt=QUESTION,
        no_image_splitting=True,
        epochs=25,
        samples=0,
    )
    monkeypatch.setattr(Idefics3, "encode_image", lambda *_: pytest.fail("encoded again"))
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


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_reports_are_self_contained_and_markup_stays_text(train):
    markup = '</p><script>alert(1)</script><img src=x onerror="alert(2)">&amp;'
    picture().save("0.png")
    rows = [{"image": "0.png", "question": markup, "answer": markup}] * 2 + [
        {"image": "<i>.png", "question": "q", "answer": "a"}
    ]
    data, during = write_jsonl(Path("<b>.jsonl"), rows), []
    train(
        dataset=data,
        validation_dataset=data,
        skip_bad_rows=True,
        steps=2,
        callbacks=[lambda _: during.append(Page("run/report.html").text)],
    )
    succeed("eval", adapter_path="run", dataset=data, skip_bad_rows=True, max_new_tokens=2)
    assert "Running" in during[0]
    assert "Finished at step 2" in Page("run/report.html").text
    for page in map(Page, ("run/report.html", "run/eval/report.html")):
        assert markup in page.text
        assert "Left out <b>.jsonl, row 3: the image '<i>.png'" in page.text
        assert not {"script", "i", "link"} & set(page.tags)
        assert [value[:11] for name, value in page.attributes if name in ("src", "href", "onerror")] == [
            "data:image/"
        ] * 2
        assert all(
            words in page.text
            for words in ("Loss", "Gradient norm", "Loss scale", "Where the time went", "Before", "After")
        )


def test_mistakes_come_first():
    from mlx_stable.diagnostics import report

    cards = [report.Card(n, n + 1, "?", "yes", {"After": answer}) for n, answer in enumerate(["yes", "no"])]
    html = report.cards(cards, report.Thumbnails(None))
    assert html.index("Row 2") < html.index("Row 1")
