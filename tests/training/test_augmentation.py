"""--augment in whole runs, and in `check`."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mlx_stable import InputError
from mlx_stable.processing import pooling
from mlx_stable.processing.answer_key import unanswered
from mlx_stable.processing.batch import identities
from mlx_stable.tasks.box_styles import STYLES
from mlx_stable.training.trainer import Trainer
from tests.helpers import (
    adapter_vector,
    assert_close,
    command,
    dump,
    force_plan,
    losses,
    make_trainer,
    picture,
    succeed,
    write_colours,
)
from tests.tasks import box_data
from tests.tiny.families import OUTSIDERS
from tests.training.checkpointing.test_resume import same_as, stop_at
from tests.training.test_distributed import assert_same_as_one_process, statuses, two_ranks

ALL = "flip,crop,colour,rotate"


@pytest.fixture
def usual(usual, tmp_path):
    data = write_colours(tmp_path / "photos", 4)
    return usual | {"dataset": data, "augment": ALL, "batch_size": 2, "no_image_splitting": True}


@pytest.fixture
def boxes():
    return box_data.write("voc", "boxes", {"train": [box_data.BOXES, box_data.BOXES[:1]]})


def first_updates(trainer, count):
    """Each update, with its rows in one batch."""
    with closing(trainer.updates()) as updates:
        return [(update, *update.batches(len(update.rows))) for update in islice(updates, count)]


def test_each_view_is_encoded_once_and_runs_share_them(train):
    assert train(augment=None, epochs=1, output_path="plain")["images_encoded"] == 4
    assert train(epochs=4)["images_encoded"] == 4 * 2
    assert train(epochs=3, seed=1, output_path="other")["images_encoded"] == 0


@pytest.mark.parametrize("more", [{}, {"freeze_image_tokens": True, "unfrozen_finish": 2}])
def test_a_resume_is_exact(train, more):
    train(steps=6, output_path="unbroken", **more)
    with pytest.raises(KeyboardInterrupt):
        train(steps=6, save_every=1, callbacks=stop_at(3), cache_dir="cold", **more)
    with pytest.raises(InputError, match="--views was 2 and is now 3"):
        train(resume=True, views=3)
    train(resume=True, augment="Rotate,color,crop,flip", workers=0)
    assert same_as("run", "unbroken")


def test_only_updates_see_views_and_rows_of_one_photo_keep_in_step(usual):
    rows = [{"image": picture(n // 2), "question": f"Question {n}?", "answer": "red"} for n in range(6)]
    trainer = make_trainer(**usual | {"dataset": rows, "group_by_image": True, "validation_fraction": 0.3})
    seen, marks, keys = Counter(), set(), set()
    for _, batch in first_updates(trainer, 12):
        (identity,) = batch.images
        seen[identity] += 1
        row = batch.rows[0]
        marks.add(identities(trainer.model, row)[: row.prefix_length].tobytes())
        keys.add((batch.indices[0], identity, trainer.session.results.row_key(row)))
    assert list(seen.values()) == [2] * 6
    assert len(marks) == 6 and len({key for *_, key in keys}) == len(keys)
    for split in trainer.data.splits.values():
        assert not any(split.tokenize(index).images[0].image.view for index in split.stats.rows["index"])
    assert trainer.data.splits["validation"].versions == 1


@pytest.mark.parametrize(
    "more",
    [{"freeze_image_tokens": True}, {"train_vision": True}, {"objective": "dpo"}, {"objective": "kto"}],
)
def test_a_view_trains_as_a_file_of_its_pixels_would(train, usual, more):
    """Photos of this size are resized once, so a mirrored file has the pixels of a mirrored view."""
    photos = [picture(seed, (64, 64)) for seed in range(2)]
    answers = {
        "dpo": [{"chosen": "red", "rejected": "blue"}] * 2,
        "kto": [{"completion": "red", "label": True}, {"completion": "blue", "label": False}],
    }.get(more.get("objective"), [{"answer": "red"}] * 2)

    def rows(images):
        return [{"image": image, "prompt": "What?"} | own for image, own in zip(images, answers, strict=True)]

    trainer = make_trainer(**usual | {"dataset": rows(photos), "augment": "flip"} | more)
    split = trainer.loader.split
    checked = [split.checked_images(split.examples[index]) for index in range(2)]
    seed = next(
        seed
        for seed in range(100)
        if [replace(split.augmentation, seed=seed).number_in(0, own) for own in checked] == [1, 0]
    )
    more = more | {"seed": seed, "lr_schedule": "constant"}
    files = [photos[0].transpose(Image.Transpose.FLIP_LEFT_RIGHT), photos[1]]
    train(dataset=rows(photos), augment=None, steps=1, output_path="plain", **more)
    train(dataset=rows(photos), augment="flip", steps=1, **more)
    train(dataset=rows(files), augment=None, steps=1, output_path="files", **more)
    assert_close(adapter_vector("run"), adapter_vector("files"), 1e-6)
    assert_close(losses("run"), losses("files"), 1e-6)
    assert not np.allclose(adapter_vector("run"), adapter_vector("plain"), atol=1e-4)


def test_encoding_first_covers_every_view(train, monkeypatch):
    force_plan(monkeypatch, encodes_first=True)
    before_loop, loop = [], Trainer._loop
    monkeypatch.setattr(
        Trainer, "_loop", lambda own: before_loop.append(own.session.features.encoded) or loop(own)
    )
    assert [train(epochs=4)["images_encoded"]] == before_loop == [12]


def test_a_short_run_still_gives_the_classifier_its_untouched_photos(usual):
    trainer = make_trainer(**usual)
    first_updates(trainer, 2)
    found = pooling.pooled_features(trainer.loader, [0, 1, 2, 3], only_cached=True)
    plain = make_trainer(**usual | {"augment": None, "no_feature_cache": True})
    expected = pooling.pooled_features(plain.loader, [0, 1, 2, 3])
    assert len(found) == 4 and all(np.array_equal(found[index], expected[index]) for index in found)


def test_the_answer_and_the_reward_have_the_moved_boxes(usual, boxes):
    trainer = make_trainer(**usual | {"dataset": boxes, "augment": "flip", "freeze_image_tokens": False})
    answers = set()
    for update, batch in first_updates(trainer, 2):
        split, row = update.loader.split, batch.rows[batch.indices.index(1)]
        key = unanswered(split, 1, row)
        assert split.tokenizer.decode(row.last_answer[:-1]).strip() == key.expected
        assert STYLES[split.box_style].write(key.scene.boxes, key.scene.resized) == key.expected
        answers.add((row.images[0].image.view is not None, round(key.scene.boxes[0].left * box_data.WIDTH)))
    assert answers == {(False, 10), (True, 130)}


def test_a_view_whose_boxes_would_be_truncated_stays_in_place(usual, models):
    """Mirroring gives this box's numbers more digits."""
    data = box_data.write("voc", "boxes", {"train": [[("red", 0, 0, 10, 60)]]})
    options = usual | {"model_path": models("qwen2_vl").path, "dataset": data, "augment": "flip,colour"}
    split = make_trainer(**options).loader.split
    example, length = split.examples[0], len(split.tokenize(0).token_ids)
    assert split.view_of(example, 1)[0].view.is_mirrored
    split.tokenizer.max_length = length
    (image,) = split.view_of(example, 1)
    assert not image.view.is_mirrored and not split.tokenizer.tokenize(example, [image]).cut_tokens


def test_grpo_and_the_probe_run_on_views(train, usual):
    assert train(objective="grpo", group_size=2, max_new_tokens=2, epochs=3)["images_encoded"] == 12
    options = {name: value for name, value in usual.items() if name != "output_path"}
    assert succeed("probe", **options, probe_steps=1, probe_repeats=2, workers=0)["loader_seconds"] > 0


@pytest.mark.exhaustive
def test_two_ranks_match_one_process(usual):
    run = usual | {"epochs": 3, "dtype": "float32", "learning_rate": 1e-3}
    assert statuses(two_ranks(run)) == [0, 0]
    assert_same_as_one_process(run)


def test_previews_show_the_views_and_may_be_written_again(boxes):
    succeed("check", dataset=boxes, preview="seen", augment="flip")
    assert sorted(path.name for path in Path("seen").iterdir()) == [
        f"{row}-1{view}.png" for row in (1, 2) for view in ("-view1", "")
    ]
    view = np.asarray(Image.open("seen/2-1-view1.png"))
    assert not view[:, :125].any() and tuple(view[50, 160]) == (200, 40, 40)
    assert tuple(view[50, 130]) == (0x0A, 0x7A, 0x3A)
    succeed("check", dataset=boxes, preview="seen", augment=ALL, views=3)
    assert Image.open("seen/2-1-view3.png").size == (box_data.WIDTH, box_data.HEIGHT)
    assert not np.array_equal(Image.open("seen/2-1-view1.png"), view)


@pytest.mark.parametrize(
    ("question", "answer", "augment", "words"),
    [
        ("Fill in the form.", '{"total": 3}', ALL, "leave flip and crop out"),
        ("Read the sign.", "STOP", "flip,rotate", "leave flip out"),
        ("Which hand?", "left_hand", "flip", "left or right"),
        ("Where is it?", "[1, 2, 20, 22]", ALL, "changes only the photo's colour"),
        ("Where is it?", "[1, 2, 20, 22]", "crop", "leaves the photo as it is"),
        ("Read the sign.", "STOP", "colour,rotate", None),
        ("What is this?", "an upright bread bin", ALL, None),
    ],
)
def test_it_warns_where_a_view_would_make_the_answer_wrong(question, answer, augment, words):
    picture().save("a.png")
    _, warnings, problems = dump(
        [{"image": "a.png", "question": question, "answer": answer}], augment=augment
    )
    ours = [warning for warning in warnings if "--augment" in warning]
    assert not problems and [words in warning for warning in ours] == [True] * bool(words)


def test_what_cannot_work_is_refused(usual, models):
    Path("text.jsonl").write_text('{"question": "What?", "answer": "red"}\n')
    for given, words in [
        ({"augment": "flip,rotation"}, "cannot use 'rotation'. Did you mean"),
        ({"augment": None, "views": 3}, "--views applies to --augment"),
        ({"views": 0}, "at least 1"),
        ({"dataset": "text.jsonl"}, "these rows have no images"),
        (
            {"model_path": models(next(iter(OUTSIDERS))).older_path},
            "--augment cannot be used with a fallback",
        ),
    ]:
        status, result = command("lora", **usual | given)
        assert status == 2 and words in result["error"]
