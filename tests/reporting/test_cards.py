import json
import re
from dataclasses import replace
from pathlib import Path

from mlx_stable.data.boxes import Box
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.reporting import cards, report
from mlx_stable.reporting.field_lines import Line, field_table
from mlx_stable.reporting.pictures import Thumbnails
from mlx_stable.tasks.base import Answer, Scene
from mlx_stable.tasks.box_styles import STYLES
from mlx_stable.tasks.detection import Detection
from mlx_stable.tasks.json_fields import JsonFields
from mlx_stable.tasks.label import Label
from mlx_stable.tasks.multilabel import Multilabel
from tests.helpers import picture, read_jsonl, succeed, write_jsonl
from tests.reporting.test_report import Page

JSON = JsonFields(("shop", "total", "items"), "{}")
TEA = {"name": "Tea", "price": 2}
JAM = {"name": "Jam", "price": 3}
RECEIPT = {"shop": "Aldi", "total": 5, "items": [TEA, JAM]}


def answer(number, expected, given, **more):
    expected, given = (one if isinstance(one, str) else json.dumps(one) for one in (expected, given))
    return Answer(
        number, "rows.csv", number + 1, "Read it.", expected, given, images=[f"{number}.png"], **more
    )


def page_of(task, rows):
    return report.page("", "", "", Assessment(task, {"base": rows}), Thumbnails({}), [])


def left_by_filter(html, tag):
    """The photos whose cards stay when the button named `tag` is chosen, going by the page's own rule."""
    (button,) = re.findall(rf'<label for="(\w+)">{re.escape(tag)} <', html)
    (kept,) = re.findall(rf"#{button}:checked ~ \.cards > \.card:not\(\.(\w+)\) {{ display: none", html)
    found = re.findall(r'<div class="card( [^"]*)?">.*?<p class="photo">(.*?)</p>', html, re.DOTALL)
    return sorted(photo for classes, photo in found if kept in classes.split())


def test_a_card_sets_the_values_side_by_side():
    given = {"shop": "ALDI", "total": "5", "items": [JAM | {"price": 8}, TEA, {"name": "Bag"}]}
    assert field_table(answer(0, RECEIPT, given)).lines == [
        Line("shop", "", "Aldi", "ALDI", True),
        Line("total", "", "5", '"5"', False),
        Line("items", "1", "Tea · 2", "Tea · 2", True),
        Line("items.name", "2", "Jam", "Jam", True),
        Line("items.price", "2", "3", "8", False),
        Line("items", "3", None, "Bag", False),
    ]
    assert field_table(answer(0, [TEA], [])).lines == [Line("items", "1", "Tea · 2", None, False)]
    assert field_table(answer(0, {"a": "x", "b": None}, {"b": "null"})).lines == [
        Line("a", "", "x", "null", False),
        Line("b", "", "null", '"null"', False),
    ]


def test_a_photo_without_a_file_is_named_by_its_row_of_the_data():
    html = page_of(JSON, [replace(answer(0, RECEIPT, {}), images=["embedded"])])
    assert "Row 1 of rows.csv" in html
    assert "embedded" not in html


def test_a_long_document_shows_its_mistakes_and_counts_the_rest():
    items = [{"n": number} for number in range(100)]
    table = field_table(answer(0, items, items[:-1]))
    assert (table.lines, table.hidden_right) == ([Line("items", "100", "99", None, False)], 99)
    table = field_table(answer(0, items, items[:10]))
    assert (len(table.lines), table.hidden_right, table.hidden_wrong) == (40, 10, 50)


def test_the_page_marks_wrong_fields_filters_by_them_and_has_its_tables_first():
    rows = [
        answer(0, RECEIPT, RECEIPT),
        answer(1, RECEIPT, RECEIPT | {"total": 6}),
        answer(2, RECEIPT, RECEIPT | {"items": [JAM | {"price": 8}, TEA]}),
        answer(3, RECEIPT, '{"shop": "Al', is_cut=True),
    ]
    html = page_of(JSON, rows)
    assert left_by_filter(html, "total") == ["1.png", "3.png"]
    assert left_by_filter(html, "items.price") == ["2.png", "3.png"]
    marked = re.findall(r'class="mistake">\s*<th scope="row">✗ ([\w.]+)', html)
    assert marked == ["shop", "total", "items", "items", "total", "items.price"]
    assert html.count("not valid JSON") == html.count('<span class="doubt">cut</span>') == 1
    titles = ["document accuracy", "Each field", "items (whole)", "Read it.", "3.png"]
    assert sorted(titles, key=html.index) == titles


def test_a_shared_prompt_is_shown_once_and_whole():
    prompt = "Say which. " * 100
    rows = [replace(answer(n, "a", "a"), question=prompt if n else "Another?") for n in range(3)]
    html = page_of(Label(("a",), "a"), rows)
    assert html.count(prompt) == html.count("Another?") == 1
    assert html.count("Say which.") == 100


def test_every_task_with_classes_filters_by_those_expected_or_given():
    rows = [answer(0, "cat", "dog"), answer(1, "cat", "cat"), answer(2, "dog", "dog")]
    for kind in (Label, Multilabel):
        assert left_by_filter(page_of(kind(("cat", "dog"), "cat"), rows), "dog") == ["0.png", "2.png"]

    def with_boxes(row):
        expected, given = (
            Box.from_numbers(one, [0, 0, 0.5, 0.5], "xyxy") for one in (row.expected, row.answer)
        )
        text = STYLES["plain"].write([given], (100, 100))
        return replace(row, answer=text, scene=Scene((100, 100), (100, 100), [expected]))

    html = page_of(Detection(("cat", "dog"), "[]"), list(map(with_boxes, rows)))
    assert left_by_filter(html, "dog") == ["0.png", "2.png"]


def test_a_field_that_is_seldom_wrong_still_gets_cards():
    rows = [answer(n, RECEIPT, RECEIPT | {"shop": "?", "items": []}) for n in range(60)]
    rows += [answer(n, RECEIPT, RECEIPT | {"total": 6}) for n in range(60, 65)]
    shown = cards.of_assessment(Assessment(JSON, {"base": rows}))
    assert [card.row.index for card in shown] == [*range(48), 60, 61, 62]


def test_markup_in_a_field_a_value_or_a_file_name_stays_text(tmp_path):
    markup = '"></style><script>alert(1)</script>'
    row = replace(answer(0, {markup: [{markup: markup}]}, {markup: [{markup: 1}]}), images=[markup])
    (path := tmp_path / "page.html").write_text(page_of(JSON, [row]))
    page = Page(path)
    assert f"{markup}.{markup}" in page.text
    assert "script" not in page.tags
    assert not any("alert" in (value or "") for _, value in page.attributes)


def test_a_run_and_eval_name_the_file_and_the_wrong_fields(train, capsys):
    picture().save("0.png")
    data = write_jsonl(Path("rows.jsonl"), [{"image": "0.png", "question": "?", "answer": json.dumps([TEA])}])
    train(dataset=data, validation_dataset=data, steps=1, score_rows=0, max_new_tokens=2)
    scores = succeed("eval", adapter_path="run", dataset=data, max_new_tokens=2)
    assert (scores["document_accuracy"], scores["constant"]["item_recall"]) == (0, 1)
    assert "Line items in any order" in capsys.readouterr().err
    (line,) = read_jsonl("run/eval/predictions.jsonl")
    assert (line["images"], line["wrong_fields"]) == (["0.png"], ["items.name", "items.price"])
    for path in ("run/report.html", "run/eval/report.html"):
        html = Path(path).read_text()
        assert left_by_filter(html, "items.price") == ["0.png"]
        assert html.rindex("<h2>") < html.index("<img")
