"""How to make llama.cpp prepare images as training did, and where it cannot."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mlx_stable.models.families.qwen2_vl import QwenRecipe
from mlx_stable.models.images import PHONE_PHOTO, ImageRecipe

MARKER = "<__media__>"
"""An image's place in a prompt for llama.cpp."""
_SHAPES = (PHONE_PHOTO, (1000, 1000), (1000, 1500), (900, 1600))


@dataclass(frozen=True)
class ImageHandling:
    differences: tuple[str, ...] = ()
    """What llama.cpp will see that training did not, each with its remedy."""
    flags: tuple[str, ...] = ()
    """For llama.cpp's programs."""
    tiled_edge: int | None = None
    """For the mmproj: the longer side of an image's grid of tiles. At 0 it gets only the whole view."""
    token: str | None = None
    """What the chat template writes for an image, if it must see images to write the prompt of training."""
    margin: str = ""
    """The text that training put on both sides of an image."""
    lead: str = ""
    """The text that llama.cpp puts before an image, whether or not training did."""
    without_lead: str = ""
    """The difference, if training did not."""

    def differences_for(self, question: str) -> list[str]:
        """`question` is that of training, with `<image>` for any image that did not come first."""
        has_lead = question.count(f"{self.lead}<image>") == question.count("<image>") > 0
        return [*([self.without_lead] if self.lead and not has_lead else []), *self.differences]

    def prompt_for(self, question: str) -> str:
        """What makes llama.cpp write that question."""
        return question.replace(f"{self.lead}<image>", MARKER).replace("<image>", MARKER)


Describe = Callable[[ImageRecipe, bool], ImageHandling]
"""Takes the adapter's recipe, and whether the export has an mmproj of its own."""


def tiled(recipe: ImageRecipe, has_mmproj: bool) -> ImageHandling:
    """SmolVLM."""
    plans = [recipe.plan(shape) for shape in _SHAPES]
    (rows, columns), side = plans[0].grid, plans[0].tile[0]
    edges = [max(plan.grid) * side if plan.thumbnail else 0 for plan in plans]
    edge, handling, differences = edges[0], ImageHandling(), []
    if not has_mmproj and edge != recipe.settings["size"].get("longest_edge"):
        differences.append(
            "The base model's mmproj cuts a photo into more tiles than training did. Leave out --lora-only, "
            "or train without --no-image-splitting, --max-image-size and --max-image-tokens."
        )
    elif edge:
        differences.append(
            "Where a photo does not fill its grid of tiles, llama.cpp b9222 adds black bars, and training "
            f"stretched it. Stretch each photo to its grid: {columns * side}x{rows * side} if it is 4:3. "
            "It also shrinks the whole view with a coarser filter, which can change an unsure answer."
        )
    else:
        handling = ImageHandling(
            # Builds after b9222 take an edge of 0 to mean the photo's own size, unless this limits it.
            flags=("--image-max-tokens", str(recipe.tokens(plans[0]))),
            lead="\n\n",
            without_lead="llama.cpp puts a blank line before a one-tile image, and that can change many "
            f"answers. For the very tokens of training, train with --max-image-size {side} and a prompt "
            r"that has one too: --prompt $'Photo:\n\n\n<image>Your question'.",
        )
        differences.append(
            f"llama.cpp resizes with a coarser filter, so stretch each photo to {side}x{side} first. "
            "Builds after b9222 add a tile to a one-tile image."
        )
    if len(set(edges)) > 1:
        differences.append(
            "llama.cpp limits this model's tiles by the longer side, so only photos near 4:3 get those of "
            f"training. Train with --max-image-size {edge or 2 * side} in place of --max-image-tokens."
        )
    return replace(handling, differences=tuple(differences), tiled_edge=edge, token=recipe.image_token)


def native(recipe: ImageRecipe, has_mmproj: bool) -> ImageHandling:
    """Qwen. llama.cpp takes these limits only as flags."""
    assert isinstance(recipe, QwenRecipe)
    least, most = (max(pixels // recipe.step**2, 1) for pixels in recipe.pixel_limits)
    differences = []
    if recipe.max_size:
        most = min(most, recipe.tokens(recipe.plan(PHONE_PHOTO)))
        differences.append(
            f"llama.cpp limits an image's tokens and not its sides. Scale photos to {recipe.max_size} pixels "
            f"at most, or train with --max-image-tokens {most} in place of --max-image-size."
        )
    flags = ("--image-min-tokens", str(min(least, most)), "--image-max-tokens", str(most))
    return ImageHandling(tuple(differences), flags)


def square(recipe: ImageRecipe, has_mmproj: bool) -> ImageHandling:
    """Gemma 3."""
    height, width = recipe.plan(PHONE_PHOTO).tile
    differences = [
        "llama.cpp adds black bars to a photo that is not square, and training stretched it. No training "
        f"flag does the same, so stretch each photo to {width}x{height} first."
    ]
    if recipe.max_size and recipe.max_size < max(height, width):
        differences.append(
            f"Training blurred the photos by shrinking them to {recipe.max_size} pixels, and llama.cpp does "
            "not. Train without --max-image-size, which saves this model no tokens."
        )
    return ImageHandling(tuple(differences), token=recipe.image_token, margin="\n\n")
