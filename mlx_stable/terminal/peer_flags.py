"""Translates the flags and YAML keys of `mlx_lm.lora` and `mlx_vlm.train` into ours."""

import argparse
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mlx_stable.core import command_line, config, events
from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import excerpt

_RENAMED = {
    "model": "model_path",
    "data": "dataset",
    "train_split": "split",
    "grad_checkpoint": "gradient_checkpointing",
    "grad_accumulation_steps": "gradient_accumulation_steps",
    "grad_clip": "max_grad_norm",
    "warmup_steps": "warmup",
    "resume_adapter_file": "adapter_path",
    "quantization_bits": "quantize",
    "algorithm": "objective",
    "train_mode": "objective",
    "completion_feature": "answer_column",
    "full_finetune": "full_fine_tuning",
    "max_completion_length": "max_new_tokens",
}
_IN_BATCHES = {"iters": "steps", "steps_per_eval": "validate_every", "steps_per_save": "save_every"}
"""Options that the peers count in batches, and we count in updates."""
_REWORKED = (
    *("num_layers", "fine_tune_type", "train_type", "lora_parameters", "optimizer_config", "hf_dataset"),
    *("hf_dataset_config", "adapter_file", "wandb", "prompt_feature", "image_resize_shape"),
)
_ALWAYS: dict[str, tuple[tuple[Any, ...], str]] = {
    "train": ((True,), "To score without training, use mlx-stable eval."),
    "optimizer": (("adam", "adamw"), "The optimizer is AdamW, which is Adam unless you give --weight-decay."),
    "beta1": ((0.9,), "AdamW's betas are 0.9 and 0.999."),
    "beta2": ((0.999,), "AdamW's betas are 0.9 and 0.999."),
    "optimizer_eps": ((1e-8,), "AdamW's epsilon is 1e-8."),
    "loss_type": (
        ("sigmoid",),
        "--objective dpo has the sigmoid loss, and --objective orpo is the other choice.",
    ),
    "quantization_group_size": ((64,), "For other groups than 64, convert the model first."),
    "qat": ((False,), "--quantize trains an adapter on a quantized model."),
    "mtp_loss_weight": ((0,), "Only the next token is learned."),
    "reward_functions": ((), "Give each as --reward FILE.py:FUNCTION, with TRL's arguments."),
    "reward_functions_file": ((), "Give each function as --reward FILE.py:FUNCTION, with TRL's arguments."),
    "mtp_model": ((), "Only the next token is learned."),
    "reference_model": ((), "DPO's reference is the model as the run begins."),
    "resume_state": ((), "--resume continues a run of ours, and --adapter-path starts from any adapter."),
    "dataset_config": (({}, "{}"), "Use --prompt, --answer-column, --image-column and --max-image-size."),
    "dry_run": ((False,), "Use mlx-stable check, or mlx-stable probe."),
    "max_minutes": ((), "Set --steps. A run that gets Ctrl-C or SIGTERM saves first, and --resume goes on."),
    "max_iters": ((), "Set --steps."),
}
"""For each option: the values that match what we always do, and the advice for any other value."""
_ANSWERS_ONLY = "Only answers are learned. A row with just a `text` column is learned whole."
_NOT_APPLIED = {
    **dict.fromkeys(["mask_prompt", "train_on_completions"], _ANSWERS_ONLY),
    **dict.fromkeys(["test", "test_batches"], "After the run, use mlx-stable eval --split test."),
    **dict.fromkeys(["steps_per_report", "print_every", "progress_file"], "metrics.jsonl has every update."),
    **dict.fromkeys(["clear_cache_threshold", "cache_size"], "--max-memory-gb bounds the memory."),
    **dict.fromkeys(["pad_to_multiple", "pad_token_id"], "Padding is never seen or scored."),
    **dict.fromkeys(
        ["assistant_id", "apply_chat_template"], "The chat template shows where the answers are."
    ),
    **dict.fromkeys(["export_model_path", "export_quantize"], "After the run, use mlx-stable export."),
    **dict.fromkeys(["min_learning_rate", "warmup_init"], "--lr-schedule rises from 0, and decays to 0."),
    "val_batches": "All validation rows are scored. --validation-split 'validation[:100]' takes fewer.",
    "bias_correction": "AdamW always corrects its bias, as PyTorch's does.",
    "project_name": "WANDB_PROJECT in the environment names the project.",
}
"""Options that are ignored with a warning, each with its advice."""
_MET_WHEN = {"mask_prompt": True, "train_on_completions": True, "bias_correction": True, "test": False}
_SWITCHES = (
    *("train", "test", "grad_checkpoint", "mask_prompt", "train_on_completions", "bias_correction"),
    *("full_finetune", "qat", "dry_run", "export_quantize", "apply_chat_template"),
)
_SCHEDULES = {"cosine_decay": "cosine", "linear_schedule": "linear"}
NAMES = (*_RENAMED, *_IN_BATCHES, *_REWORKED, *_ALWAYS, *_NOT_APPLIED)


def add_to(parser: argparse.ArgumentParser) -> None:
    """Add the peers' flags, hidden from --help."""
    parser.add_argument("-c", dest="config", help=argparse.SUPPRESS)
    parser.add_argument(
        "--no-compile", dest="compile", action="store_const", const="off", help=argparse.SUPPRESS
    )
    for name in NAMES:
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if name in _SWITCHES else {}
        nargs: dict[str, Any] = {"nargs": 2} if name == "image_resize_shape" else {}
        parser.add_argument(config.flag(name), **how, **nargs, help=argparse.SUPPRESS)


def translate(given: Mapping[str, Any], command: str, allowed: Collection[str]) -> dict[str, Any]:
    """The parsed flags and their --config, as our options. If any was a peer's, prints our command."""
    flags = {name: value for name, value in given.items() if value is not None}
    path = flags.pop("config", None)
    flags |= config.gather({"dataset": flags.get("dataset")}, ["dataset"])
    saved = config.read_file(path) if path else {}
    both = saved | flags
    has_peer_value = _is_peer_schedule(both.get("lr_schedule")) or both.get("task") == "vlm"
    if not (has_peer_value or both.keys() & set(NAMES)):
        return {name: value for name, value in given.items() if name not in NAMES}
    try:
        saved = config.gather_saved(_Translation(saved, both).ours)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    options = config.merge(saved, config.gather(_Translation(flags, both).ours, allowed), allowed)
    events.note(
        "In our own flags, with our defaults for the rest, this is:\n"
        f"  mlx-stable {command} {command_line.spell(options)}"
    )
    return options


def _is_peer_schedule(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and (value in _SCHEDULES or value[:1] == "{"))


class _Translation:
    def __init__(self, given: Mapping[str, Any], everything: Mapping[str, Any]) -> None:
        """`everything` has the flags and the file together, as one value's meaning can depend on another."""
        self._everything = everything
        self.ours = {name: value for name, value in given.items() if name not in NAMES}
        for name, value in given.items():
            try:
                self._add(name, value)
            except InputError:
                raise
            except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError):
                raise InputError(f"{config.flag(name)} is {excerpt(value)}. Correct it.") from None
        if subset := given.get("hf_dataset_config"):
            self.ours["dataset"] = f"{everything.get('dataset') or everything.get('data')}:{subset}"

    def _set(self, source: str, **options: Any) -> None:
        for name, value in options.items():
            if value is not None and str(self.ours.setdefault(name, value)) != str(value):
                raise InputError(f"{config.flag(source)} and {config.flag(name)} disagree. Leave one out.")

    def _add(self, name: str, value: Any) -> None:
        if name in _RENAMED:
            turns_off_clipping = name == "grad_clip" and str(value).lower() == "none"
            self._set(name, **{_RENAMED[name]: 0 if turns_off_clipping else value})
        elif name in _IN_BATCHES:
            self._set(name, **{_IN_BATCHES[name]: self._updates(value)})
        elif name in _ALWAYS:
            usual, advice = _ALWAYS[name]
            if not any((float(value) if type(one) in (int, float) else value) == one for one in usual):
                raise InputError(f"{config.flag(name)} {excerpt(value)} has no equivalent. {advice}")
        elif name in _NOT_APPLIED:
            if _MET_WHEN.get(name) is not value:
                events.warn(f"{config.flag(name)} is not applied. {_NOT_APPLIED[name]}")
        elif (name, value) == ("task", "vlm"):  # mlx-vlm's word for what we always do.
            del self.ours[name]
        elif name == "lr_schedule" and _is_peer_schedule(value):
            self._schedule(config.parse_yaml(value) if isinstance(value, str) else value)
        elif name in _REWORKED:
            self._rework(name, value)

    def _updates(self, batches: Any) -> int:
        if each := self._everything.get("grad_accumulation_steps"):  # mlx-lm drops a last, short update.
            return max(int(batches) // int(each), min(int(batches), 1))
        return math.ceil(int(batches) / int(self._everything.get("gradient_accumulation_steps", 1)))

    def _rework(self, name: str, value: Any) -> None:
        match name:
            case "num_layers":
                self._set(name, lora_layers=int(value) if int(value) > 0 else None)
            case "fine_tune_type" | "train_type":
                if value not in ("lora", "dora", "full"):
                    raise InputError(
                        f"{config.flag(name)} {value} has no equivalent. Use lora, dora or full."
                    )
                self._set(name, dora=value == "dora" or None, full_fine_tuning=value == "full" or None)
            case "lora_parameters":
                _require_only(name, value, ("rank", "scale", "dropout", "keys"))
                rank = int(self._everything.get("lora_rank") or value.get("rank") or config.Options.lora_rank)
                divisor = math.sqrt(rank) if self._everything.get("rslora") else rank
                alpha = float(value["scale"]) * divisor if "scale" in value else None
                self._set(name, lora_rank=value.get("rank"), lora_alpha=alpha)
                self._set(name, lora_dropout=value.get("dropout"), target_modules=value.get("keys"))
            case "optimizer_config":
                settings = dict(value.get(self._everything.get("optimizer", "adam")) or {})
                self._set(name, weight_decay=settings.pop("weight_decay", None))
                settings |= zip(("beta1", "beta2"), settings.pop("betas", ()), strict=False)
                _require_only(name, settings, ("beta1", "beta2", "eps", "bias_correction"))
                for key, setting in settings.items():
                    self._add("optimizer_eps" if key == "eps" else key, setting)
            case "hf_dataset":
                keys = ("train_split", "prompt_feature", "completion_feature")
                _require_only(name, value, (*keys, "path", "config", "valid_split", "test_split"))
                subset = (value.get("config") or {}).get("name")
                self.ours["dataset"] = value["path"] + (f":{subset}" if subset else "")
                defaults = {"train_split": "train[:80%]", "valid_split": "train[-10%:]"}
                self._set(name, validation_split=(defaults | value)["valid_split"])
                for key in (defaults | value).keys() & set(keys):
                    self._add(key, (defaults | value)[key])
            case "prompt_feature":
                self._set(name, prompt=f"{{{value}}}")
            case "adapter_file":
                file = Path(value)
                self._set(name, output_path=file.parent if file.parent.name else file.stem)
            case "image_resize_shape":
                self._set(name, max_image_size=max(map(int, value)))
            case "wandb":
                self._set(name, report_to="wandb")
                events.warn(f"--wandb's project is not applied. {_NOT_APPLIED['project_name']}")

    def _schedule(self, value: Any) -> None:
        if isinstance(value, str):
            self.ours["lr_schedule"] = _SCHEDULES[value]
            return
        if value["name"] not in _SCHEDULES:
            raise InputError(
                f"The schedule {value['name']} has no equivalent. Use --lr-schedule cosine or linear."
            )
        self.ours["lr_schedule"] = _SCHEDULES[value["name"]]
        default_warmup = None if "warmup_steps" in self._everything else 0
        self._set("lr_schedule", warmup=value.get("warmup", default_warmup))
        if arguments := value.get("arguments"):
            self.ours["learning_rate"] = arguments[0]  # As in mlx-lm, the schedule's own rate wins.
            events.warn("The schedule's length and end are not applied. It decays to 0 over the whole run.")


def _require_only(name: str, settings: Mapping[str, Any], known: Collection[str]) -> None:
    if unknown := [key for key in settings.keys() if key not in known]:  # noqa: SIM118 - a list must fail
        raise InputError(
            f"{name}'s {unknown[0]!r} has no equivalent. Leave it out, and see docs/migrating.md."
        )
