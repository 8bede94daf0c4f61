"""The model card of a GGUF export."""

import re

import yaml

from mlx_stable import __version__
from mlx_stable.adapters.base import SavedWeights
from mlx_stable.core.wording import printable
from mlx_stable.export.card import code, fence_for
from mlx_stable.export.gguf.images import MARKER
from mlx_stable.export.gguf.usage import PHOTO_FILE, Usage
from mlx_stable.export.read_back import Comparison


def model_card(
    base_model: str,
    saved: SavedWeights,
    kind: str,
    comparison: Comparison,
    usage: Usage,
    differences: list[str],
) -> str:
    header = {"base_model": base_model, "library_name": "gguf", "tags": [*saved.tags, "gguf", "mlx_stable"]}
    paragraphs = [
        f"{saved.describe(is_merged=not usage.lora_only)} {code(base_model)}, whose licence applies.",
        f"Exported by mlx_stable {__version__} in {kind}. Read back, its logits on {comparison.judged_on} "
        "differ from those of the base model with the adapter by at most "
        f"{comparison.max_difference:.2g}.",
    ]
    if usage.prompt:
        paragraphs += ["This asks what training asked:", _block(usage.prompt, "text")]
        if MARKER in usage.prompt:
            paragraphs.append(f"An image goes in the place of `{MARKER}`.")
        if re.search(r"\{.+\}", usage.prompt):
            paragraphs.append("In training, a column's name in braces stood for that column's value.")
    if usage.lora_only:
        names = " and ".join(f"`{file}`" for file in usage.model_files)
        paragraphs.append(f"Put the base model's GGUF in this folder, as {names}.")
    photo = f", with an image of yours as `{PHOTO_FILE}`" if usage.takes_images else ""
    paragraphs += [
        f"To run it in llama.cpp, in this folder{photo}:",
        _block(usage.command, "sh"),
        "For Ollama, run `ollama create my-model` in this folder.",
        *usage.ollama_caveats,
    ]
    if differences:
        listed = "\n".join(f"- {printable(difference)}" for difference in differences)
        paragraphs += ["Where llama.cpp differs from training:", listed]
    return f"---\n{yaml.safe_dump(header)}---\n\n" + "\n\n".join(paragraphs) + "\n"


def _block(text: str, language: str) -> str:
    """A code block that no text can close."""
    fence = fence_for(text, 3)
    return f"{fence}{language}\n{printable(text)}\n{fence}"
