import gzip
import json
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import Image

from tests.helpers import dump, picture


def make(*names):
    """Photos, and for a name with `=` a file with that text."""
    for number, (name, _, text) in enumerate(name.partition("=") for name in names):
        (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text) if text else picture(number, (8, 8)).save(path)
    return "set"


def learned(dataset, **options):
    rows, warnings, problems = dump(dataset, **{"prompt": "What?"} | options)
    assert problems == []
    return [f"{row['split']} {row['learned'][0]}" for row in rows], warnings


def classes(*parents):
    return [f"{parent}/{name}/1.jpg" for parent in parents for name in ("cat", "dog")]


ONE, TWO = ["train cat", "train dog"], ["train cat", "train dog", "validation cat", "validation dog"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (classes("PetImages"), ONE),
        (classes("archive/data/Pets"), ONE),
        (classes("training_set/training_set", "val_set/val_set"), TWO),
        (classes("pets/seg_train", "pets/seg_val"), TWO),
        (classes("TrainImages", "holdout"), TWO),
        (["bus/1.jpg", "train/1.jpg"], ["train bus", "train train"]),
        (["test_tube/1.jpg", "train_station/1.jpg"], ["train test_tube", "train train_station"]),
        (
            [f"{name}/1.{end}" for name in ("bus", "car", "train") for end in ("jpg", f"txt=a {name}")],
            ["train a bus", "train a car", "train a train"],
        ),
        (
            [f"{name}/1.{end}" for name in ("train", "val") for end in ("jpg", "txt=a")],
            ["train a", "validation a"],
        ),
    ],
)
def test_folders(names, expected):
    assert learned(make(*names)) == (expected, [])


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["cats/1.jpg", "cats/2.jpg"], "one class 'cats'"),
        (classes("indoors", "outdoors"), "'subfolder'"),
        ([*classes("train", "test"), "unsorted/1.jpg"], "not named as a split"),
        ([*classes("pets"), "pets/licence.pdf=%PDF-", "pets/notes.xlsx=PK"], "2 files of no known use"),
    ],
)
def test_a_doubtful_folder_gets_a_warning(names, words):
    (warning,) = learned(make(*names))[1]
    assert words in warning


@pytest.mark.parametrize(
    ("names", "boxes"),
    [
        (["VOC/JPEGImages/1.jpg", "VOC/Annotations/1.xml=<annotation/>"], 0),
        (["images/train/1.jpg", "labels/train/1.txt=0 0.5 0.5 0.2 0.2"], 1),
        (["train/1.jpg", "train/1.txt=0 0.5 0.5 0.2 0.2\n", "valid/1.jpg"], 1),
    ],
)
def test_a_detection_set_is_not_read_as_classes(names, boxes):
    (row,), _, problems = dump(make(*names), prompt="What?")
    assert (row["learned"][0].count('"box"'), problems) == (boxes, [])


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (
            ["train2017/1.jpg", 'annotations/instances_train2017.json={"images": [{}], "annotations": []}'],
            "COCO",
        ),
        (["train/1.jpg", 'train/_annotations.coco.json={"images": [{}], "annotations": []}'], "COCO"),
        (["images/1.jpg", "masks/1.png"], "segmentation"),
    ],
)
def test_masks_and_broken_annotations_are_refused_by_name(names, kind):
    rows, _, (problem,) = dump(make(*names), prompt="What?")
    assert (rows, kind in problem) == ([], True), problem


def test_gzip_and_code_pages():
    Path("a.csv.gz").write_bytes(gzip.compress("label\ncafé €\n".encode("cp1252")))
    assert "--encoding" in dump("a.csv.gz", prompt="What?")[2][0]
    assert learned("a.csv.gz", encoding="cp1252") == (["train café €"], [])
    assert "not known" in dump("a.csv.gz", encoding="klingon")[2][0]
    Path("set").mkdir()
    for split in ("train", "val"):
        Path(f"set/{split}.jsonl.gz").write_bytes(gzip.compress(json.dumps({"label": split}).encode()))
    assert learned("set") == (["train train", "validation val"], [])


def test_a_workbook_reads_as_excel_shows_it():
    book = openpyxl.Workbook()
    cells = [(7, "000"), (1.5, "0.00"), (0.25, "0%"), (3.0, "General"), (datetime(2026, 1, 2), "yyyy-mm-dd")]
    for row in (["My rows"], [], ["Question", "Answer"]):
        book.active.append(row)
    for value, style in [*cells, ("#N/A", "General")]:
        book.active.append(["Q", value])
        book.active.cell(book.active.max_row, 2).number_format = style
    book.create_sheet("More", 0).append(["x"])
    book.save("a.xlsx")
    rows, (warning,), (problem,) = dump("a.xlsx")
    assert [row["learned"][0] for row in rows] == ["007", "1.50", "25%", "3", "2026-01-02"]
    assert ("'More'" in warning, problem.startswith("row 6: the column 'Answer' shows #N/A")) == (True, True)


def test_pdf_pages_are_images(monkeypatch):
    first, second = (Image.new("RGB", (30, 40), colour) for colour in ("red", "blue"))
    first.save("a.pdf", save_all=True, append_images=[second])
    Path("cut.pdf").write_bytes(b"%PDF-1.4")
    ways = [
        {"pdf": "a.pdf"},
        {"image": "a.pdf#page=2"},
        {"file": "a.pdf", "page": 2},
        {"pdf": "a.pdf", "page": 0},
        {"pdf": "cut.pdf"},
    ]
    given = [way | {"question": "Q", "answer": "A"} for way in ways]
    rows, warnings, (no_page, damaged) = dump(given, preview="seen")
    assert [row["images"] for row in rows] == [["a.pdf#page=1", "a.pdf#page=2"], *[["a.pdf#page=2"]] * 2]
    assert (warnings, "from 1 to 2" in no_page, "cannot be read" in damaged) == ([], True, True)
    page = np.asarray(Image.open("seen/2-1.png"))
    assert (page.shape, page[40, 30].argmax()) == ((80, 60, 3), 2)
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    assert "pip install 'mlx-stable[pdf] @ git+URL'" in dump(given[:1])[2][0]


def test_a_caption_that_the_given_encoding_cannot_decode_is_named():
    Path("photos").mkdir()
    picture().save("photos/a.png")
    Path("photos/a.txt").write_text("A cat")
    assert "a.txt cannot be decoded" in dump("photos", encoding="utf-16")[2][0]
