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
    """How llama.cpp's input will differ from training's, each with its remedy."""
    flags: tuple[str, ...] = ()
    """Command-line flags for llama.cpp."""
    tiled_edge: int | None = None
    """The mmproj's limit on the longer side of a grid of tiles. 0 means one tile for the whole image."""
    token: str | None = None
    """The chat template's image token, if the template must see images to write training's prompt."""
    margin: str = ""
    """The text that training put on both sides of an image."""
    lead: str = ""
    """The text that llama.cpp puts before an image, whether or not training did."""
    without_lead: str = ""
    """The warning to give if training did not put `lead` before an image."""

    def differences_for(self, question: str) -> list[str]:
        """`question` is the training prompt, with `<image>` for any image that did not come first."""
        has_lead = question.count(f"{self.lead}<image>") == question.count("<image>") > 0
        return [*([self.without_lead] if self.lead and not has_lead else []), *self.differences]

    def prompt_for(self, question: str) -> str:
        """The prompt to give llama.cpp so that the model sees `question`."""
        return question.replace(f"{self.lead}<image>", MARKER).replace("<image>", MARKER)


Describe = Callable[[ImageRecipe, bool], ImageHandling]
"""A function of the adapter's image recipe, and of whether the export has its own mmproj."""


def tiled(recipe: ImageRecipe, has_mmproj: bool) -> ImageHandling:
    """SmolVLM cuts an image into tiles."""
    plans = [recipe.plan(shape) for shape in _SHAPES]
    (rows, columns), side = plans[0].grid, plans[0].tile[0]
    edges = [max(plan.grid) * side if plan.thumbnail else 0 for plan in plans]
    edge = edges[0]
    handling, differences = ImageHandling(), []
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
            # Builds after b9222 read an edge of 0 as the photo's own size, unless this flag limits it.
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
    """Qwen keeps an image's own size, within token limits that llama.cpp takes only as flags."""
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
    """Gemma 3 stretches every image to one square."""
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
