"""baseline.classifier: a run's ridge classifier, kept so that `eval` needs no training rows.

It is a safetensors file under another name, since mlx-vlm loads every .safetensors file as weights.
"""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from mlx_stable.adapters.record import IMAGE_SETTINGS
from mlx_stable.core import ownership, storage
from mlx_stable.evaluation.ridge import Ridge
from mlx_stable.session.session import Session
from mlx_stable.training.checkpointing.run_folder import CLASSIFIER_FILE

FORMAT_VERSION = 1


def features_id(session: Session) -> str:
    """Identifies the vision tower and image settings. A classifier is valid only for its own."""
    settings = tuple(getattr(session.options, name) for name in IMAGE_SETTINGS)
    return storage.digest_values(session.folder.fingerprint, settings)


def save(folder: Path, ridge: Ridge, features: str) -> None:
    tensors = {"weights": ridge.weights, "bias": ridge.bias}
    header = {"format_version": FORMAT_VERSION, "features": features, "classes": ridge.classes}
    content = safetensors.numpy.save(
        {name: np.ascontiguousarray(value, np.float32) for name, value in tensors.items()},
        {ownership.CLASSIFIER_SIGNATURE: json.dumps(header)},
    )
    ownership.write(folder / CLASSIFIER_FILE, content)


def load(folder: Path, features: str) -> Ridge | None:
    """The folder's classifier, or None if it is missing, damaged or fitted on other features."""
    with (
        suppress(OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError),
        safetensors.safe_open(folder / CLASSIFIER_FILE, "np") as file,
    ):
        header = json.loads(file.metadata()[ownership.CLASSIFIER_SIGNATURE])
        if (header["format_version"], header["features"]) == (FORMAT_VERSION, features):
            return Ridge(tuple(header["classes"]), file.get_tensor("weights"), file.get_tensor("bias"))
    return None
