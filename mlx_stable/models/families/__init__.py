"""The supported families, by the `model_type` in config.json."""

from mlx_stable.models.base import Model
from mlx_stable.models.families.idefics3 import Idefics3
from mlx_stable.models.families.mllama import Mllama

FAMILIES: dict[str, type[Model]] = {"idefics3": Idefics3, "smolvlm": Idefics3, "mllama": Mllama}
