"""A GRPO update, ours against mlx-vlm's, with the CPU's own routes and the feature cache off."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.peers import SETTINGS, TARGETS, trash_photos

# Answers to it run past the limit, so they are equally long on both sides.
PROMPT = "Describe this photo in three long sentences."
REWARD = "def by_place(completions, **_):\n    return [float(place) for place in range(len(completions))]\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with trashnet/")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8, help="in each answer")
    parser.add_argument("--updates", type=int, default=2, help="of one photo each; the last is timed")
    given = parser.parse_args()
    common.avoid_cpu_routes()
    with tempfile.TemporaryDirectory() as name:
        work, photos = Path(name), trash_photos(given.data.resolve() / "trashnet", given.updates)
        model, log = common.real_model(work), work / "progress.jsonl"
        data = common.write_rows(work / "rows", ({"images": [str(p)], "prompt": PROMPT} for p, _ in photos))
        (rewards := work / "rewards.py").write_text(REWARD)
        both = {"epochs": 1, "batch_size": 1, "group_size": given.group_size, **SETTINGS}
        own = {"model_path": model, "dataset": data, "objective": "grpo", "reward": f"{rewards}:by_place"}
        _, lines = common.ours(work, **both, **own, max_new_tokens=given.tokens, no_feature_cache=True)
        theirs = {
            **{"model": model, "data": data, "algorithm": "grpo", "max_completion_length": given.tokens},
            **{"reward_functions_file": rewards, "reward_functions": "by_place", "no_grad_checkpoint": True},
            **{"steps_per_report": 1, "progress_file": log, "output_path": work / "mlx-vlm"},
        }
        command = [sys.executable, "-m", "mlx_vlm.train", *common.flags(both | theirs), "--target-modules"]
        common.timed([*command, *TARGETS], work / "mlx-vlm.log")
        peer = [line for line in common.read_lines(log) if line["event"] == "train"][-1]
    ours, other = lines[-1]["step_seconds"], peer["step_time"] + peer["data_time_per_step"]  # With sampling.
    print(f"Our answers have {lines[-1]['answer_tokens']} tokens. mlx-vlm's log ends with {peer}")
    common.show(
        ["ours", "mlx-vlm", "our speed"], [[f"{ours:.1f} s", f"{other:.1f} s", f"{other / ours:.1f}x"]]
    )


if __name__ == "__main__":
    main()
