"""What full fine-tuning leaves in its output folder: a model that mlx-vlm or mlx-lm loads."""

from pathlib import Path
from typing import Any

from mlx_stable import storage
from mlx_stable.adapters import files
from mlx_stable.adapters.files import SavedAdapter
from mlx_stable.config import Options
from mlx_stable.exporting import merge, processor_files
from mlx_stable.exporting.destination import staging
from mlx_stable.exporting.processor_files import ImageSettings
from mlx_stable.inference.model import InferenceModel
from mlx_stable.models.images import PHONE_PHOTO


def write(inference: InferenceModel, options: Options, destination: Path, record: dict[str, Any]) -> None:
    """The installed weights, in the dtype that they were computed and validated in."""
    folder, model, tokenizer = inference.folder, inference.model, inference.tokenizer
    saved = SavedAdapter(destination, record, inference.require_adapter().spec)
    with staging(destination) as staged:
        staged.mkdir()
        merge.write_for_mlx(staged, folder, model, model.precision.dtype_name)
        images = ImageSettings.of(folder, options, tokenizer, PHONE_PHOTO)
        processor_files.write(staged, folder, saved, images, tokenizer.stop_ids)
        storage.write_json(staged / files.SETTINGS_FILE, record)
