import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mlx_stable
from tests.helpers import ROOT, succeed
from tests.tiny import edit_json

SCRIPT = """
from pathlib import Path
import mlx_stable

steps: int = mlx_stable.train(model_path=Path("m"), target_modules=["q_proj"], callbacks=[print])["steps"]
share: float | None = mlx_stable.evaluate(dataset=[{}], output_path="b")["base"]["exact_match"]
mlx_stable.train(learning_rat=1.0)
mlx_stable.train(lr_schedule="cosin")
mlx_stable.evaluate(learning_rate=1.0)
mlx_stable.train()["stps"]
"""


def test_mypy_checks_the_keywords_and_results_in_a_users_script():
    Path("script.py").write_text(SCRIPT)
    arguments = ["--follow-imports=silent", "--ignore-missing-imports", "--no-site-packages", "script.py"]
    environment = os.environ | {"MYPYPATH": str(ROOT)}
    report = subprocess.run(
        [sys.executable, "-m", "mypy", *arguments], env=environment, capture_output=True, text=True
    ).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error" in line] == ["7", "8", "9", "10"]
    assert 'did you mean "learning_rate"' in report


def test_help_shows_each_keyword_with_its_default():
    assert inspect.signature(mlx_stable.train).parameters["learning_rate"].default == 2e-4


def test_evaluate_returns_what_eval_prints(train, colours):
    train(steps=1)
    options = {"adapter_path": "run", "dataset": colours, "split": "train[:2]", "max_new_tokens": 1}
    result, printed = mlx_stable.evaluate(**options), succeed("eval", **options)
    assert result.keys() == printed.keys()
    assert (type(result), result["loss"], result["seen_in_training"]) == (dict, printed["loss"], 2)


def test_an_adapters_folder_alone_names_its_model(train, smol):
    train(steps=1, quantize=8)
    alone, both = mlx_stable.load_model("run"), mlx_stable.load_model(smol.path, adapter_path="run")
    assert np.array_equal(alone.logits(input_ids=[[1, 60]]), both.logits(input_ids=[[1, 60]]))
    edit_json(Path("run/adapter_config.json"), lambda config: config.pop("base_model"))
    with pytest.raises(mlx_stable.InputError, match="does not name its base model"):
        mlx_stable.load_model("run")
