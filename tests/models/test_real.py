"""Real checkpoints. They are downloaded once, about 2 GB in all."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as tf

import mlx_stable
from mlx_stable.models.log_probs import supervised_log_probs
from mlx_stable.processing.batch import collate
from tests import reference, surgery
from tests.helpers import download, exhaustive, losses, make_trainer, picture, text_rows

pytestmark = pytest.mark.real_model


def test_smolvlm_has_the_tokens_and_loss_of_transformers(smolvlm):
    rows = [
        {"image": picture(0, (300, 200), (200, 40, 40)), "question": "What colour is this?", "answer": "Red."}
    ]
    trainer = make_trainer(model_path=smolvlm, dataset=rows, no_image_splitting=True, dtype="float32")
    images = tf.Idefics3ImageProcessorPil.from_pretrained(smolvlm, do_image_splitting=False)
    tokenizer = trainer.session.folder.tokenizer
    processor = tf.Idefics3Processor(images, tf.AutoTokenizer.from_pretrained(smolvlm), image_seq_len=64)
    family = SimpleNamespace(template=True, image_processor=True)
    real = SimpleNamespace(name="idefics3", family=family, tokenizer=tokenizer, processor=processor)
    inputs, row = reference.encode(real, [trainer.loader.split.examples[0]]), trainer.loader.split.tokenize(0)
    assert inputs["input_ids"][0].tolist() == row.token_ids.tolist()
    assert trainer.loader.split.tokenizer.decode(row.token_ids[row.supervised]) == " Red.<end_of_utterance>"
    labels = inputs["input_ids"].masked_fill(~torch.from_numpy(row.supervised), -100)
    with torch.no_grad():
        expected = tf.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)(
            **inputs, labels=labels
        )
    totals = trainer.objective.evaluate(trainer.loader.load([0]))
    assert abs(float(totals["loss"] / totals["count"]) - expected.loss.item()) < 0.02


def test_smolvlm_in_float16_survives_the_residual_that_breaks_a_hand_written_norm(smolvlm):
    trainer = make_trainer(
        model_path=smolvlm, dataset=[{"question": "Hi", "answer": "Hello!"}], dtype="float16"
    )

    def loss():
        return -float(
            supervised_log_probs(trainer.model, collate(trainer.model, trainer.loader.load([0]))).mean()
        )

    with trainer.model.precision.widened():
        expected = loss()
    assert abs(loss() - expected) < 0.02
    surgery.naive_norms(trainer.model)
    assert abs(loss() - expected) > 1


@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", exhaustive("SmolVLM2-256M-Video-Instruct")])
def test_other_real_models_train(name):
    rows = [row | ({"image": picture()} if "VLM" in name else {}) for row in text_rows(1)]
    path = download(f"HuggingFaceTB/{name}")
    mlx_stable.train(model_path=path, dataset=rows, no_image_splitting=True, steps=3, learning_rate=1e-3)
    assert (np.diff(losses("adapters")) < 0).all()
