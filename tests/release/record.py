"""Writes a release's fixtures: `python -m tests.release.record FOLDER`, with that release installed.

The model and the photos are those in 0.1.0/. Absolute paths become relative, an export's hashes follow
that edit, and reports are left out. Nothing else that the release wrote is changed.
"""

import importlib
import io
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path

import mlx_stable
from mlx_stable.__main__ import COMMANDS
from mlx_stable.core import storage
from mlx_stable.terminal import peer_flags
from tests.helpers import command, losses, read_jsonl, succeed, updates, write_jsonl
from tests.release.runs import RUNS_0_2_0, SWEEP, SWEEP_RATES, TASKS

SHARED_INPUTS = Path(__file__).with_name("0.1.0")
REWARD = "def length(completions, **_):\n    return [len(text) for text in completions]\n"
SHORT = {"max_new_tokens": 24}


def copy_shared_inputs(folder):
    for name in ("model", "photos"):
        shutil.copytree(SHARED_INPUTS / name, folder / name)


def write_inputs():
    Path("reward.py").write_text(REWARD)
    answers = {
        "text": lambda colour: {"answer": f"It is {colour}."},
        "json": lambda colour: {"answer": {"c": colour}},
        "detection": lambda colour: {"objects": [{"label": colour, "bbox": [2, 2, 12, 10]}]},
    }
    for task, answer in answers.items():
        photos = sorted(Path("photos").glob("*/*"))
        write_jsonl(
            Path(f"{task}.jsonl"), [{"image": str(path)} | answer(path.parent.name) for path in photos]
        )


def stop_after_step_4(record):
    if record.get("step") == 4:
        raise KeyboardInterrupt


def flags_of(name):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        importlib.import_module(f"mlx_stable.{name}").main(["--help"])
    lines = re.findall(r"^  (-.*?)(?:  |$)", output.getvalue(), re.M)
    return sorted({flag for line in lines for flag in re.findall(r"--[a-z-]+", line)})


def record_runs(scratch):
    pinned = {"losses": {}, "log_keys": {}}
    for name, options in RUNS_0_2_0.items():
        mlx_stable.train(**options, output_path=scratch / name)
        pinned["losses"][name] = losses(scratch / name)
        pinned["log_keys"][name] = sorted(updates(scratch / name)[0])
    for name in ("grpo", "full"):
        with suppress(KeyboardInterrupt):
            mlx_stable.train(**RUNS_0_2_0[name], output_path=f"stopped-{name}", callbacks=[stop_after_step_4])
    return pinned


def record_sweep(scratch):
    """The sweep is stopped in its third trial, before the fourth has begun."""
    result = succeed("sweep", *SWEEP_RATES, **SWEEP, output_path=scratch / "sweep")
    waiting = [True]

    def stop(event, details):
        if event == "open" and waiting and str(details[0]).endswith("trial-03/report.html"):
            waiting.clear()
            os.kill(os.getpid(), signal.SIGINT)

    sys.addaudithook(stop)
    assert command("sweep", *SWEEP_RATES, **SWEEP, output_path="stopped-sweep")[0] == 130
    return result


def record_task(task):
    boxes = {"box_format": "xyxy", "box_style": "plain"} if task == "detection" else {}
    results = {"lora": succeed("lora", **TASKS[task] | boxes, output_path=task)}
    shutil.rmtree(f"{task}/checkpoints")
    Path(task, "metrics.jsonl").unlink()
    data = {"dataset": TASKS[task]["dataset"], "box_format": boxes.get("box_format")}
    results["eval"] = succeed("eval", adapter_path=task, **data, **SHORT)
    results["predict"] = succeed("predict", "photos", adapter_path=task, **SHORT)
    return results | {"eval_rows": read_jsonl(results["eval"]["predictions_path"])}


def record_answer_files():
    """Each is cut inside its seventh row, as a kill would leave it."""
    for name, whole_lines in (("half.csv", 7), ("half.jsonl", 6)):
        succeed("predict", "photos", adapter_path="label", output_path=name, **SHORT)
        lines = Path(name).read_bytes().splitlines(keepends=True)
        Path(name).write_bytes(b"".join(lines[:whole_lines]) + lines[whole_lines][:25])


def record(scratch):
    write_inputs()
    pinned = record_runs(scratch) | {"tasks": {task: record_task(task) for task in TASKS}}
    record_answer_files()
    data = {name: TASKS["label"][name] for name in ("model_path", "dataset", "prompt")}
    results = {
        "sweep": record_sweep(scratch),
        "export": succeed("export", adapter_path="label", format="merged", output_path="exported"),
        "check": succeed("check", **data, suspects=True, validation_fraction=0.25, preview=scratch),
        "probe": succeed("probe", **data),
        "doctor": succeed("doctor", model_path="model") | {"system": ""},
    }
    logits = mlx_stable.load_model("exported", "float32").logits(input_ids=[[1, 60, 70]])
    return pinned | {
        "results": results,
        "exported_logits": logits[0, -1, :16].tolist(),
        "flags": {name: flags_of(name) for name in COMMANDS},
        "peer_flags": sorted(peer_flags.NAMES),
    }


def main():
    folder = Path(sys.argv[1]).resolve()
    shutil.rmtree(folder, ignore_errors=True)
    copy_shared_inputs(folder)
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        pinned = json.dumps(record(Path(scratch)), separators=(",", ":"))
        Path("expected.json").write_text(pinned.replace(f"{scratch}/", "") + "\n")
    for name in ("model", "photos"):
        shutil.rmtree(name)
    for report in folder.rglob("*.html"):
        report.unlink()
    for file in [*folder.rglob("*.json"), *folder.rglob("*.md")]:
        file.write_text(file.read_text().replace(f"{folder}/", ""))
    for manifest in folder.rglob("export.json"):
        content = json.loads(manifest.read_text())
        for name in content["exported_files"]:
            content["exported_files"][name] = storage.digest_files([manifest.with_name(name)])
        storage.write_json(manifest, content)


if __name__ == "__main__":
    main()
