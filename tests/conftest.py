import gc
import os

# The models are tiny, and the test processes already fill the cores.
for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(name, "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

import mlx_stable  # noqa: E402 - before MLX, for its BLAS
from tests import helpers, tiny  # noqa: E402

import mlx.core as mx  # noqa: E402  # isort: skip
from mlx_stable.models import fast_paths, precision  # noqa: E402  # isort: skip
from mlx_stable.memory import estimate, measure, planner  # noqa: E402  # isort: skip
from mlx_stable.memory.footprint import Footprint  # noqa: E402  # isort: skip
from tests import chips, compiler  # noqa: E402  # isort: skip

DEFAULT_DEVICE = mx.default_device
chips.report_as_chip()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that are marked so")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[one for one in items if one.get_closest_marker("exhaustive")])
        items[:] = [one for one in items if not one.get_closest_marker("exhaustive")]


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all of torch and transformers.


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def pinned_dtype_and_device(request, monkeypatch):
    """Tolerances are float32's, whichever dtype this machine would choose."""
    if not request.node.get_closest_marker("automatic_dtype"):
        monkeypatch.setattr(precision, "automatic_dtype", lambda *_: "float32")
    previous = DEFAULT_DEVICE()
    if request.node.get_closest_marker("on_cpu"):
        monkeypatch.setattr(mx, "default_device", DEFAULT_DEVICE)
        mx.set_default_device(mx.cpu)
    yield
    mx.set_default_device(previous)


@pytest.fixture(autouse=True)
def one_image_at_a_time(request, monkeypatch):
    """On a GPU, a feature's last bits depend on the images beside it, and many tests compare bits."""
    if not request.node.get_closest_marker("batched_tower"):
        monkeypatch.setattr(Footprint, "most_images_at_once", lambda *_: 1)


@pytest.fixture(autouse=True)
def rough_memory_plan(request, monkeypatch):
    """MLX keeps a core busy while it waits under a limit. That costs a tiny model a quarter of its time."""
    if not request.node.get_closest_marker("exact_memory"):
        monkeypatch.setattr(mx, "set_memory_limit", lambda _: 0)
        monkeypatch.setattr(measure, "_MOST_REPEATS", 1)
    elif not request.node.get_closest_marker("estimated_memory"):
        monkeypatch.setattr(estimate, "is_possible", lambda *_: False)
        monkeypatch.setattr(planner, "_SPARE_SHARE", 0)


@pytest.fixture(autouse=True)
def no_fallback(request):
    """A fast path that fails must fail the test. Its plain twin would hide the fault."""
    with fast_paths.pinned(may_fall_back=bool(request.node.get_closest_marker("falls_back"))):
        yield


@pytest.fixture(scope="session")
def compiler_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiler")
    return folder if compiler.write_quick_compiler(folder) else None


@pytest.fixture
def quick_compiler(compiler_folder, monkeypatch):
    """With a kernel cache of its own, so that no benchmark gets these unoptimised kernels."""
    if compiler_folder:
        monkeypatch.setenv("PATH", str(compiler_folder), prepend=os.pathsep)
        monkeypatch.setenv("TMPDIR", str(compiler_folder))


@pytest.fixture
def as_chip(monkeypatch):
    for name, value in chips.patches("Apple M3").items():
        monkeypatch.setattr(mx, name, value)


@pytest.fixture(autouse=True)
def seeded_mlx():
    mx.random.seed(0)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return lambda name: tiny.load(name, root)


@pytest.fixture(scope="session")
def smol(models):
    return models("idefics3")


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A JSONL file of 12 pictures, each with its colour as the answer."""
    return helpers.write_colours(tmp_path_factory.mktemp("colours"))


@pytest.fixture
def usual(smol, colours, tmp_path):
    return {
        "model_path": smol.path,
        "dataset": colours,
        "output_path": tmp_path / "run",
        "learning_rate": 1e-2,
    }


@pytest.fixture
def train(usual):
    return lambda **options: mlx_stable.train(**usual | options)


@pytest.fixture(scope="session")
def smolvlm():
    return helpers.download("HuggingFaceTB/SmolVLM-256M-Instruct")
