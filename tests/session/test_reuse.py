"""What a command remembers for the next, and what it must not."""

import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_stable
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.models.base import Model
from mlx_stable.session import answering
from tests.helpers import assert_close, events, picture, text_rows, write_jsonl


@pytest.fixture
def answered(monkeypatch):
    """The numbers of the prompts that the model has been given."""
    numbers, generate = [], answering.generate

    def counting(model, prompts, *rest):
        return generate(model, (numbers.append(one.number) or one for one in prompts), *rest)

    monkeypatch.setattr(answering, "generate", counting)
    return numbers


def test_eval_reuses_what_lora_scored_and_another_adapter_reuses_only_the_base(train, colours, answered):
    def evaluate(adapter, **options):
        answered.clear()
        given = {"dataset": colours, "max_new_tokens": 4, "unconstrained": True} | options
        return mlx_stable.evaluate(adapter_path=adapter, **given)

    train(steps=6, validation_dataset=colours, max_new_tokens=4, unconstrained=True)
    reused = evaluate("run")
    assert answered == []
    fresh = evaluate("run", cache_dir="empty")
    assert len(answered) == 24
    for side in ("base", "adapter"):
        assert reused[side]["accuracy"] == fresh[side]["accuracy"]
        assert_close(reused[side]["loss"], fresh[side]["loss"])
    train(steps=1, output_path="other")
    assert evaluate("other")["adapter"]["loss"] != reused["adapter"]["loss"]
    assert len(answered) == 12
    # Constrained answers are others, but the free ones that exact match needs are known after one time.
    evaluate("run", unconstrained=False)
    assert len(answered) >= 24
    evaluate("run", unconstrained=False)
    assert answered == []


def test_an_answer_is_not_reused_for_another_photo_limit_or_dtype(smol, answered):
    def asks_again(colour=(200, 0, 0), **options):
        answered.clear()
        picture(0, colour=colour).save("photo.png")
        rows = [{"image": "photo.png", "question": "Hm?", "answer": "red"}]
        mlx_stable.evaluate(model_path=smol.path, dataset=rows, **{"max_new_tokens": 2} | options)
        return bool(answered)

    assert [asks_again(), asks_again()] == [True, False]
    for change in (
        {"colour": (0, 0, 200)},
        {"max_new_tokens": 3},
        {"max_new_tokens": 1},
        {"dtype": "float16"},
    ):
        assert asks_again(**change), change


@pytest.mark.parametrize("turns", [1, 2])
def test_the_loss_from_answering_equals_the_loss_of_whole_rows(smol, monkeypatch, turns):
    chats = [
        [{"role": "user", "content": "Hm?"}, {"role": "assistant", "content": "red " * n + "blue"}] * turns
        for n in range(3)
    ]
    options = {
        "model_path": smol.path,
        "dataset": [{"messages": chat} for chat in chats],
        "max_new_tokens": 1,
    }
    found = mlx_stable.evaluate(**options)["base"]["loss"]
    monkeypatch.setattr(Assessment, "answers_loss", lambda *_: None)
    assert_close(found, mlx_stable.evaluate(**options)["base"]["loss"], 1e-5)


def test_generate_reads_the_feature_cache_and_wraps_no_gradient(train, colours, monkeypatch):
    train(epochs=1)
    model = mlx_stable.load_model("run")
    monkeypatch.setattr(Model, "image_features", lambda *_: pytest.fail("The tower ran."))
    for name in ("custom_function", "checkpoint"):
        monkeypatch.setattr(mx, name, lambda _: pytest.fail("A gradient was prepared for."))
    assert isinstance(model.generate(images=min(colours.parent.rglob("*.png")), max_new_tokens=2), str)


@pytest.mark.parametrize("reward", [False, True])
def test_a_command_imports_torch_only_for_a_users_reward(models, reward):
    data = write_jsonl(Path("rows.jsonl"), text_rows(4))
    Path("own.py").write_text(
        "import torch\nfrom transformers import LlamaModel\n"
        "def score(completions, **_):\n"
        "    assert issubclass(LlamaModel, torch.nn.Module)\n"
        "    return [len(str(one)) for one in completions]\n"
    )
    flags = ["--model-path", str(models("llama").path), "--dataset", str(data), "--steps", "1"]
    flags += ["--objective", "grpo", "--reward", "own.py:score", "--max-new-tokens", "2"] * reward
    code = f"import sys; from mlx_stable import lora; print(lora.main({flags}), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split()[-2:] == ["0", str(reward)], done.stderr


def test_samples_and_a_large_validation_set_are_kept_to_a_share_of_the_work(models, train):
    options = {"model_path": models("llama").path, "dataset": text_rows(4), "learning_rate": 1e-3}
    train(**options, validation_dataset=text_rows(12), epochs=10)
    lines = events("run", "validation")
    assert [line["after_step"] for line in lines] == [0, 5, 10]
    assert [line["after_step"] for line in lines if line["samples"]] == [0, 10]
    train(**options, validation_dataset=text_rows(12), epochs=2, validate_every=1, samples=1, overwrite=True)
    assert [len(line["samples"]) for line in events("run", "validation")] == [1, 1, 1]
