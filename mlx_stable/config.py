"""Every option, typed and validated in one place. Flags, YAML keys and Python keywords derive from it."""

import difflib
import math
import os
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

import yaml

from mlx_stable.console import excerpt
from mlx_stable.errors import InputError

DEFAULT_EPOCHS = 3


def _option(group: str, default: Any, text: str, *, neutral: bool = False, **bounds: float) -> Any:
    """`neutral` options may change when a run is resumed. `bounds` are `least`, `above` and `below`."""
    return field(default=default, metadata={"group": group, "help": text, "neutral": neutral, **bounds})


@dataclass(frozen=True)
class Options:
    # Paths are neutral because a resume compares what they hold.
    model_path: str | None = _option("model", None, "a model's folder or Hugging Face id", neutral=True)
    trust_remote_code: bool = _option(
        "model", False, "run Python code that comes with the model", neutral=True
    )
    adapter_path: str | None = _option(
        "compute",
        None,
        "an adapter to start from or to use: ours, PEFT's, mlx-vlm's or mlx-lm's",
        neutral=True,
    )
    all_rows: bool = _option("compute", False, "use every row, whichever ones --adapter-path's run held out")
    quantize: Literal[4, 8] | None = _option(
        "compute", None, "quantize the decoder to this many bits as it loads"
    )
    dtype: Literal["auto", "float16", "bfloat16", "float32"] = _option(
        "compute", "auto", "auto is float16 on M1 and M2, bfloat16 on later chips, float32 on a CPU"
    )

    dataset: Any = _option("data", None, "a file, a folder or a Hugging Face id", neutral=True)
    split: str | None = _option("data", None, "a split, or a slice such as 'train[:20%]'")
    prompt: str | None = _option(
        "data", None, "the question for rows that have none; {name} inserts a column"
    )
    answer_column: str | None = _option("data", None, "the column to learn, if its name is unusual")
    image_column: str | None = _option("data", None, "the image column, or several with commas, if unusual")
    image_root: str | None = _option(
        "data", None, "where image paths start, if not beside the data", neutral=True
    )
    fetch_image_urls: bool = _option("data", False, "download images that are given as URLs", neutral=True)
    max_seq_length: int | None = _option("data", None, "truncate rows to this many tokens", least=2)
    max_image_size: int | None = _option("data", None, "limit an image's longer side before tiling", least=1)
    no_image_splitting: bool = _option("data", False, "use one tile an image: much faster, less detail")
    skip_bad_rows: bool = _option("data", False, "leave out rows with problems, and record them")
    workers: int = _option(
        "data",
        2,
        "threads that read, decode and tokenize; 0 turns prefetch off",
        neutral=True,
        least=0,
        below=257,
    )
    cache_dir: str | None = _option("data", None, "where checks and image features are kept", neutral=True)

    validation_dataset: Any = _option("validation", None, "data to validate on", neutral=True)
    validation_split: str | None = _option("validation", None, "the split or slice to validate on")

    validation_fraction: float | None = _option(
        "validation", None, "hold out this share of the rows, keeping each image's together", above=0, below=1
    )
    validate_every: int | None = _option(
        "scoring", None, "updates between validations; default: an epoch", least=1
    )
    early_stopping: int | None = _option(
        "scoring", None, "stop after this many validations with no gain", least=1
    )
    samples: int = _option("scoring", 4, "validation rows to answer before and after", neutral=True, least=0)
    max_new_tokens: int = _option("scoring", 256, "the longest answer to generate", neutral=True, least=1)

    no_feature_cache: bool = _option("cache", False, "encode an image every time it is used", neutral=True)
    cache_size_gb: float = _option("cache", 20.0, "the feature cache's size limit", neutral=True, above=0)

    steps: int | None = _option("training", None, "optimizer updates to make", least=1)
    epochs: float | None = _option(
        "training", None, f"passes over the data ({DEFAULT_EPOCHS} without --steps)", above=0
    )
    batch_size: int | Literal["auto"] = _option(
        "training", 4, "rows in a batch, or auto for the most that fit", least=1
    )
    gradient_accumulation_steps: int = _option("training", 1, "batches in each update", least=1)
    group_by_image: bool = _option("training", False, "batch rows that share an image, and compute it once")
    gradient_checkpointing: bool = _option("training", False, "recompute layers to save memory", neutral=True)
    max_memory_gb: float | None = _option(
        "training", None, "the memory to plan for; default: what is safe here", neutral=True, above=0
    )
    compile: Literal["auto", "on", "off"] = _option(
        "training", "auto", "compile the step; auto does where it pays"
    )
    learning_rate: float = _option("training", 2e-4, "AdamW's peak learning rate", least=0)
    lr_schedule: Literal["constant", "cosine", "linear"] = _option(
        "training", "cosine", "the decay after warm-up"
    )
    warmup: float = _option(
        "training", 0.03, "warm-up, as a fraction of the run or a whole number of updates", least=0
    )
    weight_decay: float = _option("training", 0.0, "AdamW's weight decay", least=0)
    max_grad_norm: float = _option(
        "training", 1.0, "clip the gradient to this global norm; 0 turns it off", least=0
    )
    lora_rank: int = _option("adapter", 8, "LoRA's rank", least=1, below=4097)
    lora_alpha: float = _option("adapter", 16.0, "LoRA's alpha; the scale is alpha / rank", above=0)
    lora_dropout: float = _option("adapter", 0.0, "dropout on LoRA's input", least=0, below=1)
    dora: bool = _option("adapter", False, "also train the length of each output's weights (DoRA)")
    rslora: bool = _option("adapter", False, "scale by alpha / sqrt(rank) (rsLoRA)")
    lora_plus_ratio: float = _option("adapter", 1.0, "train B this many times faster than A (LoRA+)", above=0)
    target_modules: str | None = _option("adapter", None, "adapt only these, such as q_proj,v_proj")
    lora_layers: int | None = _option("adapter", None, "adapt only the decoder's last N layers", least=1)
    train_vision: bool = _option("adapter", False, "put LoRA on the vision tower too; no feature cache")
    train_projector: bool = _option("adapter", False, "train the projector's own weights; no feature cache")
    objective: Literal["sft", "orpo", "dpo"] = _option("training", "sft", "orpo and dpo learn from pairs")
    beta: float = _option("training", 0.1, "the strength of the preference, for orpo and dpo", above=0)
    seed: int = _option("training", 0, "seeds the adapter, the data order and dropout", least=0, below=2**32)

    output_path: str = _option("run", "adapters", "the folder to write", neutral=True)
    save_every: int = _option("run", 50, "updates between checkpoints", neutral=True, least=1)
    save_minutes: float = _option("run", 10.0, "the most minutes between checkpoints", neutral=True, above=0)
    keep_checkpoints: int = _option("run", 3, "how many checkpoints to keep", neutral=True, least=1)
    resume: bool = _option("run", False, "continue the run in --output-path", neutral=True)
    overwrite: bool = _option("run", False, "replace the run in --output-path", neutral=True)
    detect_anomaly: bool = _option("run", False, "trace every module on every step; slow", neutral=True)
    report_to: str | None = _option("run", None, "tensorboard, wandb, or both with a comma", neutral=True)
    peer_timeout: float = _option(
        "training", 1800.0, "seconds to wait for another rank", neutral=True, above=0
    )

    preview: str | None = _option("check", None, "a folder to write each image to, as the model gets it")
    probe_steps: int = _option("probe", 2, "updates in each timed repeat", least=1)
    probe_repeats: int = _option("probe", 3, "timed repeats, whose spread is the noise", least=2)
    format: Literal["peft", "merged", "transformers"] | None = _option("export", None, "what to write")
    merged_precision: Literal["auto", "quantized", "float16", "bfloat16", "float32"] = _option(
        "export", "auto", "of a merged model; auto is the smallest that preserves the adapter"
    )

    def __post_init__(self) -> None:
        for first, second in _EXCLUSIVE:
            if getattr(self, first) and getattr(self, second):
                raise InputError(f"Give {flag(first)} or {flag(second)}, not both.")
        if self.objective == "sft" and self.beta != FIELDS["beta"].default:
            raise InputError("--beta applies to --objective orpo and dpo. Choose one, or leave it out.")
        if self.warmup > 1 and self.warmup % 1:
            raise InputError(
                f"--warmup is {self.warmup}. Give a fraction below 1, or a whole number of updates."
            )

    def require(self, *names: str) -> None:
        if missing := [flag(name) for name in names if getattr(self, name) is None]:
            raise InputError(f"{' and '.join(missing)} must be given.")

    @property
    def cache_path(self) -> Path:
        if self.cache_dir is not None:
            return Path(self.cache_dir).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "mlx_stable"

    def to_json(self) -> dict[str, Any]:
        """For run.json. In-memory data has no name, so it is left out."""
        values = {name: getattr(self, name) for name in names_in(TRAINING_GROUPS)}
        return {name: value for name, value in values.items() if isinstance(value, str | Real | None)}


FIELDS: dict[str, Field[Any]] = {option.name: option for option in fields(Options)}
TRAINING_GROUPS = ("model", "compute", "data", "validation", "scoring", "cache", "training", "adapter", "run")
_EXCLUSIVE = (
    ("steps", "epochs"),
    ("resume", "overwrite"),
    ("validation_fraction", "validation_split"),
    ("validation_fraction", "validation_dataset"),
)
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def names_in(groups: Iterable[str]) -> list[str]:
    """The options in `groups`, where a single option's name also counts as a group."""
    return [name for name, option in FIELDS.items() if {name, option.metadata["group"]} & set(groups)]


def gather(given: Mapping[str, Any], groups: Iterable[str]) -> dict[str, Any]:
    """The options that the user set, validated: those in a `config` file, overridden by the rest."""
    given = dict(given)
    path = given.pop("config", None)
    allowed = names_in(groups)
    chosen = {name: _validate(name, value, allowed) for name, value in given.items() if value is not None}
    if path is None:
        return chosen
    try:
        # One file serves every command, each of which takes the keys that it has flags for.
        saved = {
            name: _validate(name, value, FIELDS)
            for name, value in _read_yaml(Path(path)).items()
            if value is not None
        }
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    overridden = {other for pair in _EXCLUSIVE if chosen.keys() & set(pair) for other in pair}
    return {
        name: value for name, value in saved.items() if name in allowed and name not in overridden
    } | chosen


def kinds(name: str) -> list[Any]:
    """The types and literal values that an option accepts."""
    hint = FIELDS[name].type
    members = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else [hint]
    return [
        kind for member in members for kind in typing.get_args(member) or [member] if kind is not type(None)
    ]


def _validate(name: str, value: Any, allowed: Iterable[str]) -> Any:
    if name not in allowed:
        close = difflib.get_close_matches(name, list(allowed), 1)
        raise InputError(f"There is no option {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if name in ("target_modules", "report_to") and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    for kind in kinds(name):
        if (converted := _convert(value, kind)) is not None:
            break
    else:
        wanted = " or ".join(_KIND_NAMES.get(kind, str(kind)) for kind in kinds(name))
        raise InputError(f"{flag(name)} is {excerpt(value)}. It must be {wanted}.")
    if isinstance(converted, int | float):
        bounds = FIELDS[name].metadata
        for bound, holds, words in (
            ("least", converted.__ge__, "at least"),
            ("above", converted.__gt__, "above"),
            ("below", converted.__lt__, "below"),
        ):
            if bound in bounds and not holds(bounds[bound]):
                raise InputError(f"{flag(name)} is {converted}. It must be {words} {bounds[bound]}.")
    return converted


def _convert(value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or None. Flags arrive as text, and so does 1e-4 from YAML."""
    if kind is Any:
        return None if isinstance(value, str) and not value else value
    if isinstance(kind, str | int):
        # YAML reads on and off as booleans.
        spelled = ("on" if value else "off") if isinstance(value, bool) else value
        return kind if isinstance(spelled, str | int) and str(spelled) == str(kind) else None
    if kind in (bool, str) or isinstance(value, bool):
        return value if type(value) is kind and value != "" else None
    if not isinstance(value, str | (Integral if kind is int else Real)):
        return None
    try:
        return kind(value) if math.isfinite(kind(value)) else None
    except (ValueError, OverflowError):
        return None


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror}). Check the path.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict | None):
        raise InputError("must be a mapping, with lines such as 'learning_rate: 2e-4'.")
    return {str(key).replace("-", "_"): value for key, value in (content or {}).items()}
