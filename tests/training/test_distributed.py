"""Two ranks on loopback."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests import processes, surgery
from tests.helpers import (
    adapter_vector,
    assert_close,
    events,
    flags,
    losses,
    succeed,
    text_rows,
    updates,
    write_jsonl,
)


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


def two_ranks(options, second=None, signal_at=(None, None), command="lora"):
    hosts = Path("hosts.json").absolute()
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(2)]))
    return [
        processes.start(
            flags(own),
            f"rank{rank}.log",
            {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hosts)},
            signal_at[rank],
            command,
        )
        for rank, own in enumerate([options, options | (second or {})])
    ]


def statuses(children):
    return [processes.finish(child) for child in children]


@pytest.fixture
def run(models, tmp_path):
    # Nine rows in batches of four leave a last batch that one rank has no part of.
    data = write_jsonl(tmp_path / "rows.jsonl", text_rows(9))
    return {
        "model_path": models("qwen2").path,
        "dataset": data,
        "output_path": tmp_path / "run",
        "epochs": 2,
        "dtype": "float32",
        "learning_rate": 1e-3,
    }


def assert_same_as_one_process(run, tolerance=1e-4):
    succeed("lora", **run | {"output_path": "alone"})
    for key in ("loss", "examples", "tokens"):
        assert_close(*([line[key] for line in updates(at)] for at in ("run", "alone")), tolerance)
    assert_close(adapter_vector("run"), adapter_vector("alone"), tolerance)


def test_mlx_launch_matches_one_process_and_prints_one_result(run):
    launcher = [
        Path(sys.executable).with_name("mlx.launch"),
        "--backend",
        "ring",
        "--hosts",
        "127.0.0.1",
        "-n",
        "2",
    ]
    arguments = [
        *launcher,
        "-p",
        str(free_ports(1)[0]),
        "--",
        sys.executable,
        "-m",
        "mlx_stable.lora",
        "--json",
        *flags(run),
    ]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
    assert json.loads(output)["steps"] == 6
    assert sum(line["examples"] for line in updates("run")) == 18
    assert_same_as_one_process(run)


def test_only_rank_0_writes_and_validation_is_shared(run, tmp_path):
    run |= {"validation_dataset": run["dataset"], "samples": 1}
    assert statuses(two_ranks(run, {"output_path": tmp_path / "other"})) == [0, 0]
    assert not (tmp_path / "other").exists()
    assert_same_as_one_process(run)
    assert_close(
        *([event["validation_loss"] for event in events(at, "validation")] for at in ("run", "alone"))
    )


@pytest.mark.parametrize("objective", ["dpo", "orpo"])
def test_preference_tuning_matches_one_process(run, objective):
    write_jsonl(
        run["dataset"],
        [{"prompt": r["question"], "chosen": r["answer"], "rejected": "no"} for r in text_rows(9)],
    )
    assert statuses(two_ranks(run | {"objective": objective})) == [0, 0]
    assert_same_as_one_process(run | {"objective": objective})


def test_grpo_matches_one_process(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def odd(completion_ids, **_): return [i[0] % 2 for i in completion_ids]"
    )
    run |= {"objective": "grpo", "reward": f"{tmp_path}/mine.py:odd", "max_new_tokens": 2, "epochs": 1}
    assert statuses(two_ranks(run)) == [0, 0]
    assert_same_as_one_process(run, 1e-3)
    assert [line["reward"] for line in updates("run")] == [line["reward"] for line in updates("alone")]


def test_a_nan_on_one_rank_leads_both_to_the_same_decision(run, models, tmp_path):
    rows = text_rows(8)
    rows[5]["question"] = "What is ~ here?"
    write_jsonl(run["dataset"], rows)
    run["model_path"] = surgery.poisoned(models("qwen2"), tmp_path / "poisoned", "~")
    assert statuses(two_ranks(run)) == [0, 0]
    assert [event["row"] for event in events("run", "row_skipped")] == [6, 6]
    assert_same_as_one_process(run)


def test_an_overflow_in_float16_is_repaired_on_both(run, tmp_path):
    factors = {"1.mlp.gate_proj.weight": 300, "1.mlp.up_proj.weight": 300, "1.mlp.down_proj.weight": 1e-3}
    run |= {
        "model_path": surgery.scaled(run["model_path"], tmp_path / "loud", factors),
        "dtype": "float16",
        "learning_rate": 1e-5,
    }
    assert statuses(two_ranks(run)) == [0, 0]
    assert [event["module"] for event in events("run", "promoted")] == ["model.layers.1.mlp"]
    assert_same_as_one_process(run, 0.01)


@pytest.mark.parametrize("ranks_after", [1, 2])
def test_when_a_rank_is_killed_the_other_exits_and_the_run_resumes(run, ranks_after):
    run["save_every"] = 2
    kill = (signal.SIGKILL, str(run["output_path"] / "metrics"), 8)
    assert statuses(two_ranks(run, signal_at=(kill, None))) == [-signal.SIGKILL, 2]
    assert "lost another rank" in Path("rank1.log").read_text()
    assert 2 <= len(losses("run")) < 6
    if ranks_after == 2:
        assert statuses(two_ranks(run | {"resume": True})) == [0, 0]
    else:
        succeed("lora", **run, resume=True)
    assert_same_as_one_process(run)


def test_a_rank_that_goes_silent_is_given_up_on(run):
    freeze = (signal.SIGSTOP, str(run["output_path"] / "metrics"), 5)
    first, second = two_ranks(run | {"peer_timeout": 6}, signal_at=(freeze, None))
    try:
        assert processes.finish(second) == 2
    finally:
        first.kill()
    assert "--peer-timeout" in Path("rank1.log").read_text()


def test_ranks_with_different_data_are_refused(run, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", text_rows(8))
    assert statuses(two_ranks(run, {"dataset": other})) == [2, 2]
    assert "From rank 0 to rank 1, the train data" in Path("rank0.log").read_text()


def test_the_probe_reports_communication(run):
    assert statuses(two_ranks(run, command="probe")) == [0, 0]
    assert json.loads(Path("rank0.json").read_text())["stages"]["first_epoch"]["communication"] > 0
