"""Finds the images of a row or a turn, in whichever column or nested object they are."""

from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.core.wording import excerpt
from mlx_stable.data import columns, media
from mlx_stable.data.fields import Fields, Ledger
from mlx_stable.data.values import LISTS, is_blank, is_empty, unpacked

SOURCE_KEYS = ("bytes", "data", "base64", "b64_json", "image", "image_url", "path", "url", "src", "source")
"""The keys under which an object holds its image, best first. Later keys then only give its origin."""
_FILE_FACTS = ("type", "media_type", "mime_type", "mimetype", "format", "width", "height")
_TEXT_COLUMNS = frozenset(
    columns.CHAT + columns.QUESTION + columns.ANSWER + columns.CHOSEN + columns.REJECTED + columns.TOOLS
)


def image_keys(fields: Fields, reserved: str | None = None) -> list[str]:
    """The keys that hold the images. `reserved` is the answer's key."""
    values = fields.values
    likely = (k for k in fields.present(columns.IMAGE_IF_IT_LOOKS_LIKE_ONE) if media.holds_images(values[k]))
    single = fields.filled(columns.IMAGE) or next(likely, None)
    numbered = sorted(filter(None, map(columns.NUMBERED_IMAGE.fullmatch, values)), key=lambda m: int(m[1]))
    if keys := [*([single] if single else []), *(match[0] for match in numbered)]:
        return keys
    # In other columns, a bare file name may be text. Only embedded or nested images count.
    others = [key for key in fields.left() if key not in _TEXT_COLUMNS and key != reserved]
    holders = [key for key in others if _surely_holds_images(unpacked(values[key]))]
    return holders if len(holders) == 1 else []


def _surely_holds_images(value: Any) -> bool:
    return any(
        media.is_embedded(leaf) or (key and media.is_image(leaf) and not media.PDF_NAME.fullmatch(str(leaf)))
        for key, leaf in media.leaves("", value)
    )


def take_pictures(fields: Fields, keys: list[str], ledger: Ledger) -> list[Any]:
    """The paths, URLs and embedded images under `keys`. A `page` key chooses a PDF's pages."""
    found = [one for key in keys for one in _flatten(fields.take(key), f"in {fields.describe(key)}", ledger)]
    is_whole_pdf = len(found) == 1 and isinstance(found[0], str) and found[0].lower().endswith(".pdf")
    if is_whole_pdf and (key := fields.filled(columns.PAGE)):
        pages = unpacked(fields.take(key))
        return [f"{found[0]}#page={page}" for page in (pages if isinstance(pages, LISTS) else [pages])]
    return found


def _flatten(value: Any, place: str, ledger: Ledger) -> list[Any]:
    value = unpacked(value)
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O":
        return [picture for item in value for picture in _flatten(item, place, ledger)]
    if not isinstance(value, dict):
        return [] if is_blank(value) else [value]
    fields = ledger.open(value, place)
    if not (keys := own_keys(fields)) and not is_empty(value):
        raise BadRow(f"{excerpt(value)} is not an image. Give a path, a data URI or image bytes.")
    return take_pictures(fields, keys, ledger)


def own_keys(fields: Fields) -> list[str]:
    """The keys that hold the images of an image object, such as {"url": ...}."""
    holders = [key for key in fields.left() if media.holds_images(fields.values[key])]
    key = next((key for key in SOURCE_KEYS if key in holders), None)
    if key is None and holders:
        return holders
    if (key := key or fields.filled(SOURCE_KEYS)) is None:
        return []
    fields.used |= {*_FILE_FACTS, "path", "url"} - {key}
    return [key]
