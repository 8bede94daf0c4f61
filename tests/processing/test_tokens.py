import shutil
from datetime import date

import numpy as np
import pytest

from mlx_stable import InputError
from mlx_stable.data.example import Turn
from mlx_stable.processing.chat_format import ChatFormat
from tests.helpers import make_trainer, picture
from tests.tiny import chats
from tests.tiny.families import FAMILIES

ANSWERS = ["red", "It is blue, not red.", "red"]


def chat(answers, image=None):
    turns = [
        {"role": role, "content": text}
        for a in answers
        for role, text in (("user", "Is it red?"), ("assistant", a))
    ]
    return {"messages": turns} | ({"image": image} if image else {})


def learned(trainer, index=0):
    row = trainer.loader.split.tokenize(index)
    pieces = np.split(np.arange(len(row.token_ids)), np.flatnonzero(np.diff(row.supervised)) + 1)
    return [
        trainer.loader.split.tokenizer.decode(row.token_ids[piece])
        for piece in pieces
        if row.supervised[piece[0]]
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_exactly_the_answers_and_their_end_of_turn_tokens_are_supervised(models, name):
    tiny = models(name)
    assert tiny.tokenizer.pad_token == tiny.tokenizer.eos_token
    answers = ANSWERS if tiny.family.template else ANSWERS[:1]
    trainer = make_trainer(
        model_path=tiny.path, dataset=[chat(answers, tiny.family.image_processor and picture())]
    )
    # Where the generation prompt ends before the space, the model has to write it.
    lead_in = " " * (tiny.family.template in (chats.SMOL, chats.LLAVA))
    assert learned(trainer) == [lead_in + answer + tiny.family.end_of_turn for answer in answers]


def test_a_template_that_prints_the_date_gets_the_day_that_the_run_began():
    tokenizer = chats.tokenizer()
    dated = """{% if strftime_now is defined %}{{ strftime_now("%d %b %Y") }} {% endif %}"""
    tokenizer.chat_template = dated + "{{ strftime_now('%Y')[2:] }}" + chats.LLAMA
    assert (
        ChatFormat(tokenizer, date(2001, 2, 3)).render([Turn("user", ("?",))]).startswith("03 Feb 2001 01<s>")
    )


def test_plain_text_is_learned_whole_with_its_end(models):
    assert learned(make_trainer(model_path=models("llama").path, dataset=[{"text": "It is red"}])) == [
        "It is red</s>"
    ]


def test_truncation_drops_an_image_whole_and_says_so(smol, capsys):
    turns = [("user", "<image>One?"), ("assistant", "red"), ("user", "<image>Two?"), ("assistant", "blue")]
    rows = [{"messages": [{"role": r, "content": c} for r, c in turns], "images": [picture(0), picture(1)]}]
    second = make_trainer(model_path=smol.path, dataset=rows).loader.split.tokenize(0).images[1]
    row = make_trainer(
        model_path=smol.path, dataset=rows, max_seq_length=second.end - 2
    ).loader.split.tokenize(0)
    assert (len(row.token_ids), len(row.images)) == (second.start, 1)
    assert "truncation cuts off whole images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "row", "options", "words"),
    [
        ("idefics3", chat(["red"], picture()), {"max_seq_length": 8}, "cuts off the whole answer"),
        ("idefics3", chat(["an <image> tag"]), {}, "contains <image>"),
        ("idefics3", chat(["done<end_of_utterance>"]), {}, "control token"),
        ("llama", chat(["red"], picture()), {}, "reads only text"),
        ("paligemma", chat(ANSWERS, picture()), {}, "one question and one answer"),
    ],
)
def test_a_row_that_cannot_be_learned_is_named(models, name, row, options, words):
    with pytest.raises(InputError, match=f"row 1: .*{words}"):
        make_trainer(model_path=models(name).path, dataset=[row], **options)


def test_a_template_that_drops_the_system_prompt_is_noticed(models, tmp_path):
    path = shutil.copytree(models("llama").path, tmp_path / "model")
    (path / "chat_template.jinja").write_text(
        chats.TEXT.replace("in messages", "in messages if message.role != 'system'")
    )
    with pytest.raises(InputError, match="drops the system's text"):
        make_trainer(model_path=path, dataset=[chat(["red"]) | {"system": "Be brief."}])


def test_a_template_that_adds_empty_reasoning_learns_only_what_the_row_says(models, tmp_path):
    path = shutil.copytree(models("llama").path, tmp_path / "model")
    empty = (
        "{{ '<think></think>' if loop.last and role == 'assistant' and '<think>' not in message.content }}"
    )
    (path / "chat_template.jinja").write_text(
        chats.TEXT.replace("{{ message.content", empty + "{{ message.content")
    )
    answers = [["blue", "red"], ["blue", "<think>Hm.</think>red"]]
    trainer = make_trainer(model_path=path, dataset=[chat(own) for own in answers])
    assert [learned(trainer, row) for row in (0, 1)] == [
        [f"{answer}<|im_end|>" for answer in own] for own in answers
    ]
