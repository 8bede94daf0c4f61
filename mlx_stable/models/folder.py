"""A model's folder: its config, tokenizer and processor settings. Nothing here loads weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mlx_stable import storage
from mlx_stable.errors import InputError
from mlx_stable.models import ops
from mlx_stable.models.base import Model
from mlx_stable.models.families import FAMILIES
from mlx_stable.models.images import ImageRecipe

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_ROPE_TYPES = ("default", "linear", "llama3")


@dataclass
class ModelFolder:
    name: str
    """As the user gave it: a path or a Hub id."""
    path: Path
    family: type[Model]
    config: dict[str, Any]

    @classmethod
    def open(cls, name: str) -> "ModelFolder":
        path = Path(name).expanduser()
        if path.is_file():
            raise InputError(f"{name} is a file. Give --model-path the folder that holds config.json.")
        if not path.is_dir():
            path = _download(name, _SMALL_FILES)
        model_type = storage.read_json_object(path / "config.json").get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise InputError(
                f"{name} has model_type {model_type!r}, which is not supported. "
                f"Choose a model of one of these types: {', '.join(FAMILIES)}."
            )
        config = _read_config(path)
        FAMILIES[model_type].adapt_config(config)
        return cls(name, path, FAMILIES[model_type], config)

    @property
    def context_length(self) -> int:
        return self.config["text_config"]["max_position_embeddings"]

    @cached_property
    def weight_files(self) -> list[Path]:
        if not Path(self.name).expanduser().is_dir():
            _download(self.name, ["model*.safetensors"], revision=self.path.name)
        index = self.path / "model.safetensors.index.json"
        listed = storage.read_json_object(index).get("weight_map", {}).values() if index.exists() else []
        files = [self.path / name for name in sorted(set(listed))]
        # Converted models often keep the index of the model that they came from.
        if not files or not all(file.exists() for file in files):
            files = sorted(self.path.glob("model*.safetensors"))
        if not files:
            raise InputError(f"{self.name} has no model*.safetensors file. Download or convert it again.")
        return files

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the weights or the config do."""
        return storage.digest_files([self.path / "config.json", *self.weight_files])

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.path, trust_remote_code=False)
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"Cannot load the tokenizer in {self.name}: {error}") from error
        # The processor's template wins, since the tokenizer's may know nothing of images.
        if not (self.path / "chat_template.jinja").exists():
            for name in ("processor_config.json", "chat_template.json"):
                tokenizer.chat_template = self._optional(name).get("chat_template") or tokenizer.chat_template
        if not tokenizer.chat_template:
            raise InputError(
                f"{self.name} has no chat template. Use its Instruct version, or add a chat_template.jinja."
            )
        return tokenizer

    def image_recipe(self, splitting: bool, max_size: int | None) -> ImageRecipe:
        processor = self._optional("processor_config.json")
        settings = processor.get("image_processor") or self._optional("preprocessor_config.json")
        if not settings:
            raise InputError(
                f"{self.name} has no image processor settings. Copy preprocessor_config.json from the base model."
            )
        return self.family.recipe(processor | settings, splitting, max_size)

    def _optional(self, name: str) -> dict[str, Any]:
        return storage.read_json_object(self.path / name) if (self.path / name).exists() else {}


def _download(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"The model {repository!r} is not a folder here, and the Hugging Face Hub did not provide it "
            f"({cause}). Check the path, or give a full id such as HuggingFaceTB/SmolVLM-256M-Instruct."
        ) from error


def _read_config(path: Path) -> dict[str, Any]:
    """The config with transformers' defaults filled in, and with RoPE spelled as mlx-vlm reads it."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False).to_dict()
    except (OSError, ValueError, KeyError, TypeError, StrictDataclassError) as error:
        raise InputError(f"{path / 'config.json'} is not a valid config: {error}") from error
    text, vision = config["text_config"], config["vision_config"]
    rope = text["rope_parameters"]
    text["rope_theta"], text["rope_scaling"] = rope["rope_theta"], rope
    text["num_key_value_heads"] = text.get("num_key_value_heads") or text["num_attention_heads"]
    head_width = text["hidden_size"] // text["num_attention_heads"]
    implemented: dict[str, tuple[Any, Any]] = {
        "rope_type": (rope.get("rope_type", "default"), _ROPE_TYPES),
        "partial_rotary_factor": (rope.get("partial_rotary_factor", 1), [1]),
        "text_config.hidden_act": (text["hidden_act"], ["silu"]),
        "text_config.head_dim": (text.get("head_dim") or head_width, [head_width]),
        "text_config.sliding_window": (text.get("sliding_window"), [None]),
        "vision_config.hidden_act": (vision["hidden_act"], ops.ACTIVATIONS),
    }
    for key, (value, allowed) in implemented.items():
        if value not in allowed:
            raise InputError(f"{path / 'config.json'} sets {key} to {value!r}, which is not implemented.")
    if config.get("quantization_config") and not config.get("quantization"):
        raise InputError(
            f"{path} is quantized in a format that MLX does not run. Use 16-bit weights or an MLX conversion."
        )
    return config
