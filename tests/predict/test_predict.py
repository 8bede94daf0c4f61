import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mlx_stable
from mlx_stable import predict
from mlx_stable.core.wording import printable
from mlx_stable.predict.answer_file import AnswerFile
from mlx_stable.processing.loader import Loader
from mlx_stable.terminal import display
from tests.helpers import QUESTION, chat, command, read_jsonl, succeed, write_jsonl
from tests.predict.conftest import SHORT


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_predict_generate_and_eval_give_the_same_answers(adapter, colours, photos, run):
    scores = mlx_stable.evaluate(
        adapter_path=adapter, dataset=colours, split="train[:6]", output_path="e", **SHORT
    )
    expected = [row["prediction"] for row in read_jsonl(scores["predictions_path"])]
    assert len(set(expected)) > 1
    rows = run("photos")[1]["predictions"]
    assert [(row["file"], row["answer"]) for row in rows] == list(zip(photos, expected, strict=True))

    model, opened = mlx_stable.load_model(adapter), Image.open(photos[1])
    assert model.generate(images=[[photo] for photo in photos], **SHORT) == expected
    assert model.generate([QUESTION, None], images=photos[:2], **SHORT) == expected[:2]
    inline = [{"type": "image", "image": np.asarray(opened)}, {"type": "text", "text": QUESTION}]
    for prompt, images in (
        (None, [Path(photos[1])]),
        (QUESTION, opened),
        (None, np.asarray(opened) / 255),
        (chat(QUESTION)["messages"], [opened]),
        (chat(inline)["messages"], None),
    ):
        assert model.generate(prompt, images, **SHORT) == expected[1]


def test_the_confidence_is_the_probability_of_the_whole_answer(adapter, photos, run):
    (row,) = run(photos[0])[1]["predictions"]
    asked = [{"image": photos[0], "question": QUESTION, "answer": row["answer"]}]
    loss = mlx_stable.evaluate(adapter_path=adapter, dataset=asked, output_path="e", **SHORT)["loss"]
    tokens = succeed(
        "check",
        dataset=write_jsonl(Path("r.jsonl"), asked),
        model_path=json.loads((adapter / "run.json").read_text())["base_model"],
    )
    count = tokens["splits"]["train"]["statistics"]["supervised_tokens"]["most"]
    assert row["confidence"] == pytest.approx(math.exp(-loss * count), rel=2e-3)


def test_sampling_follows_its_seed_and_bad_arguments_are_named(adapter, photos):
    model = mlx_stable.load_model(adapter)
    first, again, other = (
        model.generate(["Say."] * 2, temperature=3, top_k=50, seed=s, **SHORT) for s in (1, 1, 2)
    )
    assert (first == again, first == other, first[0] == first[1]) == (True, False, False)
    for arguments, words in (
        ({"images": ["absent.jpg"]}, "absent.jpg"),
        ({"images": np.zeros((3, 8, 8))}, "height, width"),
        ({"prompt": ["a", "b", "c"], "images": photos[:2]}, "2 entries"),
        ({"prompt": "a", "top_p": 2}, "top_p"),
        ({}, "image"),
    ):
        with pytest.raises(mlx_stable.InputError, match=words):
            model.generate(**arguments)


def test_a_table_keeps_its_columns_and_no_cell_is_a_formula(photos, run):
    rows = [
        {"image": photos[0], "answer": "=1+1", "@n": -5},
        {"image": "gone.png", "note": " +x", "weight": 0},
    ]
    for name in ("out.csv", "out.jsonl"):
        status, result = run(str(write_jsonl(Path("rows.jsonl"), rows)), output_path=name)
        assert (status, result["answered"], result["errors"]) == (0, 1, 1)
    first, second = read_csv("out.csv")
    assert list(first) == [
        "file",
        "image",
        "input_answer",
        "'@n",
        "note",
        "weight",
        "answer",
        "confidence",
        "error",
        "likeliest",
        "probabilities",
        "review",
    ]
    assert (first["input_answer"], first["'@n"], second["note"], second["file"]) == (
        "'=1+1",
        "-5",
        "' +x",
        "gone.png",
    )
    first, second = read_jsonl("out.jsonl")
    assert (first["input_answer"], first["@n"], second["answer"], "missing" in second["error"]) == (
        "=1+1",
        -5,
        None,
        True,
    )


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_it_goes_on_where_it_stopped_and_past_bad_photos(photos, run, name, monkeypatch):
    read, output = read_csv if name == "out.csv" else read_jsonl, Path(name)
    Path(photos[1]).write_bytes(b"broken")
    run("photos", output_path=name)
    whole, append = read(name), AnswerFile.append
    assert [bool(row["error"]) for row in whole] == [False, True, *[False] * 4]

    def stop_in_the_fourth(file, row):
        append(file, row)
        if row["file"] == photos[3]:
            output.write_bytes(output.read_bytes()[:-5])
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(AnswerFile, "append", stop_in_the_fourth)
        assert run("photos", output_path=name, overwrite=True)[0] == 130
    assert run("photos", output_path=name)[1]["answered"] == 3
    assert [(row["file"], row["answer"]) for row in read(name)] == [
        (row["file"], row["answer"]) for row in whole
    ]

    shutil.copy(photos[0], photos[1])
    assert run("photos", output_path=name)[1]["answered"] == 1
    assert sorted((row["file"], bool(row["error"])) for row in read(name)) == [
        (photo, False) for photo in photos
    ]
    assert "--overwrite" in run("photos", output_path=name, prompt="Other?")[1]["error"]


def test_a_photo_that_goes_missing_midway_is_one_error(photos, run, monkeypatch):
    prefetch = Loader.prefetch
    monkeypatch.setattr(Loader, "prefetch", lambda *given: Path(photos[2]).unlink() or prefetch(*given))
    assert [bool(row["error"]) for row in run("photos")[1]["predictions"]] == [n == 2 for n in range(6)]


def test_a_file_of_the_users_is_never_touched(photos, run):
    for name, text in (("mine.csv", "file,answer\n"), ("mine.jsonl", '{"file": "a"}\n')):
        Path(name).write_text(text)
        assert (run("photos", output_path=name, overwrite=True)[0], Path(name).read_text()) == (2, text)


def test_one_answer_streams_to_a_terminal(smol, photos, monkeypatch):
    pieces = []
    monkeypatch.setattr(type(display.stdout), "is_terminal", property(lambda self: self is display.stdout))
    monkeypatch.setattr(display.stdout, "print", lambda text, **_: pieces.append(str(text)))
    assert (
        predict.main(
            ["--model-path", str(smol.path), photos[0], "--prompt", "Say.", "--max-new-tokens", "12"]
        )
        == 0
    )
    whole = mlx_stable.load_model(smol.path).generate("Say.", [photos[0]], max_new_tokens=12)
    assert (len(list(filter(None, pieces))) > 1, "".join(pieces)) == (True, printable(whole))


def test_without_a_known_prompt_it_asks_for_one(smol, photos):
    assert "--prompt" in command("predict", "photos", model_path=smol.path)[1]["error"]
