"""Gives MLX a fast BLAS on Linux, where its wheel bundles the slow reference one."""

import ctypes
import importlib.util
import sys
from pathlib import Path

loaded: str | None = None
"""The OpenBLAS that MLX binds to, if `preload` found one in time."""


def preload() -> None:
    """Load OpenBLAS globally. It only takes effect before `mlx.core` is first imported."""
    global loaded
    if sys.platform != "linux" or "mlx.core" in sys.modules:
        return
    for library in ["libopenblas.so.0", *_opencv_copies()]:
        try:
            ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
        except OSError:
            continue
        loaded = library
        return


def advice() -> str | None:
    """The warning about a slow BLAS, or None if the BLAS is fast."""
    if sys.platform != "linux" or loaded:
        return None
    return (
        "OpenBLAS was not loaded before MLX, so matrix products may be tens of times slower. Install "
        "OpenBLAS (Debian: libopenblas0-pthread), and import mlx_stable before mlx."
    )


def _opencv_copies() -> list[str]:
    # NumPy and SciPy bundle OpenBLAS too, but with prefixed symbols that MLX cannot bind to.
    spec = importlib.util.find_spec("cv2")
    if spec is None or spec.origin is None:
        return []
    return sorted(map(str, Path(spec.origin).parents[1].glob("opencv*.libs/libopenblas*")))
