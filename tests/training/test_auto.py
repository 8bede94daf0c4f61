import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mlx_stable
from mlx_stable.core import command_line, config, downloads, events
from mlx_stable.core.options import TrainOptions
from mlx_stable.models.folder import ModelFolder
from mlx_stable.tasks.detection import Detection
from mlx_stable.tasks.json_fields import JsonFields
from mlx_stable.tasks.label import Label
from mlx_stable.tasks.multilabel import Multilabel
from mlx_stable.tasks.text import Text
from mlx_stable.terminal import command as terminal
from mlx_stable.training import auto
from mlx_stable.training.auto import models as table
from mlx_stable.training.auto import rules
from mlx_stable.training.auto.models import Machine
from mlx_stable.training.auto.prompts import write_prompt
from mlx_stable.training.auto.survey import Survey
from mlx_stable.training.optimizer import Optimizer
from tests.helpers import COLOURS, ROOT, adapter_vector, command, picture, succeed, write_jsonl
from tests.training.test_distributed import statuses, two_ranks

CPU, SMALL_MAC, LARGE_MAC = Machine(False, 64), Machine(True, 5.7), Machine(True, 11.4)
LABELS, FIELDS = Label(("cat", "dog"), "cat"), JsonFields(("shop.name", "shop.town", "total"), "{}")


@pytest.fixture
def photos():
    for number in range(12):
        name = list(COLOURS)[number % 3]
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        picture(number, colour=COLOURS[name]).save(f"photos/{name}/{number}.png")
    return "photos"


@pytest.fixture
def choose(smol, monkeypatch):
    monkeypatch.setattr(Machine, "weakest", lambda *_: CPU)
    return lambda **given: auto.choose({"auto": True, "model_path": str(smol.path)} | given)


def survey_of(task, rows=400, validation_rows=None, has_images=True):
    return Survey(task, rows, rows, validation_rows, has_images)


def ruled(folder, survey, machine=CPU, **given):
    chosen = {}
    for rule in rules.RULES:
        case = rules.Situation(config.Options(**chosen | given), given, survey, machine, folder)
        chosen |= {choice.name: choice.value for choice in rule(case) if choice.name not in given}
    return chosen


def test_the_printed_command_makes_the_same_run_and_a_resume_chooses_nothing(
    smol, photos, monkeypatch, capsys
):
    monkeypatch.setattr(table, "MODELS", (table.Candidate(str(smol.path), "It is tiny."),))
    result = succeed("lora", photos, "--auto", epochs=1, samples=0, score_rows=0)
    record = json.loads(Path("adapters/run.json").read_text())
    assert result["command"] == record["command"]
    assert result["command"] in capsys.readouterr().err
    assert {"model_path", "prompt", "validation_fraction", "learning_rate"} <= set(record["chosen"])
    assert "epochs" not in record["chosen"]

    monkeypatch.setattr(auto, "survey_data", None)
    assert succeed("lora", photos, "--auto", "--resume")["command"] == result["command"]
    _, name, *words = shlex.split(result["command"])
    assert "--auto" not in words
    succeed(name, *words, output_path="again")
    assert np.array_equal(adapter_vector("adapters"), adapter_vector("again"))


def test_training_on_from_an_adapter_keeps_its_model_prompt_and_images(smol, photos):
    quick = {"dataset": photos, "steps": 1, "samples": 0, "score_rows": 0}
    mlx_stable.train(**quick, model_path=smol.path, prompt="Colour?", validation_fraction=0.25)
    mlx_stable.train(**quick, auto=True, adapter_path="adapters", output_path="next")
    chosen = json.loads(Path("next/run.json").read_text())["chosen"]
    assert chosen == ["best_by", "learning_rate", "validation_fraction"]
    assert succeed("eval", photos, adapter_path="next", max_new_tokens=2)["seen_in_training"] == 0


def test_check_probe_and_sweep_take_the_same_choices(smol, photos, capsys):
    prompt = "Which is this: blue, green or red?"
    assert succeed("check", photos, "--auto", model_path=smol.path)["warnings"] == []
    succeed("probe", photos, "--auto", model_path=smol.path, probe_steps=1, probe_repeats=2)
    assert capsys.readouterr().err.count(f"--prompt '{prompt}'") == 2
    quick = {"model_path": smol.path, "samples": 0, "score_rows": 0}
    result = succeed("sweep", photos, "--auto", "--try", "steps=1,2", **quick)
    words = shlex.split(result["command"])
    assert (prompt in words, "--epochs" in words, "sweep/" in result["command"]) == (True, False, False)
    assert succeed("sweep", photos, "--auto", "--resume")["best"] == result["best"]


def test_a_config_file_can_ask_for_it_and_its_keys_count_as_given(smol, photos, capsys):
    Path("run.yaml").write_text(f"auto: true\nprompt: Hue?\nmodel_path: {smol.path}\n")
    succeed("check", photos, config="run.yaml")
    said = capsys.readouterr().err
    assert ("--validation-fraction 0.25" in said, "--prompt" in said) == (True, False)


@pytest.mark.parametrize(
    ("columns", "answer", "prompt"),
    [
        (("shop", "total"), "shop,total", "Give shop and total as JSON."),
        (("shop",), "shop", "Which is this: Aldi or Spar?"),
    ],
)
def test_unexplained_columns_become_the_answer(choose, photos, columns, answer, prompt):
    cells = ({"shop": ("Aldi", "Spar")[n % 2], "total": n} for n in range(12))
    files = sorted(map(str, Path(photos).rglob("*.png")))
    rows = [
        {"image": file} | {name: row[name] for name in columns}
        for file, row in zip(files, cells, strict=True)
    ]
    chosen = choose(dataset=str(write_jsonl(Path("rows.jsonl"), rows)))
    assert (chosen["answer_column"], chosen["prompt"]) == (answer, prompt)


def test_text_to_sort_goes_into_the_prompt_and_a_question_is_left_alone(choose, colours):
    rows = [{"id": f"r{n}", "review": f"Film {n}", "label": ("bad", "good")[n % 2]} for n in range(10)]
    chosen = choose(dataset=rows)
    assert chosen["prompt"] == "{review}\nWhich is this: bad or good?"
    assert "no_image_splitting" not in chosen
    assert "prompt" not in choose(dataset=str(colours))


def test_rows_that_cannot_be_split_are_not(choose):
    rows = [{"image": picture(), "question": f"{n}?", "answer": str(n)} for n in range(10)]
    assert not choose(dataset=rows).keys() & {"validation_fraction", "early_stopping", "best_by"}


def test_data_with_no_usable_row_is_refused_before_a_model_is_chosen():
    write_jsonl(Path("rows.jsonl"), [{"image": "absent.png", "label": "cat"}])
    status, result = command("lora", "rows.jsonl", "--auto")
    assert (status, "rows.jsonl, row 1" in result["error"]) == (2, True)


@pytest.mark.parametrize("name", ["lora", "sweep", "probe"])
def test_without_the_flag_a_missing_model_points_to_it(name, photos):
    assert "--auto" in command(name, photos)[1]["error"]


@pytest.mark.parametrize(
    ("task", "prompt"),
    [
        (Label(("a{b}", "c"), "c"), "Which is this: a{{b}} or c?"),
        (Label(("<image>", "c"), "c"), "What is this? Give its label."),
        (Label(tuple(map(str, range(21))), "0"), "What is this? Give its label."),
        (Multilabel(("cat", "dog"), "cat"), "List the labels that apply, from: cat, dog."),
        (FIELDS, "Give shop and total as JSON."),
    ],
)
def test_prompts(task, prompt):
    assert write_prompt(task) == prompt


@pytest.mark.parametrize(
    ("survey", "machine", "given", "name"),
    [
        (survey_of(FIELDS), CPU, {}, "SmolVLM-256M"),
        (survey_of(Text((), ""), has_images=False), CPU, {}, "SmolLM2"),
        (survey_of(Text((), ""), has_images=False), SMALL_MAC, {}, "Qwen3-4B"),
        (survey_of(FIELDS), SMALL_MAC, {}, "Qwen3.5-2B"),
        (survey_of(FIELDS), LARGE_MAC, {}, "Qwen3.5-4B"),
        (survey_of(LABELS), LARGE_MAC, {}, "Qwen3.5-2B"),
        (survey_of(LABELS), Machine(True, 2), {}, "SmolVLM-256M"),
        (survey_of(LABELS), LARGE_MAC, {"full_fine_tuning": True}, "SmolVLM-256M"),
    ],
)
def test_the_model_suits_the_data_and_the_machine(survey, machine, given, name):
    assert name in table.choose_model(survey, machine, config.Options(**given)).value


def test_ranks_choose_for_the_weakest_machine():
    group = SimpleNamespace(gather=lambda _: [[True, 11.4], [True, 5.7]])
    assert Machine.weakest(config.Options(), group) == SMALL_MAC


def test_two_ranks_make_one_run(smol, photos):
    options = {"model_path": smol.path, "dataset": photos, "auto": True, "steps": 1, "score_rows": 0}
    assert statuses(two_ranks(options)) == [0, 0]
    assert "--validation-fraction 0.25" in json.loads(Path("rank0.json").read_text())["command"]


def test_the_guide_lists_every_model():
    page = (ROOT / "docs/auto.md").read_text()
    assert [model.id for model in table.MODELS if model.id not in page] == []


def test_images_are_sized_for_the_task_unless_the_user_sized_them(smol, models):
    def sized(folder, task, machine, **given):
        chosen = ruled(ModelFolder.open(str(folder.path)), survey_of(task), machine, **given)
        return {name: value for name, value in chosen.items() if "image" in name and "freeze" not in name}

    assert sized(smol, FIELDS, CPU) == sized(smol, LABELS, LARGE_MAC) == {"no_image_splitting": True}
    assert sized(smol, FIELDS, LARGE_MAC) == sized(smol, LABELS, CPU, max_image_size=64) == {}
    qwen = ModelFolder.open(str(models("qwen3_5").path))
    settings = qwen.image_settings | {"max_pixels": 2**24}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelFolder, "image_settings", settings)
        assert sized(qwen, LABELS, LARGE_MAC) == {"max_image_tokens": 256}
        assert sized(qwen, FIELDS, LARGE_MAC) == {"max_image_tokens": 1024}


@pytest.mark.parametrize(
    ("shape", "given", "rate"),
    [
        ((576, 30, 1536, 49280), {}, 1e-3),
        ((2560, 32, 9216, 248320), {}, 4e-4),
        ((4096, 32, 14336, 128256), {}, 2e-4),
        ((576, 30, 1536, 49280), {"lora_alpha": 160.0}, 2e-4),
        ((576, 30, 1536, 49280), {"objective": "dpo"}, None),
        ((576, 30, 1536, 49280), {"full_fine_tuning": True}, None),
        ((576, 30, 1536, 49280), {"train_projector": True}, None),
    ],
)
def test_the_rate_follows_the_decoders_size(smol, shape, given, rate):
    keys = ("hidden_size", "num_hidden_layers", "intermediate_size", "vocab_size")
    folder = replace(
        ModelFolder.open(str(smol.path)), config={"text_config": dict(zip(keys, shape, strict=True))}
    )
    assert ruled(folder, survey_of(LABELS, has_images=False), **given).get("learning_rate") == rate


def test_fewer_rows_get_more_epochs_and_no_run_stops_while_its_rate_is_high(smol):
    folder = ModelFolder.open(str(smol.path))
    runs = [ruled(folder, survey_of(LABELS, rows, 60)) for rows in (20, 150, 419, 3000, 10**6)]
    assert [run["epochs"] for run in runs] == [10, 8, 5, 2, 1]
    for run in runs[:3]:
        schedule = Optimizer.from_options(config.Options(**run), int(100 * run["epochs"]))
        assert schedule.learning_rate(100 * (1 + run["early_stopping"])) < 0.11 * run["learning_rate"]
    assert not ruled(folder, survey_of(LABELS), steps=7).keys() & {"epochs", "early_stopping"}


def test_the_score_decides_only_on_enough_rows(smol):
    folder, boxes = ModelFolder.open(str(smol.path)), Detection(("ace",), "")
    cases = ((LABELS, 60), (LABELS, 300), (boxes, 10), (boxes, 44), (FIELDS, 300))
    found = [ruled(folder, survey_of(task, validation_rows=rows))["best_by"] for task, rows in cases]
    assert found == ["loss", "score", "loss", "score", "loss"]
    assert ruled(folder, survey_of(boxes))["freeze_image_tokens"]
    assert "freeze_image_tokens" not in ruled(folder, survey_of(boxes), train_vision=True)


def parsed(words):
    parser = terminal.make_data_parser("lora", "", "", config.names_in(TrainOptions))
    flags = {name: value for name, value in vars(parser.parse_flags(words)).items() if name != "json"}
    return config.gather(flags, config.FIELDS)


@pytest.mark.parametrize("dataset", ["my photos; rm x", "-odd", ["a", "b"]])
def test_a_command_gives_back_its_options(dataset):
    given = {"model_path": "m", "dataset": dataset, "prompt": "-it's $(x)\n?", "freeze_image_tokens": False}
    given |= {"steps": 3, "learning_rate": 1e-5, "target_modules": "q_proj,v_proj", "dora": True}
    assert parsed(shlex.split(command_line.of_run(config.Options(**given), given))[2:]) == given
    assert command_line.of_run(config.Options(**given | {"dataset": [{"text": "a"}]}), given) is None


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["photos", "--prompt", "What", "is", "this?"], "'is' follows no option. Put quotes"),
        (["--dataset", "photos", "stray"], "'stray' follows no option"),
        (["photos/red", "photos/blue"], "put --dataset before each"),
        (["photos/red", "--dataset", "photos/blue"], "put --dataset before each"),
    ],
)
def test_only_one_bare_argument_is_data(photos, words, hint, capsys):
    assert parsed(["--prompt", "Which?", photos])["dataset"] == photos
    with pytest.raises(SystemExit, match="2"):
        parsed(words)
    assert hint in capsys.readouterr().err


def test_a_download_says_its_size_before_it_starts(monkeypatch):
    happened = []

    def hub(*_, dry_run=False, **__):
        if dry_run:
            return [SimpleNamespace(file_size=1.5e9, will_download=is_new) for is_new in (True, False)]
        happened.append("download")
        return "."

    monkeypatch.setattr("huggingface_hub.snapshot_download", hub)
    with events.listening(lambda event: happened.append(event.text)):
        downloads.download("owner/name", ["*"], "", quiet=False)
    assert happened[0].startswith("Downloading 1.50 GB of owner/name")
    assert happened[1:] == ["download"]


def test_image_tokens_are_frozen_for_labels_only_on_a_cpu(smol):
    folder = ModelFolder.open(str(smol.path))
    cases = (LABELS, CPU), (LABELS, LARGE_MAC), (FIELDS, CPU)
    frozen = ["freeze_image_tokens" in ruled(folder, survey_of(task), machine) for task, machine in cases]
    assert frozen == [True, False, False]
