"""Writes the fixtures of a release: `python -m tests.release.record FOLDER`, with that release installed.

The only edit to what the release wrote is that absolute paths become relative.
"""

import importlib
import io
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path

import mlx_stable
from tests import tiny
from tests.helpers import COLOURS, losses, picture, succeed, updates, write_jsonl
from tests.release.runs import RUNS


def write_inputs(scratch):
    smol = tiny.load("idefics3", scratch)
    smol.save(smol.reference().bfloat16(), Path("model"))
    names, pairs = list(COLOURS), []
    for number in range(12):
        path = Path("photos", names[number % 3], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(number, (20 + 4 * (number % 2), 14), COLOURS[names[number % 3]]).save(path)
        pairs.append({"image": str(path), "chosen": names[number % 3], "rejected": names[(number + 1) % 3]})
    write_jsonl(Path("pairs.jsonl"), pairs)


def stop_after_step_4(record):
    if record.get("step") == 4:
        raise KeyboardInterrupt


def flags_of(name):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        importlib.import_module(f"mlx_stable.{name}").main(["--help"])
    lines = re.findall(r"^  (-.*?)(?:  |$)", output.getvalue(), re.M)
    return sorted({flag for line in lines for flag in re.findall(r"--[a-z-]+", line)})


def record(scratch):
    write_inputs(scratch)
    pinned = {}
    for name, options in RUNS.items():
        mlx_stable.train(**options, output_path=scratch / name)
        pinned[name] = losses(scratch / name)
    with suppress(KeyboardInterrupt):
        mlx_stable.train(**RUNS["sft"], output_path="stopped", callbacks=[stop_after_step_4])
    data = {name: RUNS["sft"][name] for name in ("model_path", "dataset", "prompt")}
    results = {
        "lora": succeed("lora", **RUNS["sft"], output_path="finished"),
        "eval": succeed("eval", adapter_path="finished", dataset="photos", max_new_tokens=3),
        "export": succeed("export", adapter_path="finished", format="peft", output_path="exported"),
        "check": succeed("check", **data),
        "probe": succeed("probe", **data),
        "doctor": succeed("doctor", model_path="model"),
    }
    logits = mlx_stable.load_model("model", "float32", "finished").logits(input_ids=[[1, 60, 70]])
    return {
        "losses": pinned,
        "logits": logits[0, -1, :16].tolist(),
        "flags": {name: flags_of(name) for name in results},
        "results": results | {"doctor": results["doctor"] | {"system": ""}},
        "log_keys": sorted(updates("finished")[0]),
    }


def main():
    folder = Path(sys.argv[1]).resolve()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        Path("expected.json").write_text(json.dumps(record(Path(scratch)), indent=1) + "\n")
    for file in [*folder.rglob("*.json"), *folder.rglob("*.html")]:
        file.write_text(file.read_text().replace(f"{folder}/", ""))


if __name__ == "__main__":
    main()
