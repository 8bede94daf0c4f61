import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from mlx_stable import InputError
from mlx_stable.core.config import Options
from mlx_stable.data import images, limits
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing.validate import validate
from tests.data.test_formats import LAYOUTS, PAIR_LAYOUTS
from tests.helpers import TODAY, command, events, picture, succeed, updates, write_colours, write_jsonl

GOOD = {"image": "0.png", "question": "What?", "answer": "red"}
BAD = [
    ('{"image": "0.png", "question": ', "not valid JSON"),
    (GOOD | {"image": "absent.png"}, "--image-root"),
    (GOOD | {"image": "cut.jpg"}, "truncated"),
    (GOOD | {"question": "<image><image>Both?"}, "2 image placeholders for 1 image"),
    ({"snapshot": "0.png", "question": "What?", "answer": "red"}, "images that nothing uses"),
    (GOOD | {"answer": " "}, "answer is empty"),
    (GOOD | {"question": "Why? " * 200}, "cuts off the whole answer"),
    (GOOD | {"answer": "<image>"}, "control token"),
    ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "identical"),
    (
        {"prompt": "Q", "chosen": "so " * 300 + "A", "rejected": "so " * 300 + "B"},
        "identical after truncation",
    ),
    ({"messages": [{"role": [], "content": "Q"}]}, "role"),
    ("[" * 50 + "]" * 50, "levels deep"),
    ("[" * 100_000, "levels deep"),
]


@pytest.fixture
def flawed(tmp_path):
    picture().save("0.png")
    picture(size=(200, 200)).save("cut.jpg")
    Path("cut.jpg").write_bytes(Path("cut.jpg").read_bytes()[:3000])
    lines = [GOOD, *(row for row, _ in BAD), GOOD]
    Path("rows.jsonl").write_text(
        "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    )
    return {"dataset": "rows.jsonl", "max_seq_length": 200}


def test_every_problem_is_listed_at_once_without_any_weights(flawed, smol, tmp_path):
    path = shutil.copytree(smol.path, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    status, result = command("check", model_path=path, **flawed)
    assert (status, result["rows"]) == (2, len(BAD) + 2)
    for row, (problem, (_, words)) in enumerate(zip(result["problems"], BAD, strict=True), 2):
        assert (problem["file"], problem["row"]) == ("rows.jsonl", row)
        assert words in problem["message"]


def test_lora_refuses_bad_rows_or_records_those_it_skips(flawed, smol):
    status, result = command("lora", model_path=smol.path, **flawed)
    assert (status, "rows.jsonl, row 3" in result["error"], Path("adapters").exists()) == (2, True, False)
    assert succeed("lora", model_path=smol.path, **flawed, skip_bad_rows=True, steps=1)[
        "skipped_rows"
    ] == len(BAD)
    assert [event["row"] for event in events("adapters", "bad_row")] == list(range(2, len(BAD) + 2))
    assert updates("adapters")[0]["examples"] == 2


def test_a_bad_validation_file_stops_the_run_before_step_1(flawed, smol, colours):
    status, result = command("lora", model_path=smol.path, dataset=colours, validation_dataset="rows.jsonl")
    assert (status, "rows.jsonl, row 2" in result["error"], Path("adapters").exists()) == (2, True, False)


def test_every_split_is_covered_and_an_image_in_two_is_a_warning(tmp_path):
    write_colours(tmp_path / "data")
    shutil.copy("data/3.png", "data/copy.png")
    write_jsonl(Path("data/validation.jsonl"), [GOOD | {"image": "copy.png"}])
    result = succeed("check", dataset="data")
    assert (result["rows"], result["images"]) == (13, 13)
    assert "same image is in the training data" in result["warnings"][0]["message"]
    write_jsonl(Path("data/test.jsonl"), [GOOD | {"image": "absent.png"}])
    assert command("check", dataset="data")[1]["problems"][0]["file"] == "data/test.jsonl"


def test_it_shows_statistics_and_what_is_learned_with_text_kept_as_text(smol, capsys):
    picture().save("0.png")
    rows = write_jsonl(Path("rows.jsonl"), [GOOD | {"answer": "[bold]red\x1b[2J"}])
    statistics = succeed("check", model_path=smol.path, dataset=rows)["splits"]["train"]["statistics"]
    assert (statistics["image_width"]["most"], statistics["image_height"]["most"]) == (40, 30)
    assert statistics["tokens"]["median"] > statistics["supervised_tokens"]["median"] > 2
    assert r"[[ [bold]red\x1b[2J<end_of_utterance>]]" in capsys.readouterr().err


def test_previews_are_what_the_model_gets():
    Image.new("RGBA", (5, 7)).save("clear.png")
    picture().save("0.png")
    succeed(
        "check",
        dataset=write_jsonl(Path("rows.jsonl"), [GOOD, GOOD | {"image": ["0.png", "clear.png"]}]),
        preview="seen",
    )
    assert sorted(path.name for path in Path("seen").iterdir()) == ["1-1.png", "2-1.png", "2-2.png"]
    assert np.array_equal(Image.open("seen/2-2.png"), np.full((7, 5, 3), 255))


def test_images_are_checked_once_until_they_change(tmp_path, monkeypatch):
    data, opened, verify = write_colours(tmp_path / "data"), [], images.verified_size
    succeed("check", dataset=data)
    monkeypatch.setattr(images, "verified_size", lambda *arguments: opened.append(1) or verify(*arguments))
    Path("data/2.png").write_bytes(b"no longer an image")
    assert [problem["row"] for problem in command("check", dataset=data)[1]["problems"]] == [3]
    assert len(opened) == 1


def test_an_overlong_line_is_refused_and_the_next_is_read(monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", 1000)
    rows = write_jsonl(Path("rows.jsonl"), [{"text": "a b"}, {"text": "a" * 5000}, {"text": "c d"}])
    _, result = command("check", dataset=rows)
    assert (result["rows"], [problem["row"] for problem in result["problems"]]) == (3, [2])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"question,answer\nq,caf\xe9\n", "Save the file as UTF-8"),
        ("a.csv", b"question,answer\nq,one, two\n", "3 cells for 2 columns"),
        ("a.csv", b'question,answer\nq,"open\nq,a\n', "quote that is not closed"),
        ("a.csv", b"question,answer,Answer\nq,a,b\n", "two columns"),
        ("a.csv", b"question,answer\n", "has no rows"),
        ("a.json", b'[{"question": "q", "answer": "a"},]', "line 1"),
        ("a.parquet", b"not parquet", "Cannot read"),
        ("a.xls", b"PK", "Save it as one of"),
        ("a.xlsx", b"PK", "Save it again as .xlsx"),
        ("a.csv.gz", b"question,answer", "Cannot unpack"),
        ("a.json", b'{"images": [], "annotations": []}', "COCO"),
    ],
)
def test_an_unreadable_file_is_explained(name, content, words):
    Path(name).write_bytes(content)
    status, result = command("check", dataset=name)
    assert (status, name in json.dumps(result), words in json.dumps(result)) == (2, True, True)


words = st.sampled_from(
    ["image", "images", "role", "content", "type", "text", "user", "0.png", "<image>", "", "[", "data:", "\0"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=5,
)


def test_a_mangled_row_gives_an_example_or_a_clear_error(smol):
    picture().save("0.png")
    folder = ModelFolder.open(str(smol.path))
    originals = [*(layout("0.png", "Q", "A") for layout in LAYOUTS.values()), *PAIR_LAYOUTS.values()]

    @st.composite
    def mangled(draw):
        row = place = copy.deepcopy(draw(st.sampled_from(originals)))
        key = draw(st.sampled_from(list(place)))
        while isinstance(place[key], dict | list) and place[key] and draw(st.booleans()):
            place = place[key]
            key = draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if draw(st.integers(0, 4)):
            place[key] = draw(values)
        else:
            del place[key]
        return row

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.lists(mangled(), min_size=10, max_size=10), st.booleans(), st.sampled_from(["check", "score"]))
    def check(rows, as_file, purpose):
        dataset = str(write_jsonl(Path("rows.jsonl"), rows)) if as_file else rows
        try:
            data = validate(Options(dataset=dataset), folder, TODAY, purpose)
        except InputError as error:
            pytest.fail(f"One row refused the whole file: {error}")
        assert len(data.splits["train"].stats.rows) + len(data.problems) == len(rows)
        assert all(problem.row and problem.message.endswith(".") for problem in data.problems)

    check()
