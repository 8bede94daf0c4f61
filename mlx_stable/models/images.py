"""How a family wants its images: a description that the pipeline carries out without knowing the family."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from PIL.Image import Resampling

from mlx_stable.errors import InputError

Size = tuple[int, int]
"""Height, width."""


@dataclass(frozen=True)
class ImagePlan:
    """The steps from one image to its tiles."""

    resizes: tuple[Size, ...]
    """Applied in turn. Each rounds to 8 bits, so merging them would change the pixels."""
    grid: Size
    """Rows and columns of tiles. The image is padded with black to fill them."""
    tile: Size
    thumbnail: bool = False
    """Whether the whole image, shrunk to one tile, follows the tiles."""

    @property
    def tiles(self) -> int:
        return self.grid[0] * self.grid[1] + self.thumbnail


class ImageRecipe(ABC):
    """A family's image processor, less the pixel work."""

    defaults: ClassVar[dict[str, Any]]
    image_token: str
    """What the chat template writes for an image."""

    def __init__(self, settings: dict[str, Any], splitting: bool, max_size: int | None) -> None:
        shared = {"image_mean": 0.5, "image_std": 0.5, "rescale_factor": 1 / 255}
        self.settings = settings = (
            shared | self.defaults | {k: v for k, v in settings.items() if v is not None}
        )
        self.splitting, self.max_size = splitting, max_size
        self.resample = Resampling(settings["resample"])
        if self.resample not in (Resampling.BILINEAR, Resampling.BICUBIC, Resampling.LANCZOS):
            raise InputError(
                f"The model's processor resizes with {self.resample.name}, which is not implemented."
            )
        self.rescale: float = settings["rescale_factor"] if settings.get("do_rescale", True) else 1.0
        normalize = settings.get("do_normalize", True)
        self.mean: Any = settings["image_mean"] if normalize else 0.0
        self.std: Any = settings["image_std"] if normalize else 1.0

    @abstractmethod
    def plan(self, size: Size) -> ImagePlan: ...

    def placeholder(self, plan: ImagePlan) -> str:
        """The text that stands for the image, with one `image_token` for each run of them."""
        return self.image_token

    def run_length(self, plan: ImagePlan) -> int:
        """How many times each `image_token` of the placeholder is repeated."""
        return 1


def shrink_to_fit(size: Size, longest: int) -> Size:
    height, width = size
    if max(size) <= longest:
        return size
    if width >= height:
        return max(int(longest / (width / height)), 1), longest
    return longest, max(int(longest * (width / height)), 1)
