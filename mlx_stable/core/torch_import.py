"""Keeps transformers from importing torch, which takes seconds and which no command uses."""

import sys

is_command = False
"""Set by the command line. A program that calls our functions may want torch in transformers later."""


def avoid() -> None:
    """Transformers looks for torch once, as it is imported. Other code can still import torch afterwards."""
    if not is_command or {"torch", "transformers"} & sys.modules.keys():
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers.utils import is_torch_available

        is_torch_available()
    finally:
        del sys.modules["torch"]
