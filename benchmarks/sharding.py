"""Full fine-tuning on two ranks in float16, against one float32 process: the losses and the peak memory."""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from benchmarks import common
from benchmarks.common import chat, write_rows

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
# Only rank 0 prints or logs, so each writes down its own peak.
RANK = """
import json, os, pathlib, mlx_stable
work = pathlib.Path(__file__).parent
result = mlx_stable.train(**json.loads((work / "options.json").read_text()))
(work / f"peak-{os.environ['MLX_RANK']}").write_text(str(result["peak_memory_bytes"]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="random weights in 32 layers of width 512, if unset")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        rows = (chat(None, f"What comes after {a}?", b) for a, b in pairwise(WORDS))
        options = {
            "model_path": arguments.model or common.small_model(work / "model", 512, 32),
            "dataset": write_rows(work / "rows", rows),
            **{"full_fine_tuning": True, "steps": arguments.steps, "cache_dir": work / "cache"},
        }
        run, alone = common.ours(work, **options, dtype="float32")
        launch = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "--hosts", "127.0.0.1"]
        launch += ["-n", "2", "--", sys.executable, work / "rank.py"]
        options |= {"dtype": "float16", "output_path": work / "two"}
        (work / "options.json").write_text(json.dumps(options, default=str))
        (work / "rank.py").write_text(RANK)
        with subprocess.Popen(list(map(str, launch)), stdin=subprocess.PIPE) as process:
            process.wait()
        two = [line for line in common.read_lines(work / "two/metrics.jsonl") if "event" not in line]
        runs = {"one process, float32": (alone, json.loads(run.output)["peak_memory_bytes"])}
        for rank in range(2):
            runs[f"rank {rank} of two, float16"] = two, int((work / f"peak-{rank}").read_text())
    lines = (
        [title, *(f"{line['loss']:.4f}" for line in log), f"{peak / 1e9:.2f} GB"]
        for title, (log, peak) in runs.items()
    )
    common.show(["loss at step", *map(str, range(1, arguments.steps + 1)), "peak"], lines)


if __name__ == "__main__":
    main()
