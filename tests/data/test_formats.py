"""One data set, written in every layout and container, gives the same batches."""

import base64
import csv
import io
import json
import re
import shutil
import unicodedata
from pathlib import Path

import datasets
import pytest
from PIL import Image

from mlx_stable.core.config import Options
from mlx_stable.data.images import decode, read_bytes
from mlx_stable.data.supervision import Supervision
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing.validate import validate
from tests.helpers import ROOT, TODAY, picture, succeed, write_jsonl

QUESTION = "Quelle étiquette; « l'une », ou l'autre?"
ANSWERS = ["007", "NA", "café"]
ROWS = [{"image": f"{n}.png", "question": QUESTION, "answer": answer} for n, answer in enumerate(ANSWERS)]


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    for number in range(3):
        picture(number).save(tmp_path / f"{number}.png")


@pytest.fixture(scope="module")
def folder(smol):
    return ModelFolder.open(str(smol.path))


@pytest.fixture
def read(folder):
    """Everything that a batch is made from: token ids, supervised positions and pixels."""

    def read(dataset, **options):
        data = validate(
            Options(dataset=dataset, **options),
            folder,
            TODAY,
            "train",
            Supervision(pairs="objective" in options),
        )
        assert data.problems == []
        split = data.splits["train"]
        return [
            [(part.token_ids.tolist(), part.supervised.tolist()) for part in row.sequences]
            + [decode(read_bytes(placed.image.source), "").tobytes() for placed in row.images]
            for row in map(split.tokenize, range(len(split.examples)))
        ]

    return read


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def share_gpt(*pairs):
    return turns(*pairs, keys=("from", "value"))


def typed(image, question, answer):
    return turns(
        ("user", [image, {"type": "text", "text": question}]),
        ("assistant", [{"type": "text", "text": answer}]),
    )


def data_uri(name):
    return "data:image/png;base64," + base64.b64encode(Path(name).read_bytes()).decode()


LAYOUTS = {
    "messages": lambda i, q, a: {"image": i, "messages": turns(("user", q), ("assistant", a))},
    "typed": lambda i, q, a: {"images": [i], "messages": typed({"type": "image"}, q, a)},
    "inline": lambda i, q, a: {"messages": typed({"type": "image", "image": i}, q, a)},
    "openai": lambda i, q, a: {"messages": typed({"type": "image_url", "image_url": {"url": i}}, q, a)},
    "data uri": lambda i, q, a: {
        "messages": typed({"type": "image_url", "image_url": {"url": data_uri(i)}}, q, a)
    },
    "llava": lambda i, q, a: {
        "id": 1,
        "image": i,
        "conversations": share_gpt(("human", f"<image>\n{q}"), ("gpt", a)),
    },
    "conversations": lambda i, q, a: {"image": i, "conversations": turns(("user", q), ("assistant", a))},
    "llama-factory": lambda i, q, a: {
        "images": [i],
        "messages": turns(("user", f"<image>{q}"), ("assistant", a)),
    },
    "ms-swift": lambda i, q, a: {"query": f"<image>{q}", "response": a, "history": [], "images": [i]},
    "completion": lambda i, q, a: {"Image Path": i, "prompt": q, "completion": a},
    "trl": lambda i, q, a: {
        "images": [i],
        "prompt": turns(("user", q)),
        "completion": turns(("assistant", a)),
    },
    "alpaca": lambda i, q, a: {"img": i, "instruction": q, "input": "", "output": a},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(read, layout):
    assert read(write_jsonl(Path("rows.jsonl"), [LAYOUTS[layout](*row.values()) for row in ROWS])) == read(
        ROWS
    )


def test_layouts_that_take_a_prompt(read):
    for column in ("label", "caption"):
        assert read(
            [{"photo": row["image"], column: row["answer"]} for row in ROWS], prompt=QUESTION
        ) == read(ROWS)
    table = [{"scan": row["image"], "ask": QUESTION[7:], "verdict": row["answer"]} for row in ROWS]
    assert read(table, prompt="Quelle {ask}", answer_column="verdict", image_column="scan") == read(ROWS)


def test_system_prompts_history_and_the_images_place(read):
    expected = read(
        [
            {
                "image": "0.png",
                "messages": turns(
                    ("system", "Be brief."),
                    ("user", "A"),
                    ("assistant", "B"),
                    ("user", "C"),
                    ("assistant", "D"),
                ),
            }
        ]
    )
    chat = share_gpt(("human", "<image>\nA"), ("gpt", "B"), ("human", "C"), ("gpt", "D"))
    assert read([{"image": "0.png", "system": "Be brief.", "conversations": chat}]) == expected
    assert (
        read(
            [
                {
                    "images": ["0.png"],
                    "system": "Be brief.",
                    "history": [["A", "B"]],
                    "query": "C",
                    "response": "D",
                }
            ]
        )
        == expected
    )
    image, words = {"type": "image"}, lambda text: {"type": "text", "text": text}
    for text, parts in (
        ("A\n<image>", [words("A"), image]),
        ("A <image> B", [words("A "), image, words(" B")]),
    ):
        inline, spelled = (
            [{"image": "0.png", "messages": turns(("user", c), ("assistant", "x"))}] for c in (text, parts)
        )
        assert read(inline) == read(spelled)


def test_numbers_and_class_labels_are_answers(read):
    expected = read([{"question": "n?", "answer": text} for text in ("0", "1.50", "true")])
    Path("n.jsonl").write_text(
        "".join(f'{{"question": "n?", "answer": {text}}}\n' for text in ("0", "1.50", "true"))
    )
    assert read("n.jsonl") == expected
    features = datasets.Features({"label": datasets.ClassLabel(names=["true", "0", "1.50"])})
    assert read(datasets.Dataset.from_dict({"label": [1, 2, 0]}, features), prompt="n?") == expected


PAIR_LAYOUTS = {
    "trl chat": {
        "images": ["0.png"],
        "prompt": turns(("user", "Q")),
        "chosen": turns(("assistant", "A")),
        "rejected": turns(("assistant", "B")),
    },
    "trl implicit": {
        "images": ["0.png"],
        "prompt": "Q",
        **{side: turns(("user", "Q"), ("assistant", a)) for side, a in (("chosen", "A"), ("rejected", "B"))},
    },
    "llama-factory": {
        "images": ["0.png"],
        "conversations": share_gpt(("human", "<image>Q")),
        "chosen": {"from": "gpt", "value": "A"},
        "rejected": {"from": "gpt", "value": "B"},
    },
    "alpaca": {"image": "0.png", "instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
    "ms-swift": {
        "images": ["0.png"],
        "messages": turns(("user", "Q"), ("assistant", "A")),
        "rejected_response": "B",
    },
}


@pytest.mark.parametrize("layout", PAIR_LAYOUTS)
def test_preference_layouts(read, layout):
    plain = read([{"image": "0.png", "prompt": "Q", "chosen": "A", "rejected": "B"}], objective="dpo")
    assert read([PAIR_LAYOUTS[layout]], objective="dpo") == plain


def as_csv(rows=ROWS, delimiter=",", header=None, ending="\n"):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator=ending).writerows(
        [header or list(rows[0]), *(row.values() for row in rows)]
    )
    return buffer.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "plain.csv": as_csv().encode(),
    "bom-crlf.csv": as_csv(ending="\r\n").encode("utf-8-sig"),
    "old-mac.csv": as_csv(ending="\r").encode(),
    "semicolons.csv": as_csv(delimiter=";").encode(),
    "sep-line.csv": ("sep=;\n" + as_csv(delimiter=";")).encode(),
    "utf16.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "CASE.CSV": as_csv(header=["IMAGE", " Question", "Answer "]).encode(),
    "empty-rows.csv": as_csv().replace("\n", "\n,,\n\n").encode(),
    "title.csv": ("My photos, 2026,\n\n" + as_csv()).encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "utf16.json": json.dumps(ROWS).encode("utf-16"),
    "lines.json": JSONL.encode(),
    "bom-crlf.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_text_files(read, name):
    Path(name).write_bytes(FILES[name])
    assert read(name) == read(ROWS)


def embedded():
    return datasets.Dataset.from_list([row | {"image": Image.open(row["image"]).copy()} for row in ROWS])


def test_arrow_containers(read):
    embedded().to_parquet("rows.parquet")
    embedded().save_to_disk("saved")
    datasets.DatasetDict(train=embedded(), test=embedded().select([0])).save_to_disk("splits")
    for dataset in (embedded(), "rows.parquet", "saved", "splits"):
        assert read(dataset) == read(ROWS)


def test_a_folder_laid_out_like_a_hub_data_set_takes_a_named_split_with_a_slice(read, smol):
    chats = [
        {
            "image": Image.open(r["image"]).copy(),
            "conversations": turns(("user", QUESTION), ("assistant", r["answer"])),
        }
        for r in ROWS
    ]
    Path("OWNER/NAME/data").mkdir(parents=True)
    datasets.Dataset.from_list(chats * 5).to_parquet("OWNER/NAME/data/Viet_OCR_VQA-00000-of-00001.parquet")
    assert read("OWNER/NAME", split="Viet_OCR_VQA[:20%]") == read(ROWS)
    card = "configs: [{config_name: default, data_files: [{split: Viet_OCR_VQA, path: data/Viet*}]}]"
    Path("OWNER/NAME/README.md").write_text(f"---\n{card}\n---\n")
    assert read("OWNER/NAME", split="Viet_OCR_VQA[:20%]") == read(ROWS)
    old_flags = {
        "split": "Viet_OCR_VQA[:20%]",
        "steps": 2,
        "learning_rate": "5e-6",
        "lora_rank": 16,
        "lora_alpha": 16,
    }
    assert succeed("lora", model_path=smol.path, dataset="OWNER/NAME", **old_flags)["steps"] == 2


def test_folders(read):
    for name in ("splits", "metadata", "captions", "photos"):
        Path(name).mkdir()
        for junk in (".DS_Store", "._0.png"):
            Path(name, junk).write_bytes(b"\0\5")
        for row in ROWS:
            shutil.copy(row["image"], name)
    write_jsonl(Path("splits/train.jsonl"), ROWS)
    write_jsonl(Path("splits/valid.jsonl"), ROWS[:1])
    Path("metadata/metadata.csv").write_text(as_csv(header=["file_name", "question", "answer"]), "utf-8")
    for row in ROWS:
        Path("captions", row["image"]).with_suffix(".txt").write_text(row["answer"] + "\r\n", "utf-8-sig")
        Path("classes", unicodedata.normalize("NFD", row["answer"])).mkdir(parents=True)
        shutil.copy(row["image"], Path("classes", unicodedata.normalize("NFD", row["answer"])))
    assert read("splits") == read("metadata") == read(ROWS)
    assert read("captions", prompt=QUESTION) == read("classes", prompt=QUESTION) == read(ROWS)
    Path("elsewhere").mkdir()
    assert read(write_jsonl(Path("elsewhere/rows.jsonl"), ROWS), image_root="photos") == read(ROWS)


@pytest.mark.parametrize(("on_disk", "written"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accented_names_match_in_either_form(read, on_disk, written):
    shutil.copy("0.png", unicodedata.normalize(on_disk, "été.png"))
    assert read([ROWS[0] | {"image": unicodedata.normalize(written, "été.png")}]) == read(ROWS[:1])


def test_every_example_in_the_docs_loads(smol):
    blocks = re.findall(r"```(jsonl|csv)\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.S)
    assert len(blocks) >= 3
    for name in ("cat.jpg", "dog.jpg"):
        picture().save(name)
    for suffix, text in blocks:
        Path(f"example.{suffix}").write_text(text)
        result = succeed("check", dataset=f"example.{suffix}", model_path=smol.path)
        assert result["rows"] == len(text.splitlines()) - (suffix == "csv")


def test_an_example_keeps_its_other_columns():
    rows = [
        {"question": "Q", "answer": "A", "Source Id": 7, "tags": ["x"]},
        {"prompt": "Q", "chosen": "A", "rejected": "B", "judge": "model"},
    ]
    examples = validate(Options(dataset=rows), None, TODAY, "check").splits["train"].examples
    assert [examples[row].columns for row in (0, 1)] == [{"Source Id": 7, "tags": ["x"]}, {"judge": "model"}]
