"""The model card of an export."""

import re
from pathlib import Path

import yaml

from mlx_stable import __version__
from mlx_stable.adapters.base import SavedWeights
from mlx_stable.core.wording import printable
from mlx_stable.export.snippet import Snippet

_LIBRARIES = {"peft": "peft", "merged": "mlx", "transformers": "transformers"}
_IN_THE_HUB_CACHE = re.compile(r"/models--(.+?)--(.+?)/snapshots/")


def public_name(model: str) -> str:
    """A card is made to be shared, and a local path says more about its owner than about the model."""
    if cached := _IN_THE_HUB_CACHE.search(model):
        return f"{cached[1]}/{cached[2]}"
    is_local = model.startswith(("/", "~", ".")) or Path(model).is_dir()
    return Path(model).expanduser().resolve().name if is_local else model


def model_card(
    kind: str,
    base_model: str,
    saved: SavedWeights,
    snippet: Snippet | None,
    caveats: list[str],
    difference: float,
    judged_on: str,
) -> str:
    name, settings = public_name(base_model), saved.record.preprocessing
    header = {"base_model": name, "library_name": _LIBRARIES[kind], "tags": [*saved.tags, "mlx_stable"]}
    lines = [
        f"{saved.describe(is_merged=kind != 'peft')} {code(name)}, whose licence applies.",
        f"Exported by mlx_stable {__version__}. Read back, its logits on {judged_on} differ "
        f"from those of the base model with the adapter by at most {difference:.2g}.",
        *(_usage(snippet) if snippet else []),
        *caveats,
    ]
    if settings:
        listed = "\n".join(f"- {code(key)}: {code(value)}" for key, value in settings.items())
        lines.append(f"These were the settings of its training.\n\n{listed}")
    return f"---\n{yaml.safe_dump(header)}---\n\n" + "\n\n".join(lines) + "\n"


def _usage(snippet: Snippet) -> list[str]:
    question, fence = snippet.prompt.question, fence_for(str(snippet), 3)
    where = " in the export's folder" if snippet.location == "." else ""
    photo = ", with a photo called `photo.jpg` at hand" if snippet.tokenizer.takes_images else ""
    return [
        f"It was trained with the prompt {code(question)}."
        if question
        else "It was trained on many prompts.",
        f"Run this{where}{photo}:",
        f"{fence}python\n{snippet}\n{fence}",
    ]


def code(value: object) -> str:
    """A code span that no text can close."""
    text = printable(str(value)).replace("\n", "\\n")
    return f"{fence_for(text, 1)} {text} {fence_for(text, 1)}" if "`" in text else f"`{text}`"


def fence_for(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
