"""A sweep's record: a new one once the data is accepted, or the one that is being resumed."""

from datetime import date
from typing import Any

from mlx_stable import config, console, ownership
from mlx_stable.adapters.inherit import with_adapter
from mlx_stable.errors import InputError
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing.validate import validate
from mlx_stable.sweeping import grid
from mlx_stable.sweeping.record import FILE, TRIALS, Record, Trial
from mlx_stable.training.checkpointing import manifest, run_folder
from mlx_stable.training.checkpointing.run_folder import RunFolder
from mlx_stable.training.objectives import objective_class
from mlx_stable.training.validation import require_rows_to_validate

_HELD_OUT = 0.1
_OF_THIS_CALL = ("resume", "overwrite", "output_path")


def open_record(root: RunFolder, given: dict[str, Any], tried: list[grid.Settings]) -> Record:
    shared = {name: value for name, value in given.items() if name not in _OF_THIS_CALL}
    ownership.require_replaceable([root.path / FILE])
    has_sweep = (root.path / FILE).exists()
    if has_sweep and given.get("resume"):
        return _resumed(Record.read(root.path), manifest.with_absolute_paths(shared), tried)
    if (has_sweep or root.holds_a_run) and not given.get("overwrite"):
        kind, resume = ("sweep", "--resume to continue it, ") if has_sweep else ("run", "")
        raise InputError(
            f"{root.path} already holds a {kind}. Pass {resume}--overwrite to replace it, "
            "or another --output-path."
        )
    record = _new(manifest.with_absolute_paths(shared), tried)
    with root.writing():
        ownership.remove([root.path / FILE])  # First, so that it never describes trials that are gone.
        root.clear()
        for path in sorted((root.path / TRIALS).glob("trial-[0-9][0-9]/")):
            with run_folder.claim(path) as folder:
                folder.clear()
            ownership.remove_if_empty(path)
        record.write(root.path)
    return record


def _new(shared: dict[str, Any], tried: list[grid.Settings]) -> Record:
    if both := sorted(shared.keys() & (tried[0].keys() if tried else set())):
        console.note(f"--try takes the place of {' and '.join(map(config.flag, both))}.")
    # Each trial's options are checked now, and not hours from now.
    options, *_ = [
        config.Options(**with_adapter(config.merge(shared, settings, config.FIELDS)))
        for settings in tried or [{}]
    ]
    options.require("model_path", "dataset")
    folder, supervision = ModelFolder.from_options(options), objective_class(options).supervision
    data = validate(options, folder, date.today(), "train", supervision)
    if data.problems:
        data.require_usable(options.skip_bad_rows)
    if "validation" not in data.splits:
        console.note(
            f"The trials are ranked on validation rows, so {_HELD_OUT:.0%} of the rows are held out."
        )
        return _new(shared | {"validation_fraction": _HELD_OUT}, tried)
    require_rows_to_validate(options, data)
    usual = {**data.task.defaults, **shared}.get("learning_rate", options.learning_rate)
    trials = enumerate(tried or grid.rates_around(usual), 1)
    return Record(shared, [Trial(number, settings) for number, settings in trials])


def _resumed(record: Record, shared: dict[str, Any], tried: list[grid.Settings]) -> Record:
    before = config.Options().to_json() | record.options
    changed = [
        config.flag(name)
        for name, value in shared.items()
        if not config.is_free_on_resume(name, before) and value != before.get(name)
    ]
    if tried and tried != [trial.settings for trial in record.trials]:
        changed.append("--try")
    if changed:
        raise InputError(
            f"Cannot resume: {' and '.join(changed)} changed. Undo that, or start a sweep in another folder."
        )
    record.options |= shared
    if all(trial.error for trial in record.trials):  # A free option, such as the memory, may have changed.
        record.trials = [Trial(trial.number, trial.settings) for trial in record.trials]
    return record
