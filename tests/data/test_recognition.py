"""Labels and text for whole photos, and the rule that class folders are the last resort."""

import json
from pathlib import Path

import pytest

import mlx_stable
from mlx_stable import check
from tests.data.exports import (
    BOX_EXPORTS,
    CVAT_BOX,
    PHOTO,
    SIGN,
    Checked,
    coco,
    csv_cell,
    cvat,
    labelme,
    task,
    voc,
    write,
)
from tests.helpers import read_jsonl, succeed

TWO = {"sign.png": PHOTO, "1.png": PHOTO}
CLASSES = {"cat/1.png": PHOTO, "dog/2.png": PHOTO}


def labelled(tool, first, second):
    """The files in which `tool` gives the two photos these lists of labels."""
    both = {"sign": first, "1": second}
    short = {name: {"choices": own} if own[1:] else own[0] for name, own in both.items()}
    cells = {name: csv_cell(own) if isinstance(own, dict) else own for name, own in short.items()}
    names = ["red", "round", "wide"]
    return {
        "Label Studio": {"a.json": [task(f"{n}.png", kind={"choices": own}) for n, own in both.items()]},
        "Label Studio, short": {
            "a.json": [
                {"image": f"{n}.png", "kind": own, "annotator": 1, "annotation_id": 1}
                for n, own in short.items()
            ]
        },
        "Label Studio, CSV": {
            "a.csv": "annotation_id,annotator,kind,image\n"
            + "".join(f"1,1,{own},{n}.png\n" for n, own in cells.items())
        },
        "CVAT": {"a.xml": cvat(*("".join(f'<tag label="{one}"/>' for one in own) for own in both.values()))},
        "LabelMe": {
            f"{n}.json": labelme(flags={one: one in own for one in names}) for n, own in both.items()
        },
        "Create ML": {"a.json": [{"image": f"{n}.png", "annotations": own} for n, own in both.items()]},
        "columns": {
            "a.csv": "filename, red, round, wide\n"
            + "".join(
                f"{n}.png, {', '.join(str(int(one in own)) for one in names)}\n" for n, own in both.items()
            )
        },
    }[tool]


@pytest.mark.parametrize(
    "tool",
    ["Label Studio", "Label Studio, short", "Label Studio, CSV", "CVAT", "LabelMe", "Create ML", "columns"],
)
def test_a_photos_labels(tool):
    found = Checked(write(TWO | labelled(tool, ["red"], ["round"])), prompt="What?")
    assert (dict(zip(found.images, found.learned, strict=True)), found.warnings) == (
        {"sign.png": "red", "1.png": "round"},
        "",
    )
    found = Checked(write(TWO | labelled(tool, ["wide", "red"], ["round"])), prompt="What?")
    assert (sorted(found.learned), found.result["task"]) == (["red, wide", "round"], "multilabel")


def test_every_split_has_sets_of_labels_if_one_has():
    header = "filename, Unlabeled, text, wide\n"
    files = {"train/_classes.csv": header + "1.png, 0, 1, 1", "valid/_classes.csv": header + "1.png, 1, 0, 0"}
    found = Checked(write(files | {"train/1.png": PHOTO, "valid/1.png": PHOTO}), prompt="What?")
    assert (found.learned, found.splits) == (["text, wide", "none"], ["train", "validation"])


def test_a_class_column_holds_only_0_or_1():
    text = "image,a,b\nsign.png,1,0\n1.png,0,1\n2.png,0,7"
    assert "'b' holds '7'" in Checked(write(TWO | {"a.csv": text}), prompt="What?").problems
    assert Checked("set", prompt="What?", answer_column="a").learned == ["1", "0"]


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": [task(words={"text": ['Say "STOP", now']})]},
        {"a.xml": cvat('<tag label="text"><attribute name="words">Say "STOP", now</attribute></tag>')},
        {"sign.json": labelme(description='Say "STOP", now')},
        {"a.json": coco("sign.png", caption='Say "STOP", now')},
        {"labels.txt": 'images/sign.png\tSay "STOP", now\n'},
        {"labels.txt": 'sign Say "STOP", now\n'},
        {"gt.txt": 'sign.png, "Say \\"STOP\\", now"\n'},
        {"captions.txt": 'image,caption\nsign.png,"Say ""STOP"", now"\n'},
        {
            "captions.txt": 'My signs\r\nimage;caption\r\n;\r\nsign.png;"Say ""STOP"", now"\r\n'.encode(
                "utf-16"
            )
        },
        {"labels.csv": 'sign.png,"Say ""STOP"", now"\n'},
        {"labels.csv": 'sign.png;"Say ""STOP"", now";\n;;\n'},
        {"captions.txt": 'Caption\tImage\nSay "STOP", now\tsign.png\n'},
        {"texts/sign.txt": 'Say "STOP", now\n'},
        {"images/sign.gt.txt": 'Say "STOP", now\n'},
        {"images/sign.json": {"caption": 'Say "STOP", now'}},
    ],
)
def test_a_photos_text(files):
    found = Checked(write({"images/sign.png": PHOTO} | files), prompt="What?")
    assert (found.learned, found.images[0].endswith("sign.png"), found.problems) == (
        ['Say "STOP", now'],
        True,
        "",
    )


def test_a_list_with_a_third_cell_needs_column_names():
    found = Checked(write(TWO | {"a.txt": "sign.png\tSTOP\tblurred\n1.png\tGO"}))
    assert (found.learned, "names each column" in found.problems) == (["GO"], True)


def test_a_list_is_recognised_when_only_its_last_photo_is_at_hand():
    lines = "".join(f"{n}.png\t{'word ' * 40}\n" for n in range(100))
    found = Checked(write({"scans/sign.png": PHOTO, "a.txt": lines + "sign.png\tSTOP"}))
    assert (found.learned, found.problems.count("is missing")) == (["STOP"], 100)


def test_flickr8k_has_several_captions_and_lists_of_splits():
    captions = "sign.png#0\tA sign.\nsign.png#1\tA bar.\n1.png#0\tA one.\n"
    files = {"Flickr8k.token.txt": captions, "Flickr8k.lemma.token.txt": captions.lower()}
    files |= {"Flickr_8k.trainImages.txt": "sign.png", "Flickr_8k.devImages.txt": "1.png"}
    found = Checked(write({f"text/{n}": v for n, v in files.items()} | {f"Dataset/{n}": PHOTO for n in TWO}))
    assert (found.learned, found.splits) == (["A sign.", "A one."], ["train", "validation"])
    assert found.rows[0]["also_accepted"] == ["A bar."]


@pytest.mark.parametrize("place", ["key/sign.json", "img/sign.json", "img/sign.png.json"])
def test_a_json_file_of_the_same_name_is_the_answer(place):
    text = '{"word": "STOP", "price": 1.50}'
    assert Checked(write({"img/sign.png": PHOTO, place: text}), prompt="What?").learned == [text]
    assert "no .json file" in Checked(write({"img/2.png": PHOTO}), prompt="What?").problems


def test_several_fields_are_learned_as_json_and_boxes_come_before_them():
    one = task(colour={"choices": ["red"]}, words={"text": ["STOP"]})
    found = Checked(
        write({"sign.png": PHOTO, "a.json": [one | {"data": one["data"] | {"label": "old"}}]}), prompt="What?"
    )
    assert (json.loads(found.learned[0]), "'data_label' is not used" in found.warnings) == (
        {"colour": "red", "words": "STOP"},
        True,
    )
    assert Checked("set", prompt="What?", answer_column="words").learned == ["STOP"]
    write({"sign.png": PHOTO, "a.xml": cvat(CVAT_BOX + '<tag label="day"/>')}, "both")
    assert (Checked("both").boxes, "and not 'tags'" in Checked("both").warnings) == ([SIGN], True)
    assert Checked("both", prompt="What?", task="label").learned == ["day"]


@pytest.mark.parametrize(
    ("table", "text", "photo"),
    [
        ("train.csv", "image_id,label\nsign,stop", "images/sign.png"),
        ("train.csv", "id,label\n007,stop", "train_images/007.jpg"),
        ("train.csv", "image_name,label\nsign.png,stop", "train/sign.png"),
        ("train.jsonl", '{"image": "a.b", "label": "stop"}', "a.b.png"),
        ("annotations/labels.csv", "image,label\nimages/sign.png,stop", "images/sign.png"),
    ],
)
def test_a_table_may_name_its_photos_by_id(table, text, photo):
    write({table: text, photo: PHOTO})
    for dataset in ("set", f"set/{table}"):
        found = Checked(dataset, prompt="What?")
        assert (found.images, found.learned, found.warnings) == ([photo], ["stop"], "")


def test_the_id_of_a_row_with_its_own_question_is_no_photo():
    assert Checked(write({"train.csv": "id,question,answer\n1,Q,A", "1.png": PHOTO})).images == []


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"images/1.png": PHOTO}, "'images' would be its only classes"),
        ({"train/images/1.png": PHOTO, "val/images/1.png": PHOTO}, "'images' would be its only classes"),
        ({"JPEGImages/1.png": PHOTO, "SegmentationClass/1.png": PHOTO}, "segmentation"),
        (CLASSES | {"cat/1.xml": "<shapes/>"}, "1.xml seems to hold annotations"),
        ({f"photos/{n}": PHOTO for n in CLASSES} | {"meta/a.xml": '<a file="1.png"/>'}, "--task label"),
        (CLASSES | {"via.json": {"1.png9": {"regions": [{"shape_attributes": {}}]}}}, "VGG Image Annotator"),
        ({"img/1.png": PHOTO, "ann/1.png.json": {"objects": [{"classTitle": "a"}]}}, "Supervisely"),
        ({"image_2/1.png": PHOTO, "label_2/1.txt": "Car" + " 1.5" * 14}, "KITTI"),
        ({"1.png": PHOTO, "1.txt": "1,1,9,1,9,9,1,9,STOP"}, "ICDAR"),
        ({"1.png": PHOTO, "1.txt": "0 20 30 80 50"}, "boxes in pixels"),
        ({"images/1.png": PHOTO, "list.txt": "1.png 20,30,80,50,0"}, "a list of boxes"),
        ({"1.png": PHOTO, "a.xml": "<annotations><version/><track/></annotations>"}, "CVAT for images"),
        ({"1.png": PHOTO, "a.json": [task("1.png") | {"annotations": []}]}, "looks like Label Studio"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(files, words):
    found = Checked(write(files), prompt="What?")
    assert (found.status, words in found.error) == (2, True), found.error


@pytest.mark.parametrize(
    "files",
    [
        {"cat/1.xml": voc(), "dog/2.xml": voc()},
        {"cat/1.xml": "<shapes/>"},
        {"cat/1.json": {"taken": "today"}, "dog/2.json": {"taken": "today"}},
        {"annotations.json": coco(*CLASSES)},
    ],
)
def test_class_folders_beside_annotations_need_task_label(files):
    found = Checked(write(CLASSES | files), prompt="What?")
    assert "cat" not in found.learned and "--task label" in found.warnings + found.error
    assert Checked("set", prompt="What?", task="label").learned == ["cat", "dog"]


@pytest.mark.parametrize(
    "files",
    [
        {"labels.txt": "cat\ndog"},
        {"list.txt": "cat/1.png 0\ndog/2.png 1"},
        {"README.txt": "cat/1.png is blurred."},
    ],
)
def test_notes_do_not_stop_class_folders(files):
    found = Checked(write(CLASSES | files), prompt="What?")
    assert (found.learned, found.result["layout"]) == (["cat", "dog"], "class folders")


def test_one_caption_of_numbers_does_not_make_a_folder_yolo():
    captions = {"0.txt": "1 0 1 0 1", "1.txt": "one", "2.txt": "two"}
    found = Checked(write(captions | {f"{n}.png": PHOTO for n in range(3)}))
    assert found.learned == list(captions.values())


def test_check_says_what_it_read_and_no_problems_only_without_a_warning(capsys):
    Path("rows.csv").write_text("question,Reply,notes\nQ,A,x")
    arguments = ["--dataset", "rows.csv", "--answer-column", "reply"]
    assert check.main([*arguments, "--ignore-columns", "notes"]) == 0
    said = capsys.readouterr().out
    assert "Read as: a table\nAnswers from: the column 'Reply'" in said and "No problems" in said
    assert (check.main(arguments), "No problems" in capsys.readouterr().out) == (0, False)


def test_scoring_and_predicting_read_a_table_as_training_did(train):
    write({"sign.png": PHOTO} | BOX_EXPORTS["a table of boxes"])
    train(dataset="set", prompt="What?", answer_column="class", steps=1)
    succeed("predict", "set/_annotations.csv", adapter_path="run", output_path="out.jsonl", max_new_tokens=2)
    assert read_jsonl("out.jsonl")[0]["xmin"] == "20"
    assert succeed("eval", adapter_path="run", dataset="set", max_new_tokens=2)["task"] != "detection"


def test_a_label_adapter_is_scored_on_class_folders_that_also_have_json_files(train):
    folder = write(CLASSES | {"cat/1.json": '{"taken": 2020}', "dog/2.json": '{"taken": 2021}'})
    train(dataset=folder, prompt="What?", task="label", steps=1)
    assert mlx_stable.evaluate(adapter_path="run", dataset=folder, max_new_tokens=1)["task"] == "label"
