import json

import pytest

import mlx_stable
from tests.helpers import COLOURS, picture, write_colours
from tests.serve.clients import running


@pytest.fixture(scope="session")
def adapters(smol, tmp_path_factory):
    """One for labels, and one for fields that has other image settings and changes the projector too."""
    folder = tmp_path_factory.mktemp("served")
    colours = write_colours(folder / "colours", 48)
    shared = {
        "model_path": smol.path,
        "cache_dir": folder / "cache",
        "learning_rate": 1e-2,
        "dtype": "float32",
    }
    mlx_stable.train(
        **shared,
        dataset=colours,
        output_path=folder / "labels",
        steps=12,
        validation_fraction=0.25,
        no_image_splitting=True,
    )
    rows = [
        {"image": picture(seed, colour=colour), "answer": json.dumps({"colour": name, "good": seed < 3})}
        for seed, (name, colour) in enumerate([*COLOURS.items()] * 2)
    ]
    own = {"prompt": "Read it.", "train_projector": True, "dora": True, "max_image_size": 24, "steps": 3}
    mlx_stable.train(**shared, **own, dataset=rows, output_path=folder / "fields")
    return [str(folder / "labels"), str(folder / "fields")]


@pytest.fixture(scope="module")
def server(adapters, tmp_path_factory):
    with running(adapters, cache_dir=tmp_path_factory.mktemp("cache"), max_new_tokens=24) as server:
        yield server
