"""An export prepares photos as training did, and its card's snippet runs as written."""

import io
import re
import shutil
from contextlib import chdir, redirect_stdout
from pathlib import Path

import pytest
import transformers as tf

import mlx_stable
from mlx_stable.models.families.idefics3 import Idefics3Recipe
from mlx_stable.saving import processor_files
from tests.helpers import command, make_trainer, picture, succeed

PROMPT = 'Say "```" {{it}}\n\\'


def run_snippet(folder, limit=6):
    code = re.search(r"(`{3,})python\n(.*)\n\1", Path(folder, "README.md").read_text(), re.S)[2]
    with chdir(folder), redirect_stdout(io.StringIO()) as printed:
        exec(code.replace("=256", f"={limit}"), scope := {})
    return printed.getvalue()[:-1], scope


@pytest.fixture
def exported(train):
    def export(path, kinds, sees=True, **settings):
        picture(size=(150, 110)).save("photo.jpg")
        rows = {"label": "red"} | ({"image": "photo.jpg"} if sees else {})
        train(model_path=path, dataset=[rows], prompt=PROMPT, steps=12, **settings)
        for kind in kinds:
            succeed("export", adapter_path="run", format=kind, output_path=kind)
            shutil.copy("photo.jpg", kind)
        answer = mlx_stable.load_model("run").generate(images=["photo.jpg"] * sees, max_new_tokens=6)
        row = make_trainer(adapter_path="run", dataset=[rows]).loader.split.tokenize(0)
        return answer, row.token_ids[: row.answer_starts[0]].tolist()

    return export


@pytest.mark.parametrize(
    ("name", "settings", "shrinks"),
    [
        ("idefics3", {"no_image_splitting": True}, False),
        ("idefics3", {"max_image_size": 30}, False),
        ("qwen2_vl", {"max_image_tokens": 6}, False),
        ("qwen2_vl", {"max_image_size": 40}, True),
        ("gemma3", {"max_image_size": 20}, True),
        ("mllama", {"no_image_splitting": True}, True),
        ("pixtral", {"max_image_size": 30}, False),
    ],
)
def test_transformers_sees_what_training_saw(models, exported, name, settings, shrinks, monkeypatch, capsys):
    tiny = models(name)

    def processor(path):
        """Its image processor comes from the export's files. Its video part would need torchvision."""
        own = type(tiny.processor.image_processor).from_pretrained(path)
        monkeypatch.setattr(tiny.processor, "image_processor", own)
        monkeypatch.setattr(
            tiny.processor.tokenizer, "chat_template", Path("chat_template.jinja").read_text()
        )
        return tiny.processor

    answer, prompt = exported(tiny.path, ["transformers"], **settings)
    assert ("Shrink photos" in capsys.readouterr().err) == shrinks
    monkeypatch.setattr(tf.AutoProcessor, "from_pretrained", processor)
    printed, scope = run_snippet("transformers")
    assert tiny.tokenizer.decode(scope["inputs"]["input_ids"][0]) == tiny.tokenizer.decode(prompt)
    assert printed == answer


@pytest.mark.parametrize("name", ["idefics3", "llama", "base"])
def test_every_snippet_gives_the_adapters_answer(models, exported, name, monkeypatch):
    path, sees = models("llama" if name == "base" else name).path, name == "idefics3"
    if name == "base":
        path = shutil.copytree(path, Path("base").absolute(), ignore=shutil.ignore_patterns("*.jinja"))
    kinds = ["peft", "transformers", "merged"]
    answer, _ = exported(path, kinds, sees, no_image_splitting=sees)
    assert run_snippet("merged")[0] == answer
    # Importing mlx-vlm has put its own processor in the place of this one.
    monkeypatch.setattr(tf.AutoProcessor, "from_pretrained", tf.Idefics3Processor.from_pretrained)
    assert [run_snippet(kind)[0] for kind in ("peft", "transformers")] == [answer] * 2
    for kind in ("peft", "merged"):
        assert mlx_stable.load_model(kind).generate(images=["photo.jpg"] * sees, max_new_tokens=6) == answer
        assert str(path.parent) not in Path(kind, "README.md").read_text()


def test_the_read_back_catches_a_processor_that_forgets_a_setting(train, monkeypatch):
    train(steps=1, no_image_splitting=True)
    monkeypatch.setattr(Idefics3Recipe, "as_settings", lambda *_: ({}, None))
    status, result = command("export", adapter_path="run", format="merged", output_path="merged")
    assert (status, "other tokens" in result["error"], Path("merged").exists()) == (2, True, False)


def test_a_limit_that_no_setting_can_follow_is_a_warning(models, train, capsys):
    train(model_path=models("pixtral").path, steps=1, max_image_tokens=6)
    succeed("export", adapter_path="run", format="peft", output_path="peft")
    assert "cannot follow --max-image-tokens" in capsys.readouterr().err
    assert processor_files.SETTINGS_FILE in Path("peft/export.json").read_text()
