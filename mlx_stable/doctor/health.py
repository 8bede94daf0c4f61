"""What `doctor` reports: versions, the BLAS, numerics, and a model's headroom in float16."""

import platform
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, requires, version
from typing import Any

import mlx.core as mx
from packaging.requirements import Requirement

from mlx_stable import __version__
from mlx_stable.core import blas, events
from mlx_stable.core.config import Options
from mlx_stable.doctor import numerics
from mlx_stable.doctor.rehearsal import rehearse
from mlx_stable.models.precision import FLOAT16_MAX, device_name, resolve_dtype
from mlx_stable.probe import device
from mlx_stable.session import sample_chat
from mlx_stable.session.session import Session
from mlx_stable.training.stability.trace import tracing

_OLDEST_MACOS = 14
_LIBRARIES = ("mlx", "mlx-lm", "mlx-vlm", "transformers", "datasets", "numpy", "pillow")


def examine(options: Options) -> dict[str, Any]:
    checks = [*_macos(), *_versions(), _blas(), _float32_products(), *numerics.check_all(), *rehearse()]
    system = f"{platform.platform(terse=True)} {platform.machine()}, Python {platform.python_version()}"
    result = {"version": __version__, "system": system, "device": device_name(), "checks": checks}
    result["automatic_dtype"] = resolve_dtype("auto")
    return result | ({"headroom": _headroom(options)} if options.model_path else {})


def _macos() -> Iterator[dict[str, Any]]:
    if release := platform.mac_ver()[0]:
        passed = int(release.partition(".")[0]) >= _OLDEST_MACOS
        detail = release if passed else f"{release}, but MLX needs {_OLDEST_MACOS} or later"
        yield {"name": "macOS version", "passed": passed, "detail": detail}


def _float32_products() -> dict[str, Any]:
    passed = not numerics.rounds_float32_products()
    fault = "rounded to TF32. Unset MLX_ENABLE_TF32, and import mlx_stable before using MLX."
    return {"name": "float32 products", "passed": passed, "detail": "full precision" if passed else fault}


def _versions() -> Iterator[dict[str, Any]]:
    try:
        wanted = {one.name: one.specifier for one in map(Requirement, requires("mlx-stable") or [])}
    except PackageNotFoundError:  # The package runs from a checkout that was never installed.
        wanted = {}
    for name in _LIBRARIES:
        passed = name not in wanted or wanted[name].contains(version(name), prereleases=True)
        detail = version(name) if passed else f"{version(name)}, but needs {wanted[name]}"
        yield {"name": f"{name} version", "passed": passed, "detail": detail}


def _blas() -> dict[str, Any]:
    speed = f"{device.matmul_peak(mx.float32) / 1e9:,.0f} GFLOP/s in float32"
    advice = blas.advice()
    return {"name": "BLAS", "passed": advice is None, "detail": f"{speed}. {advice or ''}".strip()}


def _headroom(options: Options) -> list[dict[str, Any]]:
    """The largest value that each layer's blocks would hold in half precision, measured in float32."""
    session = Session(replace(options, dtype="float32"), cast=False)
    model = session.model
    with tracing(model) as trace, events.phase("Measuring the headroom"):
        mx.eval(model.row_logits([sample_chat.encode(model, *sample_chat.chat(session.folder))]), trace.peaks)
    layers: dict[str, tuple[float, str]] = {}
    for block, peak in trace.block_peaks().items():
        layer = match[0] if (match := re.match(r".*\.\d+(?=\.)", block)) else block
        layers[layer] = max(layers.get(layer, (0.0, "")), (min(peak, 1e38), block))
    return [
        {"layer": layer, "block": block, "peak": peak, "headroom": FLOAT16_MAX / max(peak, 1e-6)}
        for layer, (peak, block) in layers.items()
    ]


def show(result: dict[str, Any]) -> None:
    events.say(f"mlx_stable {result['version']} on {result['device']}, {result['system']}")
    events.say(f"--dtype auto is {result['automatic_dtype']} here.\n")
    described, measured = [], []
    for check in result["checks"]:
        outcome = [check["name"], "ok" if check["passed"] else "FAILED"]
        if "detail" in check:
            described.append([*outcome, check["detail"]])
        else:
            errors = (check["output_error"], check["gradient_error"])
            cells = ["not finite" if error is None else f"{error:.1e}" for error in errors]
            measured.append([*outcome, *cells, f"{1e3 * check['seconds']:.2f}"])
    events.table(["check", "", ""], described)
    events.say("")
    events.table(["against float64", "", "output error", "gradient error", "ms"], measured)
    if layers := result.get("headroom"):
        events.say(
            "\nHeadroom to float16 overflow on a sample chat. Below 1x, training moves the block to float32."
        )
        rows = ([one["layer"], f"{one['peak']:.4g}", f"{one['headroom']:,.1f}x"] for one in layers)
        events.table(["layer", "peak", "headroom"], rows)
