import base64
import io
from pathlib import Path

import pytest

from tests.data.exports import (
    BOX_EXPORTS,
    CVAT_BOX,
    PHOTO,
    REGION,
    SIGN,
    SIZE,
    Checked,
    coco,
    cvat,
    labelme,
    task,
    voc,
    write,
)
from tests.helpers import picture

ONE = {"sign.png": PHOTO}


@pytest.mark.parametrize("name", BOX_EXPORTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_tool_gives_the_signs_box_however_its_text_is_saved(name, encoding):
    write(ONE | BOX_EXPORTS[name])
    for path in (Path("set", file) for file in BOX_EXPORTS[name] if encoding != "utf-8"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    found = Checked("set")
    assert (found.boxes, found.images, found.problems) == ([SIGN], ["sign.png"], "")
    assert (found.result["layout"], found.result["task"]) == (name.partition(",")[0], "detection")
    assert next(iter(BOX_EXPORTS[name])) in found.result["answers_from"]


@pytest.mark.parametrize(
    "name", ["CVAT", "Create ML", "Label Studio", "Label Studio, CSV", "a table of boxes"]
)
def test_an_export_can_be_named_itself_with_its_photos_below_it_or_elsewhere(name):
    file = Path(write({"photos/day/sign.png": PHOTO} | BOX_EXPORTS[name]), *BOX_EXPORTS[name])
    assert (Checked(file).boxes, Checked(file).images) == ([SIGN], ["photos/day/sign.png"])
    Path("set/photos").rename("elsewhere")
    assert "is missing" in Checked(file).problems
    assert Checked(file, image_root="elsewhere").images == ["day/sign.png"]


def test_the_prefix_is_the_question_and_other_suffixes_are_text():
    assert (
        "<image>detect stop\n"
        in Checked(write(ONE | BOX_EXPORTS["prefix and suffix rows"])).rows[0]["prompt"]
    )
    found = Checked(
        write(ONE | {"a.jsonl": {"image": "sign.png", "prefix": "ocr", "suffix": "STOP"}}, "text")
    )
    assert (found.learned, "<image>ocr\n" in found.rows[0]["prompt"]) == (["STOP"], True)


TALL = {"category_id": 1, "bbox": [40, 10, 20, 60]}
ROBNDBOX = "<robndbox><cx>50</cx><cy>40</cy><w>20</w><h>60</h><angle>1.5708</angle></robndbox>"


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": coco("sign.png", **TALL, attributes={"rotation": 90.0})},
        {"a.json": coco("sign.png", **TALL, rotation=-90)},
        {"a.xml": cvat('<box label="stop" xtl="40" ytl="10" xbr="60" ybr="70" rotation="90"/>')},
        {"a.json": [task(label=REGION | {"x": 80, "y": 37.5, "width": 20, "height": 75, "rotation": 90})]},
        {"sign.xml": voc(ROBNDBOX)},
        {"sign.txt": "50 30 80 40 50 50 20 40 stop 0"},
        {"sign.txt": "0 0.5 0.375 0.8 0.5 0.5 0.625 0.2 0.5", "classes.txt": "stop"},
        {"a.csv": "image,label,xmin,ymin,xmax,ymax,rotation\nsign.png,stop,40,10,60,70,90"},
    ],
)
def test_a_rotated_box_becomes_the_box_around_it(files):
    found = Checked(write(ONE | files))
    assert (found.boxes, "a rotated box" in found.warnings) == ([SIGN], True)


def test_a_rotated_box_is_cut_to_the_frame_unless_it_lies_outside():
    files = {
        "sign.txt": "-20 40 30 10 80 40 30 95 stop 0",
        "2.png": PHOTO,
        "2.txt": "200 0 220 0 220 9 200 9 stop 0",
    }
    found = Checked(write(ONE | files))
    assert (found.boxes, "out of the frame" in found.problems) == ([[("stop", 0, 10, 80, 80)]], True)


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": cvat('<polygon label="stop" points="20,30;80,35;50,50"/><points label="x" points="1,1"/>')},
        {"a.xml": cvat('<ellipse label="stop" cx="50" cy="40" rx="10" ry="30" rotation="90"/>')},
        {"a.xml": cvat('<mask label="stop" rle="0" left="20" top="30" width="60" height="20"/>')},
        {"sign.json": labelme(("polygon", [[20, 30], [80, 35], [50, 50]]), ("point", [[1, 1]]))},
        {"a.json": [task(label={"points": [[20, 37.5], [80, 40], [50, 62.5]], "polygonlabels": ["stop"]})]},
        {"a.json": coco("sign.png", category_id=1, bbox=[], segmentation=[[20, 30, 80, 35, 50, 50]])},
    ],
)
def test_an_outline_becomes_the_box_around_it(files):
    found = Checked(write(ONE | files))
    assert (found.boxes, "an outline" in found.warnings) == ([SIGN], True)


@pytest.mark.parametrize(
    "line",
    [
        "0 0.5 0.5 0.6 0.25 0.3 0.4 2 0.7 0.6 2",
        "0 0.5 0.5 0.6 0.25 0.3 0.4 2.000000 0 0 0 0.7 0.6 1.000000",
        "0 0.5 0.5 0.6 0.25 0.91",
        "0 0.5 0.5 0.6 0.25 0.91 17",
        "0 0.5 0.5 0.6 0.25 0.91 1",
        "0.000000 5.0e-01 .5 6E-1 2.5e-01",
        "0 0,5 0,5 0,6 0,25",
        "0 0.2 0.375 0.8 0.4 0.5 0.625",
        "0 0.2 0.375 0.8 0.375 0.8 0.625 0.2 0.625 0.91",
    ],
)
def test_yolo_lines(line):
    assert Checked(write(ONE | {"sign.txt": line, "classes.txt": "stop"})).boxes == [SIGN]


def test_yolo_is_recognised_when_few_photos_have_a_box():
    files = {f"images/{n:02}.png": PHOTO for n in range(45)} | {f"labels/{n:02}.txt": "" for n in range(45)}
    files |= {"labels/01.txt": "1.000000 0.5 0.5 0.6 0.25", "classes.txt": "go\nstop", "vis/01.png": PHOTO}
    assert Checked(write(files)).boxes == [[], SIGN, *[[]] * 43]


def test_voc_objects_may_be_wrapped_and_a_difficult_one_is_not_learned(smol):
    assert Checked(write(ONE | {"sign.xml": voc(wrapper=("<objects>", "</objects>"))})).boxes == [SIGN]
    found = Checked(write({"sign.xml": voc("<difficult>1</difficult>")}), model_path=smol.path)
    assert ("stop" in found.learned[0], "difficult" in found.warnings) == (False, True)


@pytest.mark.parametrize("drawn", ["AnnotationsVisualization", "SegmentationClass"])
def test_a_copy_with_the_answer_drawn_on_it_is_never_the_photo(drawn):
    write({f"{drawn}/sign.png": PHOTO, "JPEGImages/sign.png": PHOTO, "Annotations/sign.xml": voc()})
    assert Checked("set").images == ["JPEGImages/sign.png"]
    Path("set/JPEGImages/sign.png").unlink()
    assert "is missing" in Checked("set").problems


@pytest.mark.parametrize(
    "files",
    [
        {"gone.xml": voc(), "sign.xml": voc(), "sign.png": PHOTO},
        {"val/sign.xml": voc(), "train/sign.xml": voc(), "train/sign.png": PHOTO},
        {"b/sign.xml": voc(), "a/sign.xml": voc(), "a/sign.png": PHOTO},
        {"a.json": coco("day/sign.png", "night/sign.png"), "images/day/sign.png": PHOTO},
        {"train/a.json": coco("sign.png"), "val/a.json": coco("sign.png"), "train/sign.png": PHOTO},
    ],
)
def test_the_boxes_of_a_photo_that_is_gone_land_on_no_other(files):
    found = Checked(write(files))
    assert (found.boxes, found.problems.count("is missing")) == ([SIGN], 1)


def test_a_name_that_fits_two_photos_is_a_problem():
    found = Checked(write({"a/sign.png": PHOTO, "b/sign.png": PHOTO} | BOX_EXPORTS["CVAT"]))
    assert (found.rows, "could be set/a/sign.png or set/b/sign.png" in found.problems) == ([], True)


def test_a_coco_category_id_that_is_used_twice_is_a_problem():
    document = coco("sign.png")
    document["categories"].append({"id": 1, "name": "go"})
    assert "the id 1 to 'go' and 'stop'" in Checked(write(ONE | {"a.json": document})).problems


def test_coco_with_photos_in_subfolders():
    names = ["day/sign.png", "night/sign.png"]
    found = Checked(
        write({f"images/{n}": PHOTO for n in names} | {"annotations/instances_train.json": coco(*names)})
    )
    assert (found.boxes, found.images) == ([SIGN, SIGN], [f"images/{name}" for name in names])


def test_a_full_coco_folder_gives_its_boxes_or_its_captions():
    for split in ("train2017", "val2017"):
        captions = coco("1.png", caption="A red sign.")
        captions["annotations"].append({"image_id": 0, "caption": "A red bar."})
        kinds = {"instances": coco("1.png"), "person_keypoints": coco("1.png"), "captions": captions}
        write(
            {f"annotations/{kind}_{split}.json": one for kind, one in kinds.items()}
            | {f"{split}/1.png": PHOTO}
        )
    found = Checked("set")
    assert (found.boxes, found.images) == ([SIGN, SIGN], ["train2017/1.png", "val2017/1.png"])
    assert (found.splits, "left out captions_train2017.json" in found.warnings) == (
        ["train", "validation"],
        True,
    )
    assert Checked("set", task="text").learned == ["A red sign."] * 2
    (row,) = Checked("set/annotations/captions_val2017.json").rows
    assert (row["images"], row["learned"], row["also_accepted"]) == (
        ["val2017/1.png"],
        ["A red sign."],
        ["A red bar."],
    )


def test_cvats_subsets_are_splits():
    files = {
        "a.xml": cvat(CVAT_BOX, attributes='subset="Train"'),
        "b.xml": cvat(CVAT_BOX, attributes='subset="Validation"'),
    }
    found = Checked(write(files | {"images/Train/sign.png": PHOTO, "images/Validation/sign.png": PHOTO}))
    assert (found.splits, found.images[1]) == (["train", "validation"], "images/Validation/sign.png")


def test_labelme_falls_back_on_the_photo_inside_and_names_a_damaged_file():
    picture(0, SIZE).save(buffer := io.BytesIO(), "PNG")
    document = labelme(
        ("rectangle", [[20, 30], [80, 50]]), imageData=base64.b64encode(buffer.getvalue()).decode()
    )
    assert Checked(write({"sign.json": document})).boxes == [SIGN]
    assert "in 2.json, the JSON is not valid" in Checked(write({"2.png": PHOTO, "2.json": "{"})).problems


def test_label_studio_learns_only_finished_annotations():
    done, skipped, predicted = (
        task(f"s3://bucket/{name}.png", label=REGION) for name in ("my_sign", "2", "3")
    )
    done["annotations"] = [done["annotations"][0] | {"ground_truth": True}, {"id": 2, "result": []}]
    skipped["annotations"][0]["was_cancelled"] = True
    predicted |= {"annotations": [], "predictions": predicted["annotations"]}
    found = Checked(
        write({"my sign.png": PHOTO, "2.png": PHOTO, "3.png": PHOTO, "a.json": [done, skipped, predicted]})
    )
    assert (found.boxes, found.images) == ([SIGN], ["my sign.png"])
    assert "several annotations" in found.warnings and "nobody has annotated" in found.warnings


def test_a_damaged_cell_of_regions_is_not_a_photo_with_no_object():
    text = BOX_EXPORTS["Label Studio, CSV"]["export.csv"] + "2,1,2,2.png,[{,1\n"
    found = Checked(write(ONE | {"2.png": PHOTO, "a.csv": text}))
    assert (found.boxes, "not a list of regions" in found.problems) == ([SIGN], True)


def test_label_studio_joins_a_regions_results():
    place = {key: REGION[key] for key in ("x", "y", "width", "height")}
    one = task(box=place, label=place | {"labels": ["stop"]}, words=place | {"text": ["STOP"]})
    found = Checked(write(ONE | {"a.json": [one]}))
    assert (found.boxes, "attributes or text" in found.warnings) == ([SIGN], True)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Image;Label;X_Min;Y_Min;X_Max;Y_Max\nsign.png;stop;20,0;30;80;50,00", {}),
        ("ImageID,LabelName,XMin,XMax,YMin,YMax\nsign,stop,0.2,0.8,0.375,0.625", {}),
        ("image,class,x_center,y_center,w,h\nsign.png,stop,50,40,60,20", {}),
        ("image,class,x,y,width,height\nsign.png,stop,20,30,60,20", {}),
        ('image_id,class,bbox\nsign,stop,"[20, 30, 80, 50]"', {"box_format": "xyxy"}),
    ],
)
def test_tables_of_boxes(text, options):
    assert Checked(write(ONE | {"train.csv": text}), **options).boxes == [SIGN]


def test_a_tables_boxes_are_gathered_by_photo_and_a_bad_one_names_its_row():
    lines = [
        "sign.png,stop,20,30,80,50",
        "2.png,,,,,",
        "3.png,go,1,1,9,9",
        "sign.png,go,1,2,9,9",
        "3.png,go,1,x,9,9",
    ]
    write(ONE | {"2.png": PHOTO, "3.png": PHOTO, "a.csv": "\n".join(["image,label,x1,y1,x2,y2", *lines])})
    found = Checked("set")
    assert found.boxes == [[*SIGN, ("go", 1, 2, 9, 9)], []]
    assert [(one["file"], one["row"]) for one in found.result["problems"]] == [("set/a.csv", 5)]
    assert Checked("set", answer_column="label").learned == ["stop", "go", "go", "go"]
