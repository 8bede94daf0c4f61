"""Speeds up the C++ compiler that MLX calls for each fused kernel on a CPU, from a second to a tenth."""

import shutil
import subprocess
from pathlib import Path

import mlx.core as mx

_HEADER = "mlx/backend/cpu/compiled_preamble.h"


def write_quick_compiler(folder):
    """A `g++` that has MLX's header precompiled, and does not optimise. False where none is needed."""
    header, real = Path(mx.__file__).with_name("include") / _HEADER, shutil.which("g++")
    if mx.metal.is_available() or not (real and header.exists()):
        return False
    (folder / _HEADER).parent.mkdir(parents=True)
    flags = ["-std=c++17", "-O0", "-w", "-fPIC", "-I", header.parents[3]]
    subprocess.run([real, *flags, "-x", "c++-header", header, "-o", folder / f"{_HEADER}.gch"], check=True)
    (folder / "g++").write_text(f'#!/bin/sh\nexec "{real}" -I "{folder}" "$@" -O0 -w\n')
    (folder / "g++").chmod(0o755)
    return True
