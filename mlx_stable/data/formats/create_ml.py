"""Create ML: a JSON list of images, each with boxes around a centre or with labels."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mlx_stable.data import columns
from mlx_stable.data.formats.base import Entry, Format, table_entries
from mlx_stable.data.formats.source import Source, with_suffix

_IMAGE = ("image", "imagefilename", "imageurl")
_ANNOTATIONS = ("annotations", "annotation")
_OWN = (*_IMAGE, *_ANNOTATIONS, "verified")


def _first(row: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((row[key] for key in keys if key in row), None)


def _files_of(source: Source, files: list[Path]) -> list[Path]:
    def is_create_ml(row: dict[str, Any]) -> bool:
        items = _first(row, _ANNOTATIONS)
        if not (isinstance(_first(row, _IMAGE), str) and isinstance(items, list)):
            return False
        if row.keys() & {*source.hints.named_columns, *columns.ANY_ANSWER}:
            return False
        has_boxes = any(isinstance(item, dict) and "coordinates" in item for item in items)
        return has_boxes or (row.keys() <= set(_OWN) and all(isinstance(item, str) for item in items))

    lists = (file for file in with_suffix(files, ".json") if source.head(file).lstrip().startswith("["))
    return [file for file in lists if is_create_ml(source.first_row(file))]


def _read(source: Source, files: list[Path]) -> Iterator[Entry]:
    for entry, row in table_entries(source, files):
        with entry.reading():
            if not entry.fault:
                _fill(entry, {columns.canonical(name): value for name, value in row.items()})
        yield entry


def _fill(entry: Entry, row: dict[str, Any]) -> None:
    entry.names = [str(_first(row, _IMAGE) or "")]
    entry.columns = {name: value for name, value in row.items() if name not in _OWN}
    for item in row["annotation" if "annotation" in row else "annotations"]:
        if isinstance(item, str):
            entry.labels.setdefault("labels", []).append(str(item))
        else:
            numbers = [item["coordinates"][key] for key in ("x", "y", "width", "height")]
            entry.add_box(item["label"], numbers, "cxcywh")


FORMAT = Format("Create ML", "the annotations in {files}", _files_of, _read)
