"""The model card of an export."""

import re
from pathlib import Path

import yaml

from mlx_stable import __version__
from mlx_stable.adapters.base import SavedWeights
from mlx_stable.core.config import Options
from mlx_stable.core.wording import printable
from mlx_stable.export.read_back import Comparison

_IN_THE_HUB_CACHE = re.compile(r"/models--(.+?)--(.+?)/snapshots/")


def public_name(model: str) -> str:
    """The model's Hub id or folder name. Cards are shared, so they must not show a local path."""
    if cached := _IN_THE_HUB_CACHE.search(model):
        return f"{cached[1]}/{cached[2]}"
    is_local = model.startswith(("/", "~", ".")) or Path(model).is_dir()
    return Path(model).expanduser().resolve().name if is_local else model


def model_card(
    options: Options, base_model: str, saved: SavedWeights, comparison: Comparison, body: list[str]
) -> str:
    """The front matter and the opening that all formats share, followed by the paragraphs of `body`."""
    is_gguf = options.format == "gguf"
    is_merged = not (options.format == "peft" or options.lora_only)
    library = "mlx" if options.format == "merged" else options.format
    tags = [*saved.tags, *(["gguf"] if is_gguf else []), "mlx_stable"]
    header = {"base_model": public_name(base_model), "library_name": library, "tags": tags}
    precision = f" in {comparison.precision}" if is_gguf else ""
    opening = [
        f"{saved.describe(is_merged=is_merged)} {code(header['base_model'])}, whose licence applies.",
        f"Exported by mlx_stable {__version__}{precision}. Read back, its logits on {comparison.judged_on} "
        f"differ from those of the base model with the adapter by at most {comparison.max_difference:.2g}.",
    ]
    return f"---\n{yaml.safe_dump(header)}---\n\n" + "\n\n".join([*opening, *body]) + "\n"


def code_block(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def code(value: object) -> str:
    text = printable(str(value)).replace("\n", "\\n")
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def _fence(text: str, least: int) -> str:
    """More backticks than `text` has in a row, so that the text cannot close its code span or block."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
