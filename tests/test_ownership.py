"""Files that we did not write stay, whatever the command."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from mlx_stable.core import ownership
from tests.helpers import ROOT, command, picture, succeed, updates


def plant(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"my own {name}")
        os.utime(name, (0, 0))
    return names


def are_intact(names):
    return all(Path(name).is_file() and Path(name).read_text() == f"my own {name}" for name in names)


def test_overwrite_keeps_a_checkpoints_folder_that_was_never_ours(usual):
    mine = plant("run/checkpoints/epoch-3.ckpt", "run/checkpoints/step-0000001/model.pt")
    succeed("lora", **usual, steps=3, save_every=1, keep_checkpoints=1, overwrite=True)
    assert are_intact(mine)


def test_overwrite_keeps_a_copy_of_our_checkpoint_under_the_users_name(usual):
    succeed("lora", **usual, steps=2)
    shutil.copytree("run/checkpoints/step-0000002", "run/checkpoints/favourite")
    mine = plant("run/checkpoints/step-0000002/notes.txt")
    succeed("lora", **usual, steps=2, seed=1, overwrite=True)
    assert are_intact(mine)
    assert len(list(Path("run/checkpoints/favourite").iterdir())) == 4
    before = updates("run")
    succeed("lora", output_path="run", resume=True)
    assert updates("run") == before


def test_another_tools_adapter_is_refused_by_name(usual):
    Path("run").mkdir()
    save_file({"layers.0.q_proj.lora_a": np.ones((2, 2))}, "run/adapters.safetensors")
    before = Path("run/adapters.safetensors").read_bytes()
    status, result = command("lora", **usual, steps=1, overwrite=True)
    assert (status, "adapters.safetensors is in the way" in result["error"]) == (2, True)
    assert Path("run/adapters.safetensors").read_bytes() == before


def test_export_replaces_only_the_earlier_export(train):
    train(steps=1)
    usual = {"adapter_path": "run", "output_path": "out", "overwrite": True}
    succeed("export", **usual, format="merged")
    mine = plant("out/.git/HEAD", "out/notes.txt", "out/scores.json")
    succeed("export", **usual, format="peft")
    assert are_intact(mine)
    assert not list(Path("out").glob("model*"))
    Path("out/README.md").write_text(edited := Path("out/README.md").read_text() + "How I trained it.")
    status, result = command("export", **usual, format="peft")
    assert (status, "README.md is in the way" in result["error"]) == (2, True)
    assert Path("out/README.md").read_text() == edited


@pytest.mark.parametrize("name", ["report.html", "predictions.jsonl"])
def test_eval_replaces_its_own_files_and_refuses_those_of_others(smol, colours, name):
    usual = {"model_path": smol.path, "dataset": colours, "split": "train[:1]", "max_new_tokens": 1}
    for _ in range(2):
        succeed("eval", **usual, output_path="scores")
    mine = plant(f"scores/{name}")
    status, result = command("eval", **usual, output_path="scores")
    assert (status, f"{name} is in the way" in result["error"], are_intact(mine)) == (2, True, True)


def test_a_preview_replaces_a_preview_and_never_a_photo(colours):
    succeed("check", dataset=colours, preview="seen")
    succeed("check", dataset=colours, split="train[:1]+train[:3]", preview="seen")
    picture(77).save("seen/2-1.png")
    before = Path("seen/2-1.png").read_bytes()
    status, result = command("check", dataset=colours, preview="seen")
    assert (status, "2-1.png is in the way" in result["error"]) == (2, True)
    assert Path("seen/2-1.png").read_bytes() == before


def test_the_cache_evicts_only_its_entries(train):
    mine = plant(
        "store/features/a.features", f"store/features/{'0' * 32}.features", "store/features/b.partial"
    )
    train(epochs=1, cache_dir="store")
    train(epochs=1, cache_dir="store", cache_size_gb=1e-9, overwrite=True)
    assert are_intact(mine)
    assert len(list(Path("store/features").iterdir())) == len(mine)


FOLDERS = [
    *("run", "run/checkpoints", "run/checkpoints/.partial", "run/checkpoints/best", "run/eval"),
    *(f"run/checkpoints/step-000000{step}" for step in range(1, 5)),
    *("run/tensorboard", "out", "out/.git", "seen", "store", "store/features", "store/downloads"),
]
NAMES = ["notes.txt", ".draft.partial", "old.features", "weights.safetensors", "events.out.tfevents.1.mine"]
OUR_NAMES = [
    *("run/report.html", "run/run.json", "run/metrics.jsonl", "run/adapter_config.json", "run/checkpoints"),
    *("run/eval/report.html", "run/eval/predictions.jsonl", "run/checkpoints/step-0000004/state.json"),
    *("out/README.md", "out/config.json", "out/export.json", "seen/1-1.png", "store/images-v1.sqlite"),
]


@pytest.mark.parametrize("seed", range(6))
def test_foreign_files_scattered_through_every_output_folder_stay_intact(usual, seed):
    random, mine = np.random.default_rng(seed), set()
    Path("aside").mkdir()
    data = {"dataset": usual["dataset"], "split": "train[:2]", "cache_dir": "store"}
    run = usual | data | {"save_every": 1, "keep_checkpoints": 1, "cache_size_gb": 1e-5}
    export = {"adapter_path": "run", "output_path": "out", "overwrite": True}
    commands = [
        ("lora", run | {"steps": 2, "overwrite": True, "report_to": "tensorboard"}),
        ("export", export | {"format": "peft"}),
        ("eval", data | {"adapter_path": "run", "max_new_tokens": 1}),
        ("check", data | {"preview": "seen"}),
        ("lora", run | {"resume": True}),
        ("probe", run | {"probe_steps": 1, "probe_repeats": 2}),
        ("export", export | {"format": "merged"}),
        ("lora", run | {"steps": 4, "overwrite": True, "max_image_size": 20}),
    ]
    for name, options in commands:
        folders = [folder for folder in FOLDERS if not folder.startswith("out") or Path("out").exists()]
        places = [f"{random.choice(folders)}/{random.choice(NAMES)}" for _ in range(8)]
        # In half of the cases, one of our own names is taken too.
        ours = [name for name in OUR_NAMES if not name.startswith("out") or Path("out").exists()]
        places += random.choice(ours, seed % 2).tolist()
        free = [p for p in places if not os.path.lexists(p) and not any(map(Path.is_file, Path(p).parents))]
        mine.update(name for place in free if not Path(place).is_dir() for name in plant(place))
        status, result = command(name, **options)
        if status:
            # Only a file under one of our own names is a reason to refuse. Moved aside, it no longer is.
            assert seed % 2, result
            assert are_intact(mine), name
            for taken in mine & set(OUR_NAMES):
                Path(taken).rename(Path("aside", str(len(list(Path("aside").iterdir())))))
            mine -= set(OUR_NAMES)
            succeed(name, **options)
        assert are_intact(mine), name


def test_only_the_modules_that_hold_the_rule_remove_anything():
    removing = re.compile(r"\.(unlink|rmtree|rmdir)\(|os\.(remove|replace)\(")
    sources = (ROOT / "mlx_stable").rglob("*.py")
    assert {file.name for file in sources if removing.search(file.read_text())} == {
        "ownership.py",
        "storage.py",
    }


@pytest.mark.parametrize("home", [".", "out"])
def test_what_a_killed_export_left_is_removed_and_a_live_ones_is_not(train, home):
    train(steps=1)
    plant(f"{home}/.{'a' * 32}.partial/model.safetensors")
    with ownership.scratch_folder(Path("run")) as live:
        live = live.rename(live.name)
        succeed("export", adapter_path="run", format="peft", output_path="out")
        assert list(Path().rglob("*.partial")) == [live]
