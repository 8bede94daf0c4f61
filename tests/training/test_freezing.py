"""--freeze-image-tokens against its naive twin, which masks the adapter by position and caches nothing."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlx_stable
from mlx_stable.adapters.lora import LoraLinear
from mlx_stable.models.base import Model
from mlx_stable.processing import prefixes
from mlx_stable.processing.batch import collate
from mlx_stable.training import freezing
from mlx_stable.training.update import Update
from tests.helpers import (
    FROM_DISK,
    QUESTION,
    adapter_vector,
    assert_close,
    events,
    exhaustive,
    force_plan,
    losses,
    make_trainer,
    mixed_rows,
    picture,
    random_weights,
    succeed,
)
from tests.models.test_parity import bound
from tests.tiny.families import VISION_FAMILIES

FREEZABLE = [name for name in VISION_FAMILIES if not name.startswith("paligemma")]


def frozen_totals(trainer, rows, weights):
    loader = trainer.frozen_loader
    batches = list(Update(rows, [loader.fetch(rows)], loader).batches(len(rows)))
    found = [trainer.step.backward_for(batch)(weights, batch, 1.0, mx.random.key(0)) for batch in batches]
    count = sum(totals["count"] for totals in found)
    return [np.array(sum(totals[name] for totals in found) / count) for name in ("loss", "gradient")]


def twin_totals(trainer, rows, weights):
    """A whole row at a time, through the ordinary forward pass."""
    model, adapter, adapted = trainer.model, trainer.adapter, LoraLinear.__call__
    crossing = {
        id(layer)
        for name, layer in adapter.layers.items()
        if "cross_attn.k" in name or "cross_attn.v" in name
    }

    def loss(weights):
        adapter.install(weights)
        total = count = 0
        for batch in (trainer.loader.load([row]) for row in rows):
            inputs, frozen = collate(model, batch, pack=False), batch.rows[0].prefix_length

            def masked(layer, x, frozen=frozen, length=inputs["sources"].size):
                if id(layer) in crossing:
                    return layer.linear(x)
                if len(x) != length:  # Only the answer's tokens are left.
                    return adapted(layer, x)
                return mx.where(mx.arange(length)[:, None] < frozen, layer.linear(x), adapted(layer, x))

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(LoraLinear, "__call__", masked)
                logits = model.project(model.hidden_states(inputs, inputs["logit_positions"]))
            chosen = mx.take_along_axis(logits, inputs["targets"][:, None], -1)[:, 0]
            total, count = total + (mx.logsumexp(logits, -1) - chosen).sum(), count + len(chosen)
        return total / count

    return [np.array(value) for value in mx.value_and_grad(loss)(weights)]


@pytest.mark.parametrize("name", FREEZABLE)
def test_loss_and_gradient_equal_the_twin_fresh_and_from_the_cache(models, name):
    trainer = make_trainer(model_path=models(name).path, dataset=mixed_rows(), freeze_image_tokens=True)
    weights = random_weights(trainer.adapter)
    for rows in ([0, 1, 2, 3], [0, 3], [1]):
        loss, gradient = frozen_totals(trainer, rows, weights)
        expected_loss, expected = twin_totals(trainer, rows, weights)
        assert np.abs(expected).max() > 1e-2
        assert_close(loss, expected_loss, bound(name))
        assert_close(gradient, expected, bound(name))


UNUSUAL_PASTS = ["gemma4", "mllama", "qwen3_5"]
COMPILED = {"frozen_rows_at_once": 4}, {"compile": "on"}


@pytest.mark.parametrize(
    ("name", "plan", "options"),
    [
        *((name, plan, {}) for name in UNUSUAL_PASTS for plan in ({"backward": "checkpointing"}, FROM_DISK)),
        ("mllama", *COMPILED),
        # On a CPU, the C++ compiler takes long over these.
        *(exhaustive(name, *COMPILED) for name in ("gemma4", "qwen3_5")),
    ],
)
def test_every_plan_trains_alike(models, train, monkeypatch, quick_compiler, name, plan, options):
    usual = {
        "model_path": models(name).path,
        "dataset": mixed_rows(),
        "freeze_image_tokens": True,
        "steps": 2,
    }
    train(**usual, output_path="whole")
    force_plan(monkeypatch, **plan)
    train(**usual, **options, cache_dir="other")
    assert_close(losses("run"), losses("whole"), 2e-3)


@pytest.fixture
def reads(monkeypatch):
    calls, compute = [], prefixes.PrefixSource.compute
    monkeypatch.setattr(prefixes.PrefixSource, "compute", lambda *given: calls.append(1) or compute(*given))
    return calls


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_prefix_is_computed_once_and_the_cache_changes_nothing(train, reads, dtype, monkeypatch):
    usual = {"freeze_image_tokens": True, "dtype": dtype, "epochs": 2}
    train(**usual)
    assert len(reads) == 12
    monkeypatch.setattr(prefixes, "_MOST_PREFETCHED_BYTES", 0)
    train(**usual, output_path="again")
    train(**usual, output_path="another", seed=1, lora_rank=2, dora=True)
    assert len(reads) == 12
    train(**usual, output_path="off", no_feature_cache=True)
    assert losses("run") == losses("again") == losses("off")


def test_the_key_covers_the_decoder_and_the_text_before_the_image(train, reads):
    row = {"image": picture(), "question": QUESTION, "answer": "red"}
    usual = {"freeze_image_tokens": True, "steps": 1, "overwrite": True}
    train(**usual, dataset=[row])
    train(**usual, dataset=[row | {"question": "Another?"}])
    assert len(reads) == 1
    train(**usual, dataset=[row | {"question": "Look: <image> Well?"}])
    train(**usual, dataset=[row], quantize=8)
    train(**usual, dataset=[row | {"image": picture(1)}])
    assert len(reads) == 4


def test_where_disk_is_short_features_stay_and_prefixes_are_computed_again(train, reads, capsys, tmp_path):
    train(epochs=1, output_path="ordinary")
    features = sum(path.stat().st_size for path in (tmp_path / "cache/mlx_stable/features").iterdir())
    result = train(freeze_image_tokens=True, epochs=2, cache_size_gb=features * 1.01 / 1e9)
    assert result["images_encoded"] == 0
    assert len(reads) >= 24
    assert capsys.readouterr().err.count("computed on every use") == 1
    train(freeze_image_tokens=True, epochs=2, output_path="roomy")
    assert losses("run") == losses("roomy")


def test_validation_scores_the_ordinary_adapter(train, usual):
    result = train(freeze_image_tokens=True, validation_fraction=0.25)
    scored = mlx_stable.evaluate(adapter_path="run", dataset=usual["dataset"], max_new_tokens=1)
    assert_close(result["validation_loss"], scored["loss"], 1e-5)
    (compared,) = events("run", "frozen_agrees") + events("run", "frozen_disagrees")
    assert_close(compared["loss"], scored["loss"], 1e-5)
    assert compared["frozen_loss"] != compared["loss"]


def test_the_user_is_told_when_the_two_ways_disagree(train, capsys, monkeypatch):
    train(freeze_image_tokens=True, learning_rate=1e-3)
    (found,) = events("run", "frozen_agrees")
    assert found["loss"] != found["frozen_loss"]
    # Only a chaotic run of a tiny model disagrees, and then by luck, so the ordinary loss is planted.
    score = freezing.mean_metrics
    monkeypatch.setattr(
        freezing, "mean_metrics", lambda *given: score(*given) if given[1].prefixes else {"loss": 20.0}
    )
    train(freeze_image_tokens=True, learning_rate=1e-3, overwrite=True)
    (found,) = events("run", "frozen_disagrees")
    assert found["frozen_loss"] < found["loss"] == 20
    assert "--unfrozen-finish 0.2" in capsys.readouterr().err


def test_the_finish_is_ordinary_and_a_resume_into_it_is_exact(train, monkeypatch):
    pasts, enter = [], Model.enter_layers
    usual = {"freeze_image_tokens": True, "steps": 6, "lora_dropout": 0.1, "save_every": 1}
    train(**usual, output_path="frozen")
    train(**usual, unfrozen_finish=2, output_path="whole")
    assert losses("whole")[:4] == losses("frozen")[:4]
    assert losses("whole")[4] != losses("frozen")[4]
    assert not events("whole", "frozen_agrees") + events("whole", "frozen_disagrees")

    def fail_after(step):
        def callback(line):
            if line.get("step") == step:
                raise KeyboardInterrupt

        return [callback]

    for step, more in ((2, usual | {"unfrozen_finish": 2}), (5, {"resume": True})):
        with pytest.raises(KeyboardInterrupt):
            train(**more, callbacks=fail_after(step))
    monkeypatch.setattr(
        Model, "enter_layers", lambda *given: pasts.append(given[1].get("past_positions")) or enter(*given)
    )
    train(resume=True)
    assert pasts[-1] is None
    assert (adapter_vector("run") == adapter_vector("whole")).all()


@pytest.mark.parametrize("objective", ["dpo", "orpo"])
def test_preferences_are_learned(train, objective):
    rows = [{"image": picture(n), "prompt": QUESTION, "chosen": "red", "rejected": "blue"} for n in range(4)]
    train(dataset=rows, objective=objective, freeze_image_tokens=True, steps=6)
    assert losses("run")[-1] < losses("run")[0] - 0.01
    if objective == "dpo":
        assert_close(losses("run")[0], np.log(2), 1e-5)


def test_rows_that_do_not_suit_it_are_named(train):
    late = [("user", "Hello"), ("assistant", "Hi"), ("user", "<image> Now?"), ("assistant", "red")]
    rows = [
        {"image": picture(0), "question": "What is this? <image>", "answer": "red"},
        {"image": picture(1), "messages": [{"role": role, "content": text} for role, text in late]},
        {"image": picture(2), "question": QUESTION, "answer": "red"},
    ]
    train(dataset=rows, freeze_image_tokens=True, steps=1)
    assert [events("run", kind)[0]["rows"] for kind in ("image_last", "not_frozen")] == [1, 1]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("paligemma", {}, "also read the prompt"),
        ("idefics3", {"train_vision": True}, "tower or the projector"),
        ("idefics3", {"train_projector": True}, "tower or the projector"),
        ("idefics3", {"dataset": mixed_rows(with_images=False)}, "no images"),
        ("idefics3", {"steps": 2, "unfrozen_finish": 2}, "leaves none"),
        ("idefics3", {"freeze_image_tokens": False, "unfrozen_finish": 2}, "applies to"),
    ],
)
def test_refusals(models, train, name, options, cause):
    with pytest.raises(mlx_stable.InputError, match=cause):
        train(**{"model_path": models(name).path, "freeze_image_tokens": True} | options)


def test_the_plan_and_the_probe_say_what_it_saves(usual, train, capsys):
    trainer = make_trainer(**usual)
    rows = [trainer.loader.split.tokenize(index) for index in range(12)]
    share = sum(len(row.token_ids) - row.images[0].end for row in rows) / sum(len(r.token_ids) for r in rows)
    train(steps=1)
    assert f"--freeze-image-tokens would leave about {share:.0%}" in capsys.readouterr().err
    options = {name: usual[name] for name in ("model_path", "dataset")}
    result = succeed("probe", **options, freeze_image_tokens=True, probe_steps=1, probe_repeats=2)
    assert_close(result["frozen_work_share"], share)
    assert (
        result["stages"]["first_epoch"]["image_tokens"]
        > result["stages"]["cached_epochs"]["image_tokens"]
        == 0
    )


def test_a_run_has_a_finish_only_if_it_is_asked_for(usual):
    options = make_trainer(**usual, freeze_image_tokens=True).options
    assert [freezing.frozen_updates(options, total) for total in (50, 100)] == [50, 100]
    assert freezing.frozen_updates(replace(options, unfrozen_finish=0.1), 100) == 90
