"""The model card of an export."""

import re
from pathlib import Path
from typing import Any

import yaml

from mlx_stable import __version__, console
from mlx_stable.adapters.lora import LoraSpec

_LIBRARIES = {"peft": "peft", "merged": "mlx", "transformers": "transformers"}


def model_card(
    kind: str, base_model: str, spec: LoraSpec, settings: dict[str, Any], difference: float, judged_on: str
) -> str:
    is_local = Path(base_model).expanduser().is_dir()
    # A card is made to be shared, and a local path says more about its owner than about the model.
    name = Path(base_model).expanduser().resolve().name if is_local else base_model
    header = {"base_model": name, "library_name": _LIBRARIES[kind], "tags": ["lora", "mlx_stable"]}
    method = "DoRA" if spec.dora else "rsLoRA" if spec.rslora else "LoRA"
    lines = [
        f"A {method} adapter of rank {spec.rank} and alpha {spec.alpha:g}, "
        f"{'for' if kind == 'peft' else 'merged into'} {_code(name)}, whose licence applies.",
        f"Exported by mlx_stable {__version__}. Read back, its logits on {judged_on} differ "
        f"from those of the base model with the adapter by at most {difference:.2g}.",
    ]
    if settings:
        listed = "\n".join(f"- {_code(key)}: {_code(value)}" for key, value in settings.items())
        lines.append(f"It was trained with these settings. Prepare its inputs the same way.\n\n{listed}")
    return f"---\n{yaml.safe_dump(header)}---\n\n" + "\n\n".join(lines) + "\n"


def _code(value: object) -> str:
    """A code span that no text can close."""
    text = console.printable(str(value)).replace("\n", "\\n")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
