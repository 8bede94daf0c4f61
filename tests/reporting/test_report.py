from html.parser import HTMLParser
from pathlib import Path

from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.reporting import report
from mlx_stable.reporting.pictures import Thumbnails
from mlx_stable.tasks.base import Answer
from mlx_stable.tasks.text import Text
from tests.helpers import picture, succeed, write_jsonl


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
    rows = [Answer(n, "rows.jsonl", n + 1, "?", "yes", answer) for n, answer in enumerate(["yes", "no"])]
    html = report.page("", "", "", Assessment(Text((), "yes"), {"base": rows}), Thumbnails({}), [])
    assert html.index("Row 2") < html.index("Row 1")
