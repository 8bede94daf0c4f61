"""PDF pages as images."""

import io
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import install_hint

SIGNATURE = b"%PDF-"
_SCALE = 2
"""Pixels to a point, which makes 144 dpi."""
_LONGEST_SIDE = 4096
_PDFIUM = threading.Lock()  # PDFium is not thread-safe, even across documents.


def page_count(content: Path | bytes, label: str) -> int:
    with _opened(content, label) as document:
        return len(document)


def render(content: Path | bytes, page: int, label: str) -> bytes:
    """One page, as a PPM file."""
    with _opened(content, label) as document, closing(document[page - 1]) as sheet:
        with closing(sheet.render(scale=min(_SCALE, _LONGEST_SIDE / max(sheet.get_size())))) as bitmap:
            bitmap.to_pil().convert("RGB").save(buffer := io.BytesIO(), "PPM")
        return buffer.getvalue()


@contextmanager
def _opened(content: Path | bytes, label: str) -> Iterator[Any]:
    try:
        import pypdfium2
    except ImportError:
        raise BadRow(f"{label} is a PDF, which needs an extra. {install_hint('pdf')}") from None
    try:
        with _PDFIUM, closing(pypdfium2.PdfDocument(content)) as document:
            document.init_forms()  # Filled-in form fields are drawn only after this call.
            yield document
    except (pypdfium2.PdfiumError, OSError) as error:
        raise BadRow(f"{label} cannot be read ({error}). Save it again, without a password.") from error
