"""What is learned under real templates, which TRL ships, and under the habits of others."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import mlx_stable
from mlx_stable.tasks.text_scores import matches
from tests.data.test_fields import TOOL_LAYOUTS
from tests.helpers import chat, dump, succeed, write_jsonl
from tests.tiny import chats

QWEN, GEMMA = ["<|im_end|>"], ["<turn|>", "<|tool_response>"]
REAL = {
    "qwen2_5": QWEN,
    "qwen3": QWEN,
    "qwen3_5_think": QWEN,
    "qwen3_5_nothink": QWEN,
    "qwen3_thinking_2507": QWEN,
    "qwen3_vl": QWEN,
    "llama3_2": ["<|eot_id|>"],
    "gemma4": GEMMA,
    "gemma4_v10": GEMMA,
}


@pytest.fixture
def model(models, tmp_path):
    """A text model's settings, with another template."""

    def make(template, stops=None, tokens=()):
        if template in REAL:
            stops, template = REAL[template], (files("trl") / f"chat_templates/{template}.jinja").read_text()
        path, tokenizer = tmp_path / "model", chats.tokenizer()
        path.mkdir(exist_ok=True)
        shutil.copy(models("llama").path / "config.json", path)
        tokenizer.add_tokens([*tokens, "<|tool_response>", "<|channel>", "<channel|>"], special_tokens=True)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(path)
        stated = {"eos_token_id": tokenizer.convert_tokens_to_ids(stops or ["</s>"])}
        (path / "generation_config.json").write_text(json.dumps(stated))
        return path

    return make


def prompted(path, messages, **variables):
    tokenizer = AutoTokenizer.from_pretrained(path)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables)
    return "<s>" + text.removeprefix("<s>")


@pytest.mark.parametrize("name", REAL)
def test_a_real_template_is_trained_on_as_it_is_prompted(model, name):
    path, (end, *others) = model(name), REAL[name]
    plain = chat("Sum?", {"content": "Eight.", "weight": 0}, "Again.", "Seven.")
    thought = chat("Sum?", {"content": "Seven.", "reasoning_content": "Add."})
    (first, second, third), warnings, problems = dump(
        [plain, thought, TOOL_LAYOUTS["openai"]], model_path=path
    )
    assert (warnings, problems) == ([], [])

    assert first["prompt"].rstrip() == prompted(path, plain["messages"][:-1], enable_thinking=False).rstrip()
    assert first["learned"] == ["\n</think>\n\n" * ("2507" in name) + "Seven." + end]

    frame = "<|channel>thought\nAdd.\n<channel|>" if "gemma" in name else "<think>\nAdd.\n</think>\n\n"
    assert second["learned"] == [f"{frame}Seven.{end}"]
    whole = second["prompt"].rstrip() + "\n" * (1 + (name == "llama3_2")) + frame
    assert whole.startswith(prompted(path, thought["messages"][:-1], enable_thinking=True))

    call, answer = third["learned"]
    assert ("tide" in call, "7" in call, "\\" in call, call.endswith((*others, end))) == (
        True,
        True,
        False,
        True,
    )
    assert ("14:10" in call, "14:10" in third["prompt"], answer.endswith(f"A{end}")) == (False, True, True)


def test_reasoning_in_any_turn_and_either_spelling_is_learned(model):
    rows = [
        chat("Sum?", "<think>Add.</think><answer>8</answer>"),
        chat("Sum?", {"content": "7", "thinking": "Add."}, "Twice?", "<think>Double.</think>14"),
        chat("Sum?", {"content": "7", "thinking": "Add.", "weight": 0}, "Twice?", "14"),
    ]
    found, (kept, dropped), _ = dump(rows, model_path=model("qwen3_5_nothink"))
    assert [row["learned"] for row in found] == [
        ["<think>\nAdd.\n</think>\n\n<answer>8</answer><|im_end|>"],
        ["<think>\nAdd.\n</think>\n\n7<|im_end|>", "<think>\nDouble.\n</think>\n\n14<|im_end|>"],
        ["14<|im_end|>"],
    ]
    assert (kept[:5], dropped[:5], "Add." in found[2]["prompt"]) == ("row 2", "row 3", False)
    assert matches("<think>\nHm.\n</think>\n\nSeven", "seven.")


def test_a_call_is_found_where_answers_must_alternate_with_questions(model):
    strict = (
        "{{ tools | tojson }}"
        "{% set plain = messages | rejectattr('tool_calls') | map(attribute='role') | list %}"
        "{{ raise_exception('alternate') if plain.count('assistant') > plain.count('user') }}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content + '' }}"
        "{% for call in m.tool_calls %}call {{ call.function.name }}{% endfor %}</s>{% endfor %}"
    )
    (row,), _, _ = dump([TOOL_LAYOUTS["openai"]], model_path=model(strict))
    assert row["learned"] == ["call tide</s>", "A</s>"]


def test_tools_are_refused_by_row_where_the_template_has_none(model):
    full = TOOL_LAYOUTS["openai"]
    rows = [full, chat("Q", "A", tools=full["tools"]), {"messages": full["messages"][:2]}]
    found, _, problems = dump(rows, model_path=model(chats.TEXT, QWEN))
    assert (found, ["can use tools" in problem for problem in problems]) == ([], [True] * 3)


@pytest.mark.parametrize(
    ("template", "stops", "end"),
    [
        (chats.template("role.upper() + ': '", "' '", prompt="'ASSISTANT:'"), None, "</s>"),
        (chats.template("'<|' + role + '|>\\n'", "''"), ["</s>", "<|user|>"], "<|user|>"),
    ],
)
def test_a_stop_is_learned_where_the_template_writes_none(model, template, stops, end):
    path = model(template, stops, ["<|user|>", "<|assistant|>"])
    (row,), _, _ = dump([chat("a?", "red", "b?", "blue")], model_path=path)
    assert [text.strip() for text in row["learned"]] == [f"red{end}", f"blue{end}"]
    assert end * 2 not in row["prompt"]


def test_a_stop_that_other_tools_do_not_know_is_a_warning(model, capsys):
    dump([chat("a?", "red")], model_path=model(chats.TEXT))
    assert "ends an answer with <|im_end|>" in capsys.readouterr().err


def test_the_models_own_tokens_are_learned_unless_they_shape_the_chat(model):
    own = ["<|box_start|>", "<|box_end|>", "<page_header>"]
    answers = ["".join(own), "a<|im_end|>", "<|im_start|>a", "<|vision_start|>", "<|image_pad|>", "a</s>"]
    (row,), _, problems = dump(
        [chat("Find <|box_start|>.", a) for a in answers], model_path=model("qwen2_5", tokens=own)
    )
    assert row["learned"] == ["".join(own) + "<|im_end|>"]
    assert ["control token" in problem for problem in problems] == [True] * 5


def test_formatted_text_gets_one_bos_and_one_eos(model):
    text = "[INST] Sum? [/INST] Seven."
    rows = [{"text": t} for t in (f"<s>{text}</s>", text, f"{text}</s>\n")]
    rows += [
        {"prompt": "<s>[INST] Sum? [/INST]", "completion": answer} for answer in (" Seven.", " Seven.</s>")
    ]
    template = chats.template(
        "'[INST]' * (role == 'user')", "'[/INST]' if role == 'user' else '</s>'", start="<s>"
    )
    found = dump(rows, model_path=model(template))[0]
    assert [row["prompt"] + row["learned"][0] for row in found] == [f"<s>{text}</s>"] * 5
    assert [row["prompt"] for row in found] == ["<s>"] * 3 + ["<s>[INST] Sum? [/INST]"] * 2


def test_a_base_model_trains_on_prompt_answer_and_eos(models, tmp_path, capsys):
    path = shutil.copytree(models("llama").path, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    Path("rows.csv").write_text("premise,hypothesis,label\nShut.,Open.,2\nIt,is,ed\n")
    options = {"model_path": path, "prompt": "{premise} {hypothesis} r"}
    rows = dump("rows.csv", **options)[0]
    # " red" is one token, which the prompt must not share with the answer.
    assert [(row["prompt"], row["learned"]) for row in rows] == [
        ("<s>Shut. Open. r", ["2</s>"]),
        ("<s>It is r", ["ed</s>"]),
    ]
    succeed("lora", dataset="rows.csv", steps=1, **options)
    assert "<s>Shut. Open. r[[2</s>]]" in capsys.readouterr().err


def test_eval_accepts_any_of_several_answers(models):
    options = {"model_path": models("llama").path, "max_new_tokens": 2}
    scores = mlx_stable.evaluate(dataset=[{"question": "Q", "answers": ["red", "blue"]}], **options)
    given = json.loads(Path(scores["predictions_path"]).read_text())["prediction"]
    rows = write_jsonl(Path("rows.jsonl"), [{"question": "Q", "answers": ["red", given]}])
    assert (scores["exact_match"], mlx_stable.evaluate(dataset=rows, **options)["exact_match"]) == (0, 1)
