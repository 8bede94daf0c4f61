"""Atomic writes, file locks, and the hash that identifies content."""

import fcntl
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from mlx_stable.core.errors import InputError

PARTIAL_SUFFIX = ".partial"


def scratch_path(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"


def write_atomically(path: Path, content: bytes | Iterable[bytes], durable: bool = True) -> None:
    """Replace `path` in one step. With `durable`, the content is on disk before the name is."""
    partial = scratch_path(path.parent)
    try:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            if durable:
                file.flush()
                flush_to_disk(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Raises `BlockingIOError` if another process holds the lock. Any exit releases the lock."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def flush_to_disk(descriptor: int) -> None:
    # On macOS, fsync stops at the drive's cache. F_FULLFSYNC goes further, but network volumes refuse it.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush_to_disk(descriptor)
    finally:
        os.close(descriptor)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json_bytes(value))


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it or download it again.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold a JSON object. Restore it or download it again.")
    return value


def require_known_format(path: Path, content: dict[str, Any], newest: int) -> None:
    version = content.get("format_version")
    if not isinstance(version, int) or version > newest:
        raise InputError(
            f"{path} has format version {version!r}, and this release reads up to {newest}. "
            "Upgrade mlx_stable."
        )


def digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def digest_values(*values: object) -> str:
    """A hash of values that have a stable `repr`."""
    return digest(ascii(values).encode())


def digest_files(paths: Iterable[Path], advance: Callable[[int], None] = lambda _: None) -> str:
    state = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                state.update(block)
                advance(len(block))
    return state.hexdigest()
