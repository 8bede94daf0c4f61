import shutil
from pathlib import Path

import pytest

import mlx_stable
from tests.helpers import command

SHORT = {"max_new_tokens": 4}


@pytest.fixture(scope="session")
def adapter(smol, colours, tmp_path_factory):
    """Its prompt was a column, and not --prompt."""
    folder = tmp_path_factory.mktemp("adapter")
    options = {"steps": 30, "learning_rate": 1e-2, "no_image_splitting": True, "dtype": "float32"}
    mlx_stable.train(
        model_path=smol.path, dataset=colours, output_path=folder / "run", cache_dir=folder, **options
    )
    return folder / "run"


@pytest.fixture
def photos(colours):
    Path("photos").mkdir()
    return [shutil.copy(colours.with_name(f"{number}.png"), "photos") for number in range(6)]


@pytest.fixture
def run(adapter):
    return lambda *inputs, **options: command(
        "predict", *inputs, **{"adapter_path": adapter} | SHORT | options
    )
