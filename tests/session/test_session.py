"""One model, one answer: every way of asking goes through a Session."""

import ast
import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_stable
from mlx_stable.core.config import Options
from mlx_stable.core.errors import Cancelled
from mlx_stable.data.tables import SequenceTable
from mlx_stable.session import session as session_module
from mlx_stable.session.answering import Request
from mlx_stable.session.session import Session
from tests import surgery
from tests.helpers import COLOURS, QUESTION, ROOT, picture, read_jsonl, succeed, write_jsonl

MLP = "text_model.layers.1.mlp"


def answers_three_ways(colours, **model):
    photos = [str(colours.parent / f"{number}.png") for number in range(3)]
    loaded = mlx_stable.load_model(model["model_path"], model.get("dtype", "auto"), model.get("adapter_path"))
    rows = [{"image": photo, "label": label} for photo, label in zip(photos, COLOURS, strict=True)]
    mlx_stable.evaluate(**model, dataset=write_jsonl(Path("labels.jsonl"), rows), output_path="scores")
    return [
        loaded.generate(images=[[photo] for photo in photos]),
        [row["answer"] for row in succeed("predict", *photos, **model)["predictions"]],
        [row["prediction"] for row in read_jsonl("scores/predictions.jsonl")],
    ]


@pytest.fixture
def overflowing(smol, tmp_path):
    factors = {f"{MLP}.gate_proj.weight": 300, f"{MLP}.up_proj.weight": 300, f"{MLP}.down_proj.weight": 1e-4}
    return surgery.scaled(smol.path, tmp_path / "overflowing", factors)


def test_generate_predict_and_eval_agree_on_a_model_that_overflows_float16(
    overflowing, train, colours, capsys
):
    train(model_path=overflowing, epochs=12)
    found = answers_three_ways(colours, model_path=overflowing, adapter_path="run", dtype="float16")
    assert found == [list(COLOURS)] * 3
    assert capsys.readouterr().err.count("overflows in float16") == 3


def test_generate_predict_and_eval_agree_on_a_merged_export(train, colours):
    train(epochs=12, max_image_size=24)
    succeed("export", adapter_path="run", format="merged", output_path="merged")
    assert answers_three_ways(colours, model_path="merged") == [list(COLOURS)] * 3


def ask(session, limit=4, **request):
    table = SequenceTable("rows", Path(), [{"images": [picture()], "question": QUESTION}])
    return next(session.answer(session.checked(session.questions(table)), [0], Request(limit, **request)))


def test_an_overflow_that_the_first_check_missed_is_repaired_while_answering(overflowing, monkeypatch):
    expected = ask(Session(Options(model_path=overflowing, dtype="float32"), resident=True))
    checks, check = [], session_module.promote_inexact_blocks
    monkeypatch.setattr(
        session_module,
        "promote_inexact_blocks",
        lambda *given: checks.append(1) or (checks[1:] and check(*given)),
    )
    found = ask(Session(Options(model_path=overflowing, dtype="float16"), resident=True))
    assert (found.token_ids, len(checks)) == (expected.token_ids, 2)


def snapshot(session):
    module = session.model.module
    kinds = {name: type(one) for name, one in module.named_modules()}
    weights = {name: np.array(value).tobytes() for name, value in tree_flatten(module.parameters())}
    trainable = [name for name, _ in tree_flatten(module.trainable_parameters())]
    return kinds, weights, trainable, session.options, session.record, ask(session)


@pytest.mark.parametrize(
    "kind",
    [{}, {"dora": True, "train_vision": True, "train_projector": True}, {"full_fine_tuning": True}],
    ids=["lora", "vision", "full"],
)
def test_attaching_and_detaching_leave_no_trace(smol, train, kind):
    train(**kind, steps=4)
    session = Session(options := Options(model_path=smol.path), resident=True)
    before = snapshot(session)
    session.attach(replace(options, adapter_path="run"))
    adapted = ask(session)
    session.detach()
    assert snapshot(session) == before
    assert adapted.log_probability != before[-1].log_probability
    session.attach(replace(options, adapter_path="run"))
    assert ask(session) == adapted


def test_another_thread_can_cancel_an_answer_and_the_session_goes_on(smol):
    session = Session(Options(model_path=smol.path), resident=True)
    expected, texts = ask(session), []

    def cancel(text):
        texts.append(text)
        (thread := threading.Thread(target=session.cancel)).start()
        thread.join()

    with pytest.raises(Cancelled):
        ask(session, 50, on_text=cancel)
    assert (len(texts), ask(session)) == (1, expected)


def test_answering_imports_nothing_from_training(smol, colours):
    script = (
        "import sys, mlx_stable, mlx_stable.predict\n"
        "model, photo = sys.argv[1:]\n"
        "mlx_stable.load_model(model).generate('Hm?', [photo], max_new_tokens=1)\n"
        "mlx_stable.predict.main(['--model-path', model, '--prompt=Hm?', '--max-new-tokens=1', photo])\n"
        "print([name for name in sys.modules if name.startswith('mlx_stable.training')])"
    )
    words = [sys.executable, "-c", script, smol.path, colours.parent / "0.png"]
    assert subprocess.run(words, check=True, capture_output=True, text=True).stdout.splitlines()[-1] == "[]"


@pytest.mark.parametrize(
    ("words", "allowed"),
    [
        ("grpo", {"grpo.py", "objectives/__init__.py"}),
        (r"\bkto\b", {"kto.py", "objectives/__init__.py"}),
        (
            "full.fine.tuning|FullWeights|FullStep",
            {"full_weights.py", "full_fine_tuning.py", "shards.py", "inherit.py", "trainer.py"},
        ),
    ],
)
def test_only_its_own_files_and_the_registries_name_a_kind_of_training(words, allowed):
    allowed = (*allowed, "core/options.py", "core/config.py", "core/combinations.py", "peer_flags.py")
    naming = [
        str(file)
        for file in (ROOT / "mlx_stable").rglob("*.py")
        if re.search(words, ast.unparse(ast.parse(file.read_text())), re.IGNORECASE)
    ]
    assert [name for name in naming if not name.endswith(allowed)] == []
