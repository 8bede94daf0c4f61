"""Photos as a browser can show them, and embedded images as files."""

import io
import os
import threading
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from PIL import Image

from mlx_stable.core import storage
from mlx_stable.data import images, limits
from mlx_stable.data.example import ImageSource

SIZES = {"small": 384, "large": 2048}
"""The longer side of each size, in pixels."""
_KEPT_THUMBNAILS = 1024
_decoders = threading.Semaphore(6)
"""A large photo takes hundreds of megabytes while it is decoded."""


def as_file(source: ImageSource, folder: Path) -> ImageSource:
    """The image by an absolute path. Embedded bytes are written unchanged, so cached features still apply."""
    if isinstance(source.content, Path):
        return replace(source, content=Path(os.path.abspath(source.content)))  # noqa: PTH100 - keeps links
    suffix = "pdf" if source.page else "png"
    with suppress(OSError, ValueError, Image.DecompressionBombError):
        suffix = (Image.open(io.BytesIO(source.content)).format or suffix).lower()
    if not (path := folder / f"{storage.digest(source.content)}.{suffix}").exists():
        folder.mkdir(exist_ok=True)
        storage.write_atomically(path, source.content, durable=False)
    return replace(source, content=path)


def stamp(source: ImageSource) -> str:
    """A value that changes when the file does."""
    assert isinstance(source.content, Path)
    try:
        status = source.content.stat()
    except OSError as error:
        raise images.unreadable(source, error) from error
    return storage.digest_values(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(_KEPT_THUMBNAILS)
def thumbnail(source: ImageSource, _stamp: str) -> bytes:
    return as_jpeg(source, SIZES["small"])


def as_jpeg(source: ImageSource, side: int) -> bytes:
    """The upright picture that the model gets, with no side over `side`."""
    with _decoders:
        content = images.read_bytes(source)
        picture = _drafted(content, side) or Image.fromarray(images.decode(content, source.label))
        picture.thumbnail((side, side))
        picture.save(buffer := io.BytesIO(), "JPEG", quality=88)
    return buffer.getvalue()


def _drafted(content: bytes, side: int) -> Image.Image | None:
    """A JPEG decodes much faster at a fraction of its size. None for other files, and for faulty ones."""
    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        picture = Image.open(io.BytesIO(content), formats=["JPEG"])
        if picture.width * picture.height <= limits.IMAGE_PIXELS:
            scale = min(side / max(picture.size), 1)
            picture.draft(None, (max(int(picture.width * scale), 1), max(int(picture.height * scale), 1)))
            return images.to_rgb(picture)
    return None
