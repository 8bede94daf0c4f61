"""An export's folder: staged, then moved into place around whatever else the user keeps there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors

from mlx_stable.core import ownership, storage
from mlx_stable.core.errors import InputError

FORMAT_VERSION = 1
CARD_FILE = "README.md"


def require_free(destination: Path, overwrite: bool, sources: list[Path]) -> None:
    if any(source.resolve().is_relative_to(destination.resolve()) for source in sources):
        raise InputError(f"{destination} holds the model or the adapter. Choose another --output-path.")
    if not destination.exists() or (
        destination.is_dir() and all(map(ownership.is_scratch, destination.iterdir()))
    ):
        return
    names = [destination / ownership.EXPORT_MANIFEST, destination / CARD_FILE]
    ownership.require_replaceable(names)
    if not any(map(ownership.is_ours, names)):
        raise InputError(f"{destination} exists, and is not an earlier export. Choose another --output-path.")
    if not overwrite:
        raise InputError(f"{destination} holds an export. Pass --overwrite to replace it.")


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """Yields the path of a folder to create and fill. The destination changes only on success."""
    destination = destination.resolve()
    try:
        if destination.exists():  # A killed export may have left its scratch folder in the parent.
            ownership.remove_abandoned(destination.parent)
        with ownership.scratch_folder(destination if destination.exists() else destination.parent) as scratch:
            yield (staged := storage.scratch_path(scratch))
            _publish(staged, destination)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"Cannot write {destination}: {error}. Make room, or choose another --output-path."
        ) from error


def _publish(staged: Path, destination: Path) -> None:
    files = sorted(file for file in staged.iterdir() if file.name != ownership.EXPORT_MANIFEST)
    hashes = {file.name: storage.digest_files([file]) for file in files}
    manifest = staged / ownership.EXPORT_MANIFEST
    storage.write_json(manifest, {"format_version": FORMAT_VERSION, "exported_files": hashes})
    for path in [*files, staged]:
        storage.sync(path)
    if not destination.exists():
        staged.rename(destination)
        return
    files = [manifest, *files]
    ownership.require_replaceable(destination / file.name for file in files)
    # Remove the earlier export first, so that a kill never leaves a mixture of two models.
    markers = [destination / CARD_FILE, destination / ownership.EXPORT_MANIFEST]
    earlier = [path for path in destination.iterdir() if ownership.is_exported(path) and path not in markers]
    ownership.remove([*earlier, *markers])
    for file in files:
        file.rename(destination / file.name)
    storage.sync(destination)
