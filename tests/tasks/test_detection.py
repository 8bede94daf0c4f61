import json
from datetime import date
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mlx_stable.core.config import Options
from mlx_stable.data.boxes import Box
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing.answer_key import unanswered
from mlx_stable.processing.validate import validate
from mlx_stable.tasks import box_matching
from mlx_stable.tasks.base import Answer, Scene
from mlx_stable.tasks.box_styles import STYLES
from mlx_stable.tasks.detection import Detection
from tests.helpers import assert_close, command, dump, picture, read_jsonl, succeed
from tests.tasks import box_data
from tests.tasks.box_data import BOXES, HEIGHT, WIDTH, WRITERS


def checked(dataset, model=None, **options):
    options = Options(dataset=dataset, model_path=model, **options)
    return validate(options, model and ModelFolder.from_options(options), date.today(), "check")


def assert_same_boxes(found, tolerance):
    assert [box.label for box in found] == [label for label, *_ in BOXES]
    assert_close([box.scaled(HEIGHT, WIDTH).corners for box in found], [box[1:] for box in BOXES], tolerance)


@pytest.mark.parametrize("frame", ["upright", "stored"])
@pytest.mark.parametrize("kind", WRITERS)
def test_boxes_go_from_each_format_to_each_style_and_back_under_every_rotation(kind, frame):
    for orientation in range(1, 9):
        folder = box_data.write(kind, str(orientation), {"train": [BOXES]}, orientation, frame)
        boxes = unanswered(checked(folder, box_frame=frame).splits["train"], 0).scene.boxes
        assert_same_boxes(boxes, 1e-6)
        for style in STYLES.values():
            step = WIDTH / (style.steps or 140)
            assert_same_boxes(style.parse(style.write(boxes, (84, 140)), (84, 140)), max(step, 1))


@pytest.mark.parametrize("kind", ["coco", "voc"])
def test_a_declared_size_shows_that_boxes_were_drawn_before_the_rotation(kind):
    data = checked(box_data.write(kind, "data", {"train": [BOXES]}, 6, "stored"))
    assert_same_boxes(unanswered(data.splits["train"], 0).scene.boxes, 1e-6)


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("idefics3", "red 0234\nblue 5498"),
        ("llava", "05 17 35 50 red"),
        ("qwen2_vl", "<|object_ref_start|>red<|object_ref_end|><|box_start|>(50,167),(350,500)<|box_end|>"),
        ("qwen2_5_vl", '[{"bbox_2d": ['),
        ("qwen3_vl", '[{"bbox_2d": [50, 167, 350, 500], "label": "red"}'),
        ("gemma3", '[{"box_2d": [167, 50, 500, 350], "label": "red"}'),
        ("paligemma", "<loc0171><loc0051><loc0512><loc0358> red ; "),
    ],
)
def test_each_family_learns_its_own_convention(models, family, written):
    data = checked(box_data.write("voc", "data", {"train": [BOXES]}, 6), models(family).path)
    split = data.splits["train"]
    row, tokens = unanswered(split, 0), split.tokenize(0)
    assert written in row.expected
    assert row.expected in split.tokenizer.decode(tokens.token_ids[tokens.supervised])
    assert row.scene.resized == tokens.images[0].plan.resizes[-1]
    step = WIDTH / (STYLES[split.box_style].steps or row.scene.resized[1])
    assert_same_boxes(data.task.boxes(Answer(answer=row.expected, scene=row.scene)), max(step, 1))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_folders_own_splits_are_kept_and_a_photo_with_no_object_is_a_row(kind):
    rows, _, problems = dump(box_data.write(kind, "data", {"train": [BOXES, []], "val": [BOXES[:1]]}))
    assert not problems
    assert [(row["split"], row["learned"][0].count("label")) for row in rows] == [
        ("train", 2),
        ("train", 0),
        ("validation", 1),
    ]
    assert "Find each blue, red." in rows[0]["prompt"]


def test_the_hubs_objects_column_gives_its_class_names():
    kinds = {"bbox": datasets.List(datasets.List(datasets.Value("float32")))}
    kinds["category"] = datasets.List(datasets.ClassLabel(names=["blue", "red"]))
    objects = {"bbox": [[a, b, c - a, d - b] for _, a, b, c, d in BOXES], "category": [1, 0]}
    dataset = datasets.Dataset.from_list(
        [{"image": picture(0, (WIDTH, HEIGHT)), "objects": objects}],
        datasets.Features({"image": datasets.Image(), "objects": kinds}),
    )
    assert_same_boxes(unanswered(checked(dataset).splits["train"], 0).scene.boxes, 1e-4)


def test_empty_and_out_of_frame_boxes_are_problems_that_name_their_file():
    folder = box_data.write("voc", "data", {"train": [BOXES] * 4})
    for number, (old, new) in enumerate([(">70<", ">10<"), (">190<", ">250<"), ("</annotation>", "")]):
        path = folder / f"train/{number}.xml"
        path.write_text(path.read_text().replace(old, new))
    rows, _, problems = dump(folder)
    assert len(rows) == 1
    for number, words in enumerate(["is empty", "out of the frame", "not valid"]):
        assert words in problems[number]
        assert f"train/{number}.xml" in problems[number]


def test_classes_keeps_only_those_boxes():
    folder = box_data.write("yolo", "data", {"train": [BOXES]})
    assert "blue" not in json.dumps(dump(folder, classes="red")[0])
    assert "Did you mean 'red'" in dump(folder, classes="redd")[2][0]


@pytest.mark.parametrize("spell", [float, str])
def test_a_coco_id_is_the_same_however_it_is_written(spell):
    folder = box_data.write("coco", "data", {"train": [BOXES]})
    document = json.loads((path := folder / "train/_annotations.coco.json").read_text())
    for entry in document["annotations"]:
        entry |= {key: spell(entry[key]) for key in ("image_id", "category_id")}
    path.write_text(json.dumps(document))
    assert_same_boxes(unanswered(checked(folder).splits["train"], 0).scene.boxes, 1e-6)


@pytest.mark.parametrize("classes", [None, "caf\u00e9", "cafe\u0301"])
def test_both_spellings_of_an_accent_are_one_class(classes):
    folder = box_data.write("voc", "data", {"train": [BOXES[:1]] * 2})
    for path, label in zip(sorted(folder.rglob("*.xml")), ["caf\u00e9", "cafe\u0301"], strict=True):
        path.write_text(path.read_text().replace("red", label), encoding="utf-8")
    rows = dump(folder, classes=classes)[0]
    assert [json.loads(row["learned"][0])[0]["label"] for row in rows] == ["caf\u00e9"] * 2
    assert "Find each caf\u00e9." in rows[0]["prompt"]


def test_pixels_in_a_text_answer_are_warned_of_when_the_photo_is_resized(smol):
    picture(0, (WIDTH, HEIGHT)).save("0.png")
    rows = [{"image": "0.png", "question": "Where?", "answer": "[10, 20, 70, 60]"}]
    assert "pixel coordinates" in dump(rows, model_path=smol.path)[1][0]


def test_boxes_that_the_grid_would_lose_are_warned_of(smol):
    folder = box_data.write("voc", "data", {"train": [[("red", 10, 20, 18, 28)]]})
    assert "Pass --box-style plain" in dump(folder, model_path=smol.path)[1][0]
    assert not dump(folder, model_path=smol.path, box_style="plain")[1]


def test_the_tasks_defaults_give_way_to_flags_and_last_through_a_resume(usual):
    def settled(*flags, **options):
        succeed("lora", *flags, **options)
        saved = json.loads(Path("run/run.json").read_text())["options"]
        return [saved[name] for name in ("learning_rate", "epochs", "freeze_image_tokens")]

    usual |= {"dataset": box_data.write("voc", "data", {"train": [BOXES]}), "learning_rate": None}
    assert settled(**usual) == settled(output_path="run", resume=True) == [1e-3, 8, True]
    assert settled("--no-freeze-image-tokens", **usual, steps=1, overwrite=True) == [1e-3, None, False]


def test_a_model_that_cannot_freeze_image_tokens_gets_the_other_defaults(models, train):
    data = box_data.write("voc", "data", {"train": [BOXES]})
    train(model_path=models("paligemma").path, dataset=data, box_style="coarse", learning_rate=None, steps=1)
    saved = json.loads(Path("run/run.json").read_text())["options"]
    assert (saved["learning_rate"], saved["freeze_image_tokens"]) == (1e-3, False)


def test_the_probe_times_the_run_that_the_tasks_defaults_make(smol):
    result = succeed("probe", model_path=smol.path, dataset=box_data.write("voc", "data", {"train": [BOXES]}))
    assert result["steps"] == 8 and result["stages"]["first_epoch"]["image_tokens"] > 0


def test_the_preview_draws_the_boxes(smol):
    succeed(
        "check", dataset=box_data.write("voc", "data", {"train": [BOXES]}), model_path=smol.path, preview="p"
    )
    (preview,) = Path("p").rglob("*.png")
    assert (np.array(Image.open(preview).convert("RGB")) == (10, 122, 58)).all(-1).any()


@pytest.mark.parametrize("seed", range(20))
def test_matching_is_that_of_pycocotools(seed):
    random = np.random.default_rng(seed)

    def boxes(count, crowds):
        corners = np.hstack([random.integers(0, 5, (count, 2)), random.integers(7, 14, (count, 2))]).tolist()
        return [Box(str(random.integers(2)), *own, bool(random.random() < crowds)) for own in corners]

    def as_coco(own):
        coco = COCO()
        coco.dataset = {"images": [{"id": 0}], "categories": [{"id": 0}, {"id": 1}]}
        coco.dataset["annotations"] = [
            {"id": n, "image_id": 0, "category_id": int(label), "bbox": [a, b, c - a, d - b]}
            | {"iscrowd": int(is_crowd), "area": (c - a) * (d - b), "score": 1 / n}
            for n, (label, a, b, c, d, is_crowd) in enumerate(own, 1)
        ]
        coco.createIndex()
        return coco

    found, expected = boxes(9, 0), boxes(7, 0.15)
    judge = COCOeval(as_coco(expected), as_coco(found), "bbox")
    judge.params.iouThrs, judge.params.areaRng = np.array([0.5]), [[0, 1e9]]
    judge.evaluate()
    theirs = {
        number: box_matching.CROWD if is_ignored else int(match) - 1
        for image in filter(None, judge.evalImgs)
        for number, match, is_ignored in zip(
            image["dtIds"], *image["dtMatches"], *image["dtIgnore"], strict=True
        )
    }
    assert [place for place, _ in box_matching.match(found, expected)] == [theirs[n] for n in range(1, 10)]


def test_scores():
    scene = Scene((100, 100), (100, 100), [Box("cat", 0, 0, 0.4, 0.4), Box("dog", 0.5, 0.5, 0.9, 0.9)])
    answer = "00 00 40 30 Cat\n50 50 90 90 cat\n00 60 10 70 dog\n10 20 3"
    scores = Detection(("cat", "dog"), "[]").scores([Answer(expected="", answer=answer, scene=scene)])
    names = "precision", "recall", "f1", "f1_ignoring_labels", "mean_iou", "count_error"
    assert_close([scores[name] for name in names], [1 / 3, 1 / 2, 2 / 5, 4 / 5, 0.75 / 2, 1])


def test_predict_gives_boxes_in_the_pixels_of_the_upright_photo(train):
    folder = box_data.write("coco", "data", {"train": [BOXES[:1]]}, 6)
    assert train(dataset=folder, steps=60, no_image_splitting=True, box_style="plain")["task"] == "detection"
    succeed("predict", "data/train/0.png", adapter_path="run", output_path="found.jsonl")
    ((box,),) = (row["boxes"] for row in read_jsonl("found.jsonl"))
    assert box["label"] == "red"
    assert_close(box["box"], BOXES[0][1:], 1)
    assert command("eval", adapter_path="run", dataset=folder)[1]["f1"] == 1
