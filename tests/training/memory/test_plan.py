import pytest

from mlx_stable import InputError
from mlx_stable.training.memory.cost import StepCost
from tests.helpers import (
    make_trainer,
    text_rows,
)


def cost_of(trainer):
    return StepCost.of_worst_rows(trainer.objective, trainer.adapter, trainer.data)


LONG_ROWS = [*text_rows(30), {"question": "Go on.", "answer": "red green blue " * 100}]


def test_auto_takes_the_largest_batch_that_fits_the_longest_row(models):
    usual = {"model_path": models("llama").path, "dataset": LONG_ROWS, "batch_size": "auto"}
    cost = cost_of(make_trainer(**usual))
    assert cost.tokens > 300
    roomy, tight = (
        make_trainer(**usual, max_memory_gb=(cost.peak_bytes(*how) + 1) / 1e9).plan
        for how in ((5, False), (1, True))
    )
    assert (
        roomy.batch_size,
        roomy.gradient_checkpointing,
        tight.batch_size,
        tight.gradient_checkpointing,
    ) == (5, False, 1, True)


def test_a_run_that_cannot_fit_is_refused_with_what_to_change(models, train, tmp_path):
    usual = {"model_path": models("llama").path, "dataset": LONG_ROWS}
    room = (cost_of(make_trainer(**usual)).peak_bytes(2, True) + 1) / 1e9
    with pytest.raises(
        InputError, match="--batch-size 2 --gradient-accumulation-steps 4 --gradient-checkpointing"
    ):
        train(**usual, batch_size=8, max_memory_gb=room)
    assert not (tmp_path / "run").exists()
