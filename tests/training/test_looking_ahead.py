"""The next update's graph is built while this one runs, and nothing that is learned depends on it."""

import pytest

from mlx_stable import InputError
from mlx_stable.training.step import Step
from tests.helpers import adapter_vector, force_plan, losses, make_trainer, text_rows, write_colours


@pytest.fixture
def built(monkeypatch):
    """The position of each update whose graph was built."""
    positions, graphs = [], Step._graphs
    monkeypatch.setattr(Step, "_graphs", lambda *given: positions.append(given[3]) or graphs(*given))
    return positions


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2, "batch_size": 2}])
def test_it_changes_no_bit_and_builds_each_graph_once(train, monkeypatch, built, options):
    usual = {"dataset": text_rows(), "lora_dropout": 0.1, "steps": 5, **options}
    for name, looks_ahead in (("ahead", True), ("plain", False)):
        force_plan(monkeypatch, looks_ahead=looks_ahead)
        train(**usual, output_path=name)
    assert built == [*range(5), *range(5)]
    assert losses("ahead") == losses("plain")
    assert (adapter_vector("ahead") == adapter_vector("plain")).all()


def test_a_graph_built_for_another_loss_scale_is_dropped(smol, built):
    trainer = make_trainer(model_path=smol.path, dataset=text_rows())
    updates = trainer.updates()
    first, second, third = (next(updates) for _ in range(3))
    trainer.train_step(first, second)
    assert built == [0, 1]
    trainer.train_step(second, third)
    assert built == [0, 1, 2]
    trainer.state.progress.loss_scale /= 2
    trainer.train_step(third)
    assert built == [0, 1, 2, 2]


def test_a_fault_in_the_next_rows_waits_for_its_own_update(smol, tmp_path):
    data = write_colours(tmp_path / "data")
    trainer = make_trainer(model_path=smol.path, dataset=data, workers=0)
    order = trainer.sampler.updates()
    lost = [next(order), next(order)][1][0]
    (data.parent / f"{lost}.png").unlink()
    updates = trainer.updates()
    first, second = next(updates), next(updates)
    assert trainer.train_step(first, second)
    with pytest.raises(InputError, match=f"{lost}.png"):
        trainer.train_step(second)
    assert trainer.state.progress.step == 1
