"""DPO's reference log-probabilities last across runs and resumes."""

from mlx_stable.training.objectives.dpo import Dpo
from tests.helpers import QUESTION, losses, picture


def test_each_pair_is_scored_once_for_each_reference(train, monkeypatch):
    calls, score = [], Dpo.as_reference
    monkeypatch.setattr(Dpo, "as_reference", lambda *given: calls.append(1) or score(*given))
    rows = [{"image": picture(n), "prompt": QUESTION, "chosen": "red", "rejected": "blue"} for n in range(4)]
    usual = {"dataset": rows, "objective": "dpo", "steps": 2}
    train(**usual)
    train(**usual, output_path="again")
    train(**usual, output_path="other", lora_rank=2, seed=1)
    assert len(calls) == 4
    assert losses("again") == losses("run")
    train(**usual | {"steps": 3}, resume=True)
    assert len(calls) == 4
    for number, change in enumerate(
        [{"adapter_path": "run"}, {"quantize": 8}, {"no_feature_cache": True}], 2
    ):
        train(**usual, **change, output_path=f"run{number}")
        assert len(calls) == 4 * number
