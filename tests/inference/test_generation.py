import numpy as np
import pytest

from mlx_stable.inference.generation import generate
from tests.models.test_parity import trainer_for
from tests.tiny.families import FAMILIES


@pytest.mark.parametrize("name", FAMILIES)
def test_generation_with_its_cache_equals_recomputing_every_token(models, name):
    trainer = trainer_for(models(name))
    trainer.loader.split.tokenizer.stop_ids = set()
    batch = trainer.loader.load([1])
    (row,) = batch.encode(trainer.model, [batch.rows[0].answer_starts[0]])
    for _ in range(6):
        row.token_ids = np.append(row.token_ids, int(trainer.model.row_logits([row])[-1].argmax()))
    expected = trainer.loader.split.tokenizer.decode(row.token_ids[-6:]).strip()
    assert generate(trainer.model, trainer.loader.split.tokenizer, batch, 6) == expected
