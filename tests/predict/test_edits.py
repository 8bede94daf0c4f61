"""People open the file of answers in a spreadsheet, change it, and run `predict` again."""

import base64
import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mlx_stable.predict.answer_file import AnswerFile
from tests.helpers import COLOURS, picture, read_jsonl, write_jsonl
from tests.tiny import edit_json

OUT = Path("out.csv")
SAVES = {
    "as written": {},
    "CR": {"line_end": "\r"},
    "LF, with no last line break": {"line_end": "\n", "last_break": False},
    "semicolons and a BOM": {"delimiter": ";", "encoding": "utf-8-sig"},
    "UTF-16 with tabs": {"delimiter": "\t", "encoding": "utf-16"},
    "a title above": {"title": "Table 1\r\n"},
}


def load(path=OUT):
    if path.suffix == ".jsonl":
        return read_jsonl(path)
    content = path.read_bytes()
    lines = list(io.StringIO(content.decode(json.detect_encoding(content)), newline=""))
    lines = lines[lines[0].startswith("Table") :]
    return list(csv.DictReader(lines, delimiter=max(",;\t", key=lines[0].count)))


def save(rows, path=OUT, line_end="\r\n", last_break=True, delimiter=",", encoding="utf-8", title=""):
    if path.suffix == ".jsonl":
        text, encoding = "".join(json.dumps(row) + line_end for row in rows), "utf-8"
    else:
        names = dict.fromkeys(name for row in rows for name in row)
        writer = csv.DictWriter(
            buffer := io.StringIO(title), names, delimiter=delimiter, lineterminator=line_end
        )
        buffer.seek(len(title))
        writer.writeheader()
        writer.writerows(rows)
        text = buffer.getvalue()
    path.write_bytes((text if last_break else text.rstrip()).encode(encoding))


def paint(path, colour, seed=0):
    Path(path).parent.mkdir(exist_ok=True)
    picture(seed, colour=COLOURS[colour]).save(path)


def answers(rows):
    return [row["answer"] for row in rows]


@pytest.mark.parametrize("how", SAVES)
def test_corrections_and_a_new_column_stay_however_the_file_is_saved(photos, run, how):
    run("photos", output_path=OUT)
    rows = [{"note": f"seen, {number}"} | row for number, row in enumerate(load())][::-1]
    rows[-1]["answer"] = "caf\u00e9"
    save(rows, **SAVES[how])
    saved = OUT.read_bytes()
    assert (run("photos", output_path=OUT)[1]["answered"], OUT.read_bytes()) == (0, saved)
    paint("photos/new.png", "blue")
    assert run("photos", output_path=OUT)[1]["answered"] == 1
    assert (load()[:-1], load()[-1]["answer"]) == (rows, "blue")


def test_a_legacy_encoding_is_refused_until_it_is_named(photos, run):
    run("photos", output_path=OUT)
    save([row | {"answer": "caf\u00e9"} for row in load()], encoding="cp1252")
    paint("photos/new.png", "blue")
    assert "--encoding cp1252" in run("photos", output_path=OUT)[1]["error"]
    run("photos", output_path=OUT, encoding="cp1252")
    assert answers(load()) == ["caf\u00e9"] * 6 + ["blue"]


def test_overwrite_answers_again_around_the_edits(photos, run):
    run("photos", output_path=OUT)
    rows = load()
    rows[0]["answer"], rows[1]["note"] = "mine", "check"
    save(rows)
    result = run("photos", output_path=OUT, overwrite=True, prompt="Which?")[1]
    fresh = run("photos", prompt="Which?")[1]["predictions"]
    assert (result["answered"], answers(load())) == (5, ["mine", *answers(fresh)[1:]])
    assert (load()[1]["note"], float(load()[1]["confidence"])) == ("check", fresh[1]["confidence"])


@pytest.mark.parametrize("has_stale_ledger", [False, True])
def test_a_users_file_with_our_header_is_never_replaced(photos, run, has_stale_ledger):
    if has_stale_ledger:
        run("photos", output_path=OUT)
    OUT.write_text(text := "file,answer,confidence,error\nreceipt.jpg,paid,high,\n")
    status, result = run("photos", output_path=OUT, overwrite=True)
    assert (status, "is in the way" in result["error"], OUT.read_text()) == (2, True, text)


def test_a_copy_without_its_ledger_is_only_added_to(photos, run):
    run(*photos[:2], output_path=OUT)
    shutil.copy(OUT, copy := Path("copy.csv"))
    assert run("photos", output_path=copy)[1]["answered"] == 4
    assert load(copy)[:2] == load()


def test_a_save_during_a_run_is_not_written_over(photos, run, monkeypatch):
    append = AnswerFile.append

    def then_edit(file, row):
        append(file, row)
        save([row | {"answer": "mine"} for row in load()])

    monkeypatch.setattr(AnswerFile, "append", then_edit)
    assert "saved by another program" in run("photos", output_path=OUT)[1]["error"]
    assert answers(load()) == ["mine"]


def test_the_same_folder_by_its_absolute_path_adds_nothing(photos, run):
    run("photos", output_path=OUT)
    assert run(str(Path("photos").absolute()), output_path=OUT)[1]["answered"] == 0
    assert [row["file"] for row in load()] == photos


@pytest.mark.parametrize("how", ["--image-root", "another table", "a replaced photo"])
def test_another_photo_under_the_same_name_gets_its_own_answer(run, how):
    for folder, colour in (("a", "red"), ("b", "blue")):
        for name in ("1.png", "2.png"):
            paint(f"{folder}/{name}", colour)
        write_jsonl(Path(folder, "rows.jsonl"), [{"image": "1.png"}, {"image": "2.png"}])
    run("a/rows.jsonl", output_path=OUT)
    save([load()[0], load()[1] | {"answer": "mine"}])
    if how == "a replaced photo":
        shutil.copytree("b", "a", dirs_exist_ok=True)
    table, root = "b/rows.jsonl" if how == "another table" else "a/rows.jsonl", "b" if "root" in how else None
    for _ in range(2):
        run(table, output_path=OUT, image_root=root)
        assert [(row["answer"], row["review"]) for row in load()] == [("blue", ""), ("mine", "photo changed")]


def test_two_tables_with_the_same_names_are_told_apart(run):
    for folder, colour in (("a", "red"), ("b", "blue")):
        paint(f"{folder}/1.png", colour)
        write_jsonl(Path(folder, "rows.jsonl"), [{"image": "1.png"}])
    run("a/rows.jsonl", "b/rows.jsonl", output_path=OUT)
    assert [(row["file"], row["answer"]) for row in load()] == [("a/1.png", "red"), ("b/1.png", "blue")]


def test_an_embedded_image_keeps_its_answer_when_its_row_moves(run):
    def table(*colours):
        for colour in colours:
            paint("one.png", colour)
            yield {
                "image": "data:image/png;base64," + base64.b64encode(Path("one.png").read_bytes()).decode()
            }

    run(str(write_jsonl(Path("rows.jsonl"), table("red", "green"))), output_path=OUT)
    save([load()[0] | {"answer": "mine"}, load()[1]])
    assert (
        run(str(write_jsonl(Path("rows.jsonl"), table("blue", "red"))), output_path=OUT)[1]["answered"] == 1
    )
    assert {row["file"]: row["answer"] for row in load()} == {
        "rows.jsonl, row 1": "blue",
        "rows.jsonl, row 2": "mine",
    }


@pytest.mark.parametrize("change", ["dtype", "scale", "system prompt"])
def test_every_setting_that_changes_an_answer_is_recorded(photos, run, adapter, change):
    shutil.copytree(adapter, "copy")
    run("photos", output_path=OUT, adapter_path="copy")
    edits = {
        "scale": lambda config: config["lora_parameters"].update(scale=1.0),
        "system prompt": lambda config: config["usual_prompt"].update(system="Be brief."),
    }
    edit_json(Path("copy/adapter_config.json"), edits.get(change, dict))
    result = run(
        "photos", output_path=OUT, adapter_path="copy", dtype="float16" if change == "dtype" else None
    )
    assert "another adapter, prompt or setting" in result[1]["error"]


def test_a_cut_answer_is_marked_and_a_higher_limit_answers_it_again(photos, run, capsys):
    assert run("photos", output_path=OUT, max_new_tokens=1)[1]["cut"] == 6
    assert ({row["review"] for row in load()}, "--max-new-tokens" in capsys.readouterr().err) == (
        {"cut"},
        True,
    )
    assert run("photos", output_path=OUT, max_new_tokens=1)[1]["answered"] == 0
    assert run("photos", output_path=OUT)[1]["answered"] == 6
    assert [row["review"] for row in load()] == [""] * 6


def test_a_users_own_review_column_keeps_its_name(photos, run):
    table = write_jsonl(Path("rows.jsonl"), [{"image": photos[0], "review": "five stars"}])
    run(str(table), output_path=OUT, max_new_tokens=1)
    assert (load()[0]["review"], load()[0]["predict_review"]) == ("five stars", "cut")


@pytest.mark.parametrize("seed", range(6))
def test_through_random_edits_and_changes_no_edit_is_lost_and_no_answer_is_on_the_wrong_photo(run, seed):
    random, output = np.random.default_rng(seed), Path("out.jsonl") if seed == 5 else OUT
    truth, corrected, notes = {}, {}, {}

    def pick(items, count=1):
        return [items[place] for place in random.permutation(len(items))[:count]]

    def repaint(name):
        truth[name] = pick([colour for colour in COLOURS if colour != truth.get(name)])[0]
        paint(f"photos/{name}", truth[name], random.integers(1000))

    for name in ("0.png", "-1.png", "2, two.png", "3.png"):
        repaint(name)
    for turn in range(7):
        names = pick(list(truth), len(truth) - random.integers(2))
        folder = Path("photos").absolute() if random.integers(2) else Path("photos")
        table = write_jsonl(folder / "rows.jsonl", [{"image": name, "id": f"00{name[0]}"} for name in names])
        inputs = [str(table)] if seed % 2 else [str(folder / name) for name in names]
        assert run(*inputs, output_path=output, overwrite=bool(random.integers(4) == 0))[0] == 0
        rows = load(output)
        by_name = {Path(row["file"].lstrip("'")).name: row for row in rows}
        assert len(by_name) == len(rows)
        assert {name: by_name[name].get("note") for name in notes} == notes
        assert {name: by_name[name]["answer"] for name in corrected} == dict.fromkeys(corrected, "mine")
        for name in names:
            if name not in corrected:
                assert by_name[name]["answer"] == truth[name]
            elif corrected[name] != Path("photos", name).read_bytes():
                assert by_name[name]["review"] == "photo changed"

        for name in set(pick(names, random.integers(2))) - corrected.keys():
            by_name[name]["answer"], corrected[name] = "mine", Path("photos", name).read_bytes()
        for name in pick(names, random.integers(2)):
            by_name[name]["note"] = notes[name] = f"=turn {turn}"
        for row in rows if output == OUT and random.integers(2) else ():  # As a spreadsheet shows them.
            row["confidence"] = row["confidence"] and f"{float(row['confidence']):.2f}"
            row |= {"id": row["id"].lstrip("0"), "file": row["file"].lstrip("'")} if "id" in row else {}
        save(pick(rows, len(rows)), output, **pick(list(SAVES.values()))[0])
        for name in pick([*truth, f"new {turn}.png"], 2):
            repaint(name)
