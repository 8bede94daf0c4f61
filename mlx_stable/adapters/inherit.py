"""Options that an existing adapter settles."""

from pathlib import Path
from typing import Any

from mlx_stable import config
from mlx_stable.adapters import hub
from mlx_stable.adapters.files import SavedAdapter, read_settings, read_whole_record
from mlx_stable.errors import InputError
from mlx_stable.options import StrPath

_INHERITED = (
    *("no_image_splitting", "max_image_size", "max_image_tokens", "max_seq_length"),
    *("ignore_columns", "classes", "box_style"),
)
_COLUMNS = ("prompt", "answer_column", "image_column")
SAVED_SETTINGS = (*_INHERITED, *_COLUMNS)
_SHAPE = ("target_modules", "lora_layers", "train_experts", "train_vision", "train_projector")


def with_adapter(given: dict[str, Any]) -> dict[str, Any]:
    """`given`, completed from the adapter that it names. A flag that contradicts the adapter is an error."""
    if "adapter_path" not in given:
        return given
    if hub.is_hub_id(given["adapter_path"]):
        given = given | {"adapter_path": hub.download(given["adapter_path"])}
    saved = SavedAdapter.open(given["adapter_path"])
    spec = saved.spec
    fixed = {"lora_rank": spec.rank, "lora_alpha": spec.alpha, "dora": spec.dora, "rslora": spec.rslora}
    if saved.quantization:
        fixed["quantize"] = next(iter(saved.quantization.values())).get("bits")
    for name, value in (fixed | dict.fromkeys(_SHAPE, False)).items():
        if given.get(name, value) != value:
            has = "decides which modules are adapted" if name in _SHAPE else f"has {value}"
            raise InputError(f"{config.flag(name)} conflicts with --adapter-path, which {has}. Leave it out.")
    inherited = {name: value for name, value in saved.settings.items() if name in _INHERITED}
    if base := saved.config.get("base_model") or saved.config.get("base_model_name_or_path"):
        inherited["model_path"] = base
    try:
        inherited = config.gather(inherited, config.FIELDS)
    except InputError as error:
        raise InputError(f"The settings saved with {given['adapter_path']} are damaged: {error}") from error
    return {"lora_dropout": spec.dropout} | inherited | given | fixed


def with_base_of_whole(given: dict[str, Any]) -> dict[str, Any]:
    """A fully fine-tuned model is taken as a change to its base, like an adapter, under either flag."""
    path = given.get("model_path")
    if (
        not path
        or given.keys() & {"adapter_path", "quantize"}
        or not read_whole_record(Path(path).expanduser())
    ):
        return given
    return {name: value for name, value in given.items() if name != "model_path"} | {"adapter_path": path}


def with_exported(given: dict[str, Any], model: Path) -> dict[str, Any]:
    """Where the model is a merged export, with the image settings that its adapter had."""
    saved = {} if "adapter_path" in given else read_settings(model).get("preprocessing", {})
    return config.gather({name: saved.get(name) for name in _INHERITED}, config.FIELDS) | given


def saved_columns(adapter_path: StrPath | None) -> dict[str, str]:
    """The prompt and column names of training. They apply only to rows that they suit."""
    settings = SavedAdapter.open(adapter_path).settings if adapter_path else {}
    return {name: value for name, value in settings.items() if name in _COLUMNS and isinstance(value, str)}
