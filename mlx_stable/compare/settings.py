"""The settings in which adapters differ, as far as their files say."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mlx_stable.adapters.files import SavedAdapter
from mlx_stable.adapters.record import COLUMNS, INHERITED
from mlx_stable.compare.candidates import Candidate
from mlx_stable.core import config
from mlx_stable.core.config import Options
from mlx_stable.core.options import DEFAULT_EPOCHS, GROUPS
from mlx_stable.reporting.scores import Table

Settings = dict[str, object]
"""Values by an option's name, or by the name of a fact such as `training_rows`. Unknown ones are absent."""

_INPUTS = ("model_path", "adapter_path", "dataset", "validation_dataset")
"""Options that a resume may change, but which tell runs apart."""
_OF_MLX_LM = {"model": "model_path", "iters": "steps"} | {
    name: name for name in ("learning_rate", "batch_size", "seed", "max_seq_length")
}
MOST_COLUMNS = 4
_LONGEST = 200


def differing(candidates: Sequence[Candidate]) -> list[Settings]:
    """For each candidate, its settings that another is known to have otherwise."""
    known = list(map(_settings_of, candidates))
    names = dict.fromkeys(name for own in known for name in own)
    differ = [name for name in names if len({repr(own[name]) for own in known if name in own}) > 1]
    order = config.names_in(*GROUPS)
    differ.sort(key=lambda name: order.index(name) if name in order else len(order))
    return [{name: own[name] for name in differ if name in own} for own in known]


def table(candidates: Sequence[Candidate], settings: Sequence[Settings]) -> Table:
    names = dict.fromkeys(name for own in settings for name in own)
    lines = {_title(name): [_shown(name, own) for own in settings] for name in names}
    return side_by_side("Settings that differ", candidates, lines)


def side_by_side(title: str, candidates: Sequence[Candidate], lines: Mapping[str, Sequence[str]]) -> Table:
    """A table with a cell for each candidate in each of `lines`. Many candidates get a row each."""
    grid = [["", *(one.name for one in candidates)], *([name, *cells] for name, cells in lines.items())]
    if lines and len(candidates) > max(len(lines), MOST_COLUMNS):
        grid = [list(column) for column in zip(*grid, strict=True)]
    return Table(title, grid[0], grid[1:])


def _settings_of(candidate: Candidate) -> Settings:
    saved, record = candidate.saved, candidate.saved.record
    found: Settings = {ours: saved.config[key] for key, ours in _OF_MLX_LM.items() if key in saved.config}
    if run := candidate.run:
        found = _of_run(run.get("options", {}) | run.get("resolved", {}))
        found["training_rows"] = run.get("rows", {}).get("train")
        if not isinstance(saved, SavedAdapter):
            found |= dict.fromkeys(("lora_rank", "lora_alpha"))
    elif "preprocessing" in saved.config:
        defaults = Options().to_json()
        found |= {name: defaults[name] for name in (*INHERITED, *COLUMNS)}
    found |= record.preprocessing | saved.fixed_options
    if record.base_model:
        found["model_path"] = record.base_model
    if question := found.get("prompt") or record.usual_prompt.question:
        found["prompt"] = question
    found.pop("task", None)  # The option is mostly "auto", and the record has what that chose.
    if record.task:
        found["task"] = record.task.name
        found["learned_classes"] = list(record.task.classes)
    if (step := candidate.checkpoint_step) is not None or run:
        found["checkpoint"] = step
    return found


def _of_run(recorded: Mapping[str, object]) -> Settings:
    """An option that an earlier release lacked counts as left at its default."""
    defaults = Options().to_json()
    found: Settings = {
        name: recorded.get(name, default)
        for name, default in defaults.items()
        if name in _INPUTS or not config.FIELDS[name].metadata["free_on_resume"]
    }
    if not found["steps"]:
        found["epochs"] = float(str(found["epochs"] or DEFAULT_EPOCHS))
    return found


def _title(name: str) -> str:
    return config.flag(name) if name in config.FIELDS else name.replace("_", " ")


def _shown(name: str, own: Settings) -> str:
    if name not in own:
        return "unknown"
    if (value := own[name]) is None or value == []:
        return "-"
    if isinstance(value, bool):
        return "on" if value else "off"
    items = value if isinstance(value, list) else [value]
    words = (_nearby(str(item)) if name in _INPUTS else _number(item) for item in items)
    text = ", ".join(words)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"


def _number(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _nearby(name: str) -> str:
    """Runs record absolute paths, which are too long for a table."""
    return str(path.relative_to(Path.cwd())) if (path := Path(name)).is_relative_to(Path.cwd()) else name
