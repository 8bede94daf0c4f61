"""Adapters on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from mlx_stable import downloads
from mlx_stable.adapters import files, peft
from mlx_stable.errors import InputError
from mlx_stable.options import StrPath

REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_id(name: StrPath) -> bool:
    """Inside a folder that exists, a missing name is a slip of the hand."""
    return bool(REPOSITORY_ID.fullmatch(os.fspath(name))) and not Path(name).parent.exists()


def download(name: str) -> str:
    wanted = [files.CONFIG_FILE, files.WEIGHTS_FILE, files.SETTINGS_FILE, peft.WEIGHTS_FILE]
    if_absent = (
        f"The adapter {name} does not exist here, and the Hugging Face Hub did not provide it ({{cause}}). "
        "Check the path, or run `hf auth login` if it is private."
    )
    path = downloads.download(name, wanted, if_absent)
    if not Path(path, files.CONFIG_FILE).exists():
        raise InputError(f"{name} on the Hub is no adapter. If it is a whole model, give it to --model-path.")
    return str(path)
