import ast
import importlib
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
from huggingface_hub.errors import GatedRepoError

import mlx_stable
from mlx_stable.__main__ import COMMANDS, main
from mlx_stable.core import combinations, config, options
from tests.helpers import ROOT, command, exhaustive, flags, succeed, updates

LAYERS = (
    "core data tasks models adapters processing memory session saving training evaluation reporting terminal"
)
LAYERS = [*LAYERS.split(), *sorted(COMMANDS, key=lambda name: name == "sweep")]


def test_a_run_writes_what_the_design_promises(usual, capsys):
    result = succeed("lora", **usual, steps=3)
    assert (result["steps"], result["output_path"], result["loss"]) == (
        3,
        str(usual["output_path"]),
        updates("run")[-1]["loss"],
    )
    names = {
        "adapters.safetensors",
        "adapter_config.json",
        "run.json",
        "checkpoints",
        "baseline.classifier",
        "familiar.photos",
        "report.html",
        "metrics.jsonl",
    }
    assert {path.name for path in Path("run").iterdir()} == names
    keys = (
        "step loss grad_norm learning_rate examples tokens step_seconds data_wait_seconds peak_memory_bytes"
    )
    assert set(keys.split()) <= updates("run")[0].keys()
    assert "rows/s" in capsys.readouterr().err
    for name, version in (
        ("run.json", 2),
        ("adapter_config.json", 1),
        ("checkpoints/step-0000003/state.json", 1),
    ):
        assert json.loads(Path("run", name).read_text())["format_version"] == version


def test_flags_override_a_yaml_config(usual):
    Path("run.yaml").write_text(
        "epochs: 5\nlearning-rate: 1e-3\nlr_schedule: constant\ncompile: off\ntarget_modules: [q_proj]\n"
    )
    succeed("lora", **usual | {"learning_rate": None}, config="run.yaml", steps=2)
    assert [line["learning_rate"] for line in updates("run")] == [1e-3, 1e-3]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"steps": 0}, "--steps is 0"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"learning_rate": "nan"}, "must be a number"),
        ({"batch_size": "big"}, "a whole number or auto"),
        ({"quantize": 3}, "4 or 8"),
        ({"beta": 0.5}, "--objective"),
        ({"objective": "dpo"}, "no 'rejected' answer"),
        ({"split": "test"}, "no split 'test'"),
        ({"split": "train[:x]"}, "Write it like"),
        ({"dataset": "absent.csv"}, "does not exist"),
        ({"model_path": "/absent/model"}, "is not a folder here"),
        ({"model_path": None}, "--model-path must be given"),
        ({"adapter_path": "absent"}, "does not exist"),
        ({"config": "absent.yaml"}, "absent.yaml"),
        ({"prompt": "Hm?"}, "would replace the column"),
    ],
)
def test_bad_options_exit_2_with_a_message(usual, given, words):
    status, result = command("lora", **usual | given)
    assert (status, Path("run").exists()) == (2, False)
    assert words in result["error"]


def test_a_misspelled_keyword_gets_a_suggestion():
    with pytest.raises(mlx_stable.InputError, match="Did you mean 'learning_rate'"):
        mlx_stable.train(learning_rat=1)


def test_imports_run_one_way_and_never_reach_torch():
    for file in (ROOT / "mlx_stable").rglob("*.py"):
        nodes = [
            node
            for node in ast.walk(ast.parse(file.read_text()))
            if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        imported = [
            f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            for node in nodes
            for alias in node.names
        ]
        own, libraries = file.relative_to(ROOT).parts[1], {parts[0] for parts in imported}
        assert not libraries & {"torch", "peft", "trl", *(["mlx"] if own == "data" else [])}, file
        if own in LAYERS:
            assert not {parts[1] for parts in imported if parts[0] == "mlx_stable"} & set(
                LAYERS[LAYERS.index(own) + 1 :]
            ), file


def test_every_flag_is_in_the_docs():
    page = (ROOT / "docs/commands.md").read_text()
    assert [name for name in config.names_in(*options.GROUPS) if f"`{config.flag(name)}" not in page] == []


def test_the_manuals_tables_of_refused_combinations_are_the_codes():
    section = (ROOT / "docs/commands.md").read_text().split("## Refused combinations")[1].split("\n## ")[0]
    blocks = section.replace("`", "").split("\n\n")
    tables = [block.splitlines()[2:] for block in blocks if block.startswith("|")]
    found = [[[cell.strip() for cell in line.split("|")[1:-1]] for line in table] for table in tables]
    assert found == [
        [[", ".join(firsts), second, reason] for firsts, second, reason in combinations.REFUSED],
        [[", ".join(given), ", ".join(needed)] for given, needed in combinations.NEEDED],
    ]


@pytest.mark.install
@pytest.mark.parametrize("source", [exhaustive("wheel"), "git"])
def test_an_install_outside_the_checkout_trains_and_serves_without_torch(source, usual, tmp_path):
    def run(*arguments, **how):
        return subprocess.run(
            list(map(str, arguments)), check=True, stdout=subprocess.PIPE, text=True, **how
        ).stdout

    project, pip = tmp_path / "project", [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(ROOT / "mlx_stable", project / "mlx_stable", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", project)
        (package,) = Path("dist").glob("*.whl")
    else:
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
            run(
                "git",
                "-c",
                "user.name=test",
                "-c",
                "user.email=test@example.invalid",
                "-c",
                "commit.gpgsign=false",
                *step,
                cwd=project,
            )
        package = f"git+{project.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", "site", package)
    Path("site/sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path / "site") in run(
        sys.executable, "-c", "import mlx_stable; print(mlx_stable.__file__)", env=environment
    )
    assert (
        json.loads(
            run(
                sys.executable,
                "site/bin/mlx-stable",
                "lora",
                "--json",
                *flags(usual),
                "--steps",
                2,
                env=environment,
            )
        )["steps"]
        == 2
    )

    @contextmanager
    def listening(*arguments):
        """Yields the address that ends the command's first line."""
        words = [sys.executable, "site/bin/mlx-stable", *map(str, arguments), "--port", "0"]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=environment) as process:
            try:
                yield process.stdout.readline().split()[-1]
            finally:
                process.terminate()

    with httpx2.Client(follow_redirects=True, timeout=60, trust_env=False) as http:
        with listening("serve", "--adapter-path", usual["output_path"]) as address:
            photo = usual["dataset"].with_name("0.png").read_bytes()
            row = http.post(f"{address}/predict", files={"image": photo}).json()
            assert row["answer"] in ("red", "green", "blue")
        with listening(
            "studio", usual["dataset"], "--model-path", usual["model_path"], "--no-browser"
        ) as address:
            assert "<title>" in (page := http.get(address)).text
            assert "import" in http.get(page.url.join("/page/main.js")).text


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_an_example_and_shows_defaults(name, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(f"mlx_stable.{name}").main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith(f"Example: mlx-stable {name}")
    assert "(default: " in text or name == "doctor"


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["lora", "--learning-rat", "1"], "Did you mean '--learning-rate'?"),
        (["eval", "--adapter_path=a"], "Did you mean '--adapter-path'?"),
        (["evl"], "Did you mean 'eval'?"),
        (["train"], "Did you mean 'lora'?"),
        (["lora", "--prompt", "What", "is"], "Put quotes around"),
    ],
)
def test_a_mistyped_flag_or_command_gets_a_suggestion(words, hint, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mlx-stable", *words])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert hint in capsys.readouterr().err


def test_text_that_the_terminal_cannot_show_is_spelled_out():
    Path("rows.jsonl").write_text(json.dumps({"question": "Where?", "answer": "caf\u00e9"}))
    words = [sys.executable, "-m", "mlx_stable.check", "--dataset", "rows.jsonl"]
    ended = subprocess.run(words, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert ended.returncode == 0
    assert rb"caf\xe9" in ended.stdout


def test_a_flag_that_is_given_twice_with_two_values_gets_a_warning(colours, capsys):
    succeed("check", "--seed", "1", "--split", "train", dataset=colours, seed=2, split="train")
    assert [line for line in capsys.readouterr().err.splitlines() if "twice" in line] == [
        "Warning: --seed is given twice, as '1' and as '2'. Only '2' is used."
    ]


def failures_of_the_hub():
    request = httpx2.Request("GET", "https://example.invalid")
    gated = GatedRepoError("401", response=httpx2.Response(401, request=request))
    return [(gated, "is gated. Accept its licence"), (httpx2.RemoteProtocolError("peer closed"), "broke off")]


@pytest.mark.parametrize(("error", "words"), failures_of_the_hub())
@pytest.mark.parametrize("option", ["model_path", "adapter_path", "dataset"])
def test_a_gated_or_dropped_download_says_what_to_do(usual, monkeypatch, option, error, words):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", fail)
    monkeypatch.setattr("datasets.load_dataset", fail)
    status, result = command("lora", **usual | {option: "owner/name"})
    assert (status, words in result["error"]) == (2, True)
