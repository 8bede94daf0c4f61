import importlib
import io
import json
from contextlib import redirect_stdout
from datetime import date
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.numpy import load_file

from mlx_stable.adapters.inherit import with_adapter
from mlx_stable.core import config
from mlx_stable.core.ranks import ProcessGroup
from mlx_stable.memory.plan import Strategy
from mlx_stable.memory.planner import Planner
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.trainer import Trainer
from mlx_stable.training.update import Update

ROOT = Path(__file__).parents[1]
TODAY = date(2026, 1, 2)
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
QUESTION = "What colour is this?"


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def picture(seed=0, size=(40, 30), colour=(128, 128, 128)):
    noise = np.random.default_rng(seed).integers(-40, 41, (size[1], size[0], 3))
    return Image.fromarray((noise + colour).astype(np.uint8))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_colours(folder, count=12, seed=0):
    folder.mkdir(exist_ok=True)
    rows = []
    for number in range(count):
        name = list(COLOURS)[number % 3]
        picture(seed + number, (40 + 8 * (number % 2), 30), COLOURS[name]).save(folder / f"{number}.png")
        rows.append({"image": f"{number}.png", "question": QUESTION, "answer": name})
    return write_jsonl(folder / "train.jsonl", rows)


def text_rows(count=8):
    return [
        {"question": f"What is {'very ' * n}{name}?", "answer": name}
        for n, name in zip(range(count), [*COLOURS] * count, strict=False)
    ]


def mixed_rows(with_images=True):
    """Of unequal length, with one image, two of other shapes, and none."""
    rows = [
        {"image": picture(0), "question": QUESTION, "answer": "It is red."},
        {
            "image": [picture(1, (24, 50)), picture(2, (70, 33))],
            "question": "And these two?",
            "answer": "blue",
        },
        {"question": "Say something much longer than the others do.", "answer": "green, then blue, then red"},
        {"image": picture(0), "question": "Sure?", "answer": "Yes"},
    ]
    return rows if with_images else [{"question": row["question"], "answer": row["answer"]} for row in rows]


def make_trainer(**options):
    given = with_adapter(config.gather(options, config.FIELDS))
    trainer = Trainer(Run(config.Options(**given), None, ProcessGroup(60), TODAY))
    trainer.memory.load_decoder()
    return trainer


def update_of(trainer, rows):
    return Update(rows, [trainer.loader.fetch(rows)], trainer.loader)


def batch_of(trainer, rows, weights):
    """The rows as an update of one batch, with the inputs that the objective takes from the whole update."""
    update = update_of(trainer, rows)
    with trainer.adapter.using(weights):
        update.loss_inputs = trainer.objective.update_inputs(
            trainer.loader.split, rows, lambda function: function(next(update.batches(len(rows))))
        )
    (batch,) = update.batches(len(rows))
    return batch


def random_weights(adapter, seed=0, size=0.1):
    """With B non-zero, so that every matrix has an effect and a gradient."""
    return adapter.base + size * mx.random.normal(adapter.base.shape, key=mx.random.key(seed))


def loss_and_gradient(trainer, rows, weights, scale=1.0):
    """Means over the rows' supervised tokens, or over their pairs."""
    batch = batch_of(trainer, rows, weights)
    totals = trainer.step.backward_for(batch)(weights, batch, scale, mx.random.key(0))
    return float(totals["loss"] / totals["count"]), np.array(totals["gradient"] / totals["count"])


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)


def flags(options):
    given = {config.flag(name): v for name, v in options.items() if v is not None and v is not False}
    return [
        str(part) for flag, value in given.items() for part in ([flag] if value is True else [flag, value])
    ]


def command(name, *arguments, **options):
    """The exit status and what --json printed."""
    with redirect_stdout(io.StringIO()) as output:
        status = importlib.import_module(f"mlx_stable.{name}").main(["--json", *arguments, *flags(options)])
    return status, json.loads(output.getvalue())


def succeed(name, *arguments, **options):
    status, result = command(name, *arguments, **options)
    assert status == 0, result
    return result


def dump(dataset, **options):
    """What each usable row became, with `check`'s warnings and problems as text."""
    if isinstance(dataset, list):
        dataset = write_jsonl(Path("rows.jsonl"), dataset)
    Path("dump.jsonl").unlink(missing_ok=True)
    _, result = command("check", dataset=dataset, dump="dump.jsonl", **options)
    if "error" in result:
        return [], [], [result["error"]]
    found = (
        [f"row {one['row']}: {one['message']}" for one in result[kind]] for kind in ("warnings", "problems")
    )
    return read_jsonl("dump.jsonl"), *found


def chat(*turns, **columns):
    """Turns are text, or a dict of the message's keys. They alternate, starting with the user."""
    messages = [
        {"role": ("user", "assistant")[place % 2]} | (turn if isinstance(turn, dict) else {"content": turn})
        for place, turn in enumerate(turns)
    ]
    return {"messages": messages} | columns


def updates(folder):
    return [line for line in read_jsonl(Path(folder) / "metrics.jsonl") if "event" not in line]


def losses(folder):
    return [line["loss"] for line in updates(folder)]


def events(folder, kind):
    return [line for line in read_jsonl(Path(folder) / "metrics.jsonl") if line.get("event") == kind]


def adapter_vector(folder):
    matrices = load_file(Path(folder) / "adapters.safetensors")
    return np.concatenate([matrices[name].ravel() for name in sorted(matrices)])


def download(name):
    try:
        return Path(
            snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"])
        )
    except OSError as error:
        pytest.skip(f"{name} did not download: {error}")


def force_plan(monkeypatch, rows_at_once=None, on_disk=False, **how):
    """Make every run take this strategy. `on_disk` leaves the whole decoder there."""

    def choose(planner, recorded=None):
        size, parts = planner.options.batch_size, len(planner.footprint.parts) if on_disk else 0
        strategy = Strategy(rows_at_once or min(size, planner.rows), parts_on_disk=parts, **how)
        return planner.plan_for(size, strategy, 10**11)

    monkeypatch.setattr(Planner, "choose", choose)


FROM_DISK = {"backward": "layer_by_layer", "on_disk": True, "keeps_tower": False}
