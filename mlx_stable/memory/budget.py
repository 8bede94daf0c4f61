"""How much memory a command may use. On a Mac, using more means swapping or a reboot."""

import shutil
import subprocess
import sys
from contextlib import suppress

import mlx.core as mx
import psutil

from mlx_stable.core.config import Options
from mlx_stable.core.errors import InputError
from mlx_stable.core.options import MemoryOptions
from mlx_stable.core.wording import gigabytes
from mlx_stable.models.folder import ModelFolder

_SAFE_FRACTION = 0.85


def of_idle_machine(options: MemoryOptions) -> int:
    if options.max_memory_gb is not None:
        return int(options.max_memory_gb * 1e9)
    recommended = mx.device_info().get("max_recommended_working_set_size")
    return int(recommended or _SAFE_FRACTION * psutil.virtual_memory().total)


def now(options: MemoryOptions) -> int:
    """The budget less other programs' memory, unless --max-memory-gb sets it."""
    if options.max_memory_gb is not None:
        return of_idle_machine(options)
    free = _SAFE_FRACTION * available_bytes() + mx.get_active_memory() + mx.get_cache_memory()
    return min(of_idle_machine(options), int(free))


def available_bytes() -> int:
    """On a Mac, psutil counts only free and inactive pages, which can be half of what macOS would give."""
    memory = psutil.virtual_memory()
    if sys.platform == "darwin":
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            command = [shutil.which("sysctl") or "/usr/sbin/sysctl", "-n", "kern.memorystatus_level"]
            percent = int(subprocess.run(command, capture_output=True, timeout=5, check=True).stdout)
            return memory.total * percent // 100
    return memory.available


def require_room_for_weights(options: Options, folder: ModelFolder) -> None:
    """Refuses a fallback model too large to load whole. Float32 files may halve, and quantizing shrinks."""
    if not folder.family.is_fallback:
        return
    stored = sum(file.stat().st_size for file in folder.weight_files)
    is_wide = (folder.config.get("dtype") or folder.config.get("torch_dtype")) == "float32"
    size = stored / (1 + is_wide) * (options.quantize or 16) / 16
    if size > (room := of_idle_machine(options)):
        raise InputError(
            f"The model's weights alone need {gigabytes(size)}, and {gigabytes(room)} is "
            "safe to use. Pass --quantize 4, raise --max-memory-gb, or choose a family in docs/models.md."
        )
