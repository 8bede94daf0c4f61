"""What checking found is remembered, until anything that it depended on changes."""

import shutil
from dataclasses import replace

import pytest

from mlx_stable.core.config import Options
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing import stats_cache
from mlx_stable.processing.validate import validate
from tests.helpers import TODAY, picture, write_colours, write_jsonl


@pytest.fixture
def passes(monkeypatch):
    calls, collect = [], stats_cache.collect_stats
    monkeypatch.setattr(stats_cache, "collect_stats", lambda *given: calls.append(1) or collect(*given))
    return calls


@pytest.fixture
def options(smol, tmp_path):
    return Options(
        model_path=shutil.copytree(smol.path, tmp_path / "model"), dataset=write_colours(tmp_path / "data")
    )


def check(options):
    stats = validate(options, ModelFolder.from_options(options), TODAY).splits["train"].stats
    return stats.rows.tolist(), stats.images.tolist(), stats.problems, stats.warnings, stats.supervised_ids


def test_a_second_run_finds_the_same_without_reading_a_row(options, passes):
    write_jsonl(options.dataset, [{"image": f"{n}.png", "caption": "red" * (n + 1)} for n in range(3)])
    first = check(options)
    assert first[3]
    assert check(options) == first
    assert len(passes) == 1


def edit_a_row(options):
    options.dataset.write_text(options.dataset.read_text().replace("red", "tan", 1))


def edit_the_template(options):
    path = options.model_path / "chat_template.jinja"
    path.write_text("Well: " + path.read_text())


CHANGES = {
    "a row": edit_a_row,
    "a photo": lambda options: picture(99).save(options.dataset.parent / "3.png"),
    "a lost photo": lambda options: (options.dataset.parent / "3.png").unlink(),
    "the template": edit_the_template,
    "a limit": lambda options: replace(options, max_seq_length=8),
    "the prompt": lambda options: replace(options, prompt="Now: {question}"),
    "a slice": lambda options: replace(options, split="train[2:]"),
    "the image root": lambda options: replace(
        options, image_root=write_colours(options.model_path / "i", seed=50).parent
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_noticed(options, change):
    before = check(options)
    changed = CHANGES[change](options) or options
    assert before != check(changed) == check(replace(changed, cache_dir="empty"))


def test_a_photo_that_comes_back_is_no_longer_a_problem(options):
    moved = (options.dataset.parent / "3.png").rename("away.png")
    assert len(check(options)[2]) == 1
    moved.rename(options.dataset.parent / "3.png")
    assert check(options)[2] == []


def test_a_damaged_entry_is_made_again(options, passes):
    first = check(options)
    (entry,) = (options.cache_path / "checks").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert check(options) == first == check(options)
    assert len(passes) == 2
