"""The kernels of one update, counted from its graph, and the time to build that graph. A GPU feels both.

Nothing is evaluated. Where a CPU spells out an operation that Metal has one kernel for, a stand-in of one
operation takes its place on both sides. Neither side recomputes layers or compiles.
"""

import argparse
import io
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import common  # isort: skip - before MLX, for its BLAS

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import clip_grad_norm
from mlx.utils import tree_flatten, tree_map

from benchmarks import memory, mlx_vlm_peer, random_model, shapes
from benchmarks.techniques import fastest
from mlx_stable.core.config import Options
from mlx_stable.models import attention, cpu_products, ops
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.trainer import Trainer

VIEWS = {
    *("Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "Transpose", "Broadcast", "Slice"),
    *("Split", "AsStrided", "Depends", "CustomTransforms", "StopGradient", "Copy"),
}
Graphs = Callable[[], tuple[Any, Any]]
"""Builds the loss with its gradient, and then the updated weights."""


def count(outputs: Any) -> Counter[str]:
    """Metal copies each input of a concatenation with a kernel of its own."""
    mx.export_to_dot(text := io.StringIO(), *(array for _, array in tree_flatten(outputs)))
    names = dict(re.findall(r'(\d+) \[label ="([^"]+)"', text.getvalue()))
    joined = [node for node in re.findall(r'" -> (\d+)', text.getvalue()) if names[node] == "Concatenate"]
    found = Counter(name for name in names.values() if name not in {*VIEWS, "Concatenate"})
    return found + Counter(Concatenate=len(joined))


def _fused(*arrays: mx.array) -> mx.array:
    """One kernel forward, in the shape of the first input, and one back."""

    @mx.custom_function
    def kernel(*arrays: mx.array) -> mx.array:
        return mx.erf(mx.depends(arrays[0], list(arrays[1:])))

    @kernel.vjp
    def gradient(primals: Any, cotangent: mx.array, _: Any) -> Any:
        done = mx.erf(cotangent)
        if len(arrays) == 1:
            return done
        return tuple(mx.depends(primal, [done]) for primal in primals)

    return kernel(*arrays)


@contextmanager
def as_on_metal() -> Iterator[None]:
    stand_ins = {
        "rms_norm": lambda x, *_, **__: _fused(x),
        "layer_norm": lambda x, *_, **__: _fused(x),
        "rope": lambda x, *_, **__: _fused(x),
        "scaled_dot_product_attention": lambda *arrays, **_: _fused(*arrays[:3]),
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch.object(mx.fast, name, stand_in))
        stack.enter_context(patch.object(ops, "takes_cpu_routes", lambda: False))
        stack.enter_context(patch.object(attention, "on_cpu", lambda: False))
        yield


def ours(trainer: Trainer, batch: Any) -> Graphs:
    def build() -> tuple[Any, Any]:
        totals = trainer.step.backwards["plain"](trainer.state.weights, batch, 1.0, mx.random.key(0))
        gradient = totals["gradient"] / totals["count"]
        clipped = gradient * trainer.optimizer.clipping(mx.sqrt(mx.square(gradient).sum()))
        weights, moments = trainer.optimizer.adamw(trainer.state.weights, trainer.step.moments, clipped, 0)
        return totals, [weights, *moments, mx.isfinite(weights).all()]

    return build


def peer(model: Path, batch: Any) -> Graphs:
    """Its vision tower is left out, as ours is."""
    optimizer = mlx_vlm_peer.adapt(theirs := mlx_vlm_peer.load(model))
    loss = mlx_vlm_peer.loss_of(theirs, batch.rows, with_tower=False)
    mx.eval(theirs.parameters(), state := optimizer.state)

    def build() -> tuple[Any, Any]:
        value, gradients = nn.value_and_grad(theirs, loss)()
        optimizer.state = tree_map(lambda array: array, state)
        return [value, gradients], optimizer.apply_gradients(clip_grad_norm(gradients, 1)[0], theirs)

    return build


def compare(name: str, model: Path, data: Path, dtype: str, in_detail: bool) -> Iterator[list[object]]:
    options = Options(model_path=model, dataset=data, dtype=dtype, cache_dir=data, compile="off")
    with patch.object(cpu_products, "route", lambda _: None):
        trainer = Trainer(Run(options))
        trainer.memory.load_decoder()
    batch = trainer.loader.load([0, 1, 2, 3])
    for side, build in (("ours", ours(trainer, batch)), ("mlx-vlm", peer(model, batch))):
        with as_on_metal():
            kinds, whole = count(build()[0]), count(build()).total()
            line = [f"{name}, {side}", f"{kinds.total():,}", f"{whole:,}", f"{1000 * fastest(build):.0f}"]
        yield line + [kinds.most_common()] * in_detail


def narrow_qwen(target: Path) -> Path:
    """Qwen2.5-VL-3B's 36 layers in 4 bits. A graph's operations do not depend on the widths."""
    config = shapes.QWEN2_5_VL_3B
    text = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256}
    narrow = {"text_config": config["text_config"] | text, "vision_config": config["vision_config"] | vision}
    return random_model.make(config | narrow, target, tower_layers=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--in-detail", action="store_true", help="list the kernels by kind")
    detail = parser.parse_args().in_detail
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        qwen, smol = narrow_qwen(work / "qwen"), common.small_model(work / "smol", 128, 30)
        cards = memory.write_data(memory.CASES["qwen"], qwen, work / "cards")
        rows = (common.chat(cards / f"{n}.jpg", common.TRASH_PROMPT, "glass") for n in range(4))
        photos = common.write_rows(work / "photos", rows)
        cases = [
            ("SmolVLM-256M", smol, photos, common.DTYPE),
            ("Qwen2.5-VL-3B in 4 bits", qwen, cards, "bfloat16"),
        ]
        header = ["model", "loss and gradient", "with the optimizer", "ms to build"]
        common.show(header, (line for case in cases for line in compare(*case, detail)))


if __name__ == "__main__":
    main()
