"""Whatever a row holds for an image -> an `ImageSource`."""

import base64
import io
import os
import threading
import time
import unicodedata
import urllib.parse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from mlx_stable.core import storage
from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data import images, limits, media, pdf
from mlx_stable.data.example import ImageSource

_EMBEDDED = "the embedded image"


class ImageLocator:
    def __init__(self, image_root: Path | None, download_dir: Path | None) -> None:
        """URLs are refused unless there is a `download_dir` to keep them in."""
        self._image_root, self._download_dir = image_root, download_dir
        self.settings = image_root, download_dir
        self._named: dict[tuple[str, Path], list[ImageSource]] | None = None
        self._lock = threading.Lock()
        self._failed_downloads: dict[str, str] = {}

    @contextmanager
    def remembering(self) -> Iterator[dict[tuple[str, Path], list[ImageSource]]]:
        """Look up each path or URL once. Yields the images found, keyed by name and the row's folder."""
        self._named = {}
        try:
            yield self._named
        finally:
            self._named = None

    def locate(self, value: Any, folder: Path) -> list[ImageSource]:
        """One image, or the pages of a PDF."""
        if isinstance(value, Image.Image):
            return [self._from_memory(value)]
        if not isinstance(value, str | os.PathLike | bytes | bytearray):
            raise BadRow(f"{excerpt(value)} is not an image. Give a path, a data URI or image bytes.")
        if isinstance(value, bytes | bytearray):
            source = ImageSource(_EMBEDDED, bytes(value))
            return _pages(source, None) if value.startswith(pdf.SIGNATURE) else [source]
        text = str(value).strip()
        if text[:5].lower() == "data:" or media.is_base64(text):
            try:
                content = base64.b64decode(text.rpartition(",")[2] + "==", altchars="-_")
            except ValueError as error:
                raise BadRow(f"the embedded image is not valid base64 ({error}). Encode it again.") from error
            return self.locate(content, folder)
        if self._named is None:
            return self._by_name(text, folder)
        if (sources := self._named.get((text, folder))) is None:
            sources = self._named[text, folder] = self._by_name(text, folder)
        return sources

    def _by_name(self, text: str, folder: Path) -> list[ImageSource]:
        if media.is_url(text):
            return [ImageSource(f"the image {excerpt(text, 200)}", self._download(text), name=text)]
        name = urllib.parse.unquote(text[len("file://") :]) if text[:7].lower() == "file://" else text
        document = media.PDF_NAME.fullmatch(name)
        path = self._find(document[1] if document else name, self._image_root or folder)
        if document:
            return _pages(ImageSource(str(path), path, name=document[1]), document[2])
        return [ImageSource(f"the image {path}", path, name=text)]

    def _from_memory(self, image: Image.Image) -> ImageSource:
        buffer = io.BytesIO()
        with self._lock:  # Rows may share an image, and Pillow's lazy loading is not thread-safe.
            try:
                images.to_rgb(image).save(buffer, "PPM")
            except (OSError, ValueError) as error:
                raise BadRow(f"the in-memory image cannot be read ({error}). Open it again.") from error
        return ImageSource(_EMBEDDED, buffer.getvalue())

    def _find(self, name: str, folder: Path) -> Path:
        # os.path, unlike pathlib, takes an impossible name or an unknown ~user as simply absent.
        spellings = [name, name.replace("\\", "/")]
        spellings += [unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD")]
        for root in (folder, folder / "images"):
            for spelling in dict.fromkeys(spellings):
                path = root / (os.path.expanduser(spelling) if spelling.startswith("~/") else spelling)  # noqa: PTH111
                if os.path.isfile(path):  # noqa: PTH113
                    return path
        raise BadRow(
            f"the image {excerpt(name, 200)} is missing from {folder}. "
            "Correct the path, or name the images' folder with --image-root."
        )

    def _download(self, url: str) -> Path:
        import httpx2

        quoted = excerpt(url, 200)
        if self._download_dir is None:
            raise BadRow(f"the image {quoted} is a URL. Pass --fetch-image-urls to download it.")
        path = self._download_dir / storage.digest_values(url)
        with self._lock:
            if url not in self._failed_downloads and not path.exists():
                try:
                    self._download_dir.mkdir(parents=True, exist_ok=True)
                    content = _fetch(url)
                    images.verified_size(content, "what came back")  # Never keep an error page.
                    storage.write_atomically(path, content)
                except (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
                    self._failed_downloads[url] = str(error)
        if (cause := self._failed_downloads.get(url)) is not None:
            raise BadRow(f"the image {quoted} did not download ({cause}). Check the URL.")
        return path


def _pages(document: ImageSource, chosen: str | None) -> list[ImageSource]:
    label = document.label
    pages = range(1, pdf.page_count(document.content, label) + 1)
    if chosen is not None and int(chosen) not in pages:
        raise BadRow(f"{label} has no page {chosen}. Count its pages from 1 to {len(pages)}.")
    return [
        ImageSource(f"page {page} of {label}", document.content, page, f"{document.name}#page={page}")
        for page in (pages if chosen is None else [int(chosen)])
    ]


def _fetch(url: str) -> bytes:
    import httpx2

    timeout = limits.DOWNLOAD_SECONDS
    deadline, content = time.monotonic() + timeout, bytearray()
    headers = {"User-Agent": "mlx_stable"}
    with httpx2.stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
        if response.is_error:
            raise ValueError(f"HTTP error {response.status_code}: {response.reason_phrase}")
        for block in response.iter_bytes():
            content += block
            if len(content) > limits.DOWNLOAD_BYTES:
                raise ValueError(f"it is over the limit of {limits.DOWNLOAD_BYTES // 10**6} MB")
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took over {timeout} s")
    return bytes(content)
