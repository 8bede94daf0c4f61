"""Annotation formats that are known but not read. They are refused by name, and never learned as text."""

import re
from pathlib import Path

from mlx_stable.core.errors import UnusableData
from mlx_stable.data.formats.source import Source, with_suffix

_AS_BOXES = "Export or convert it to COCO, Pascal VOC or YOLO."
_NUMBER = r"-?\d+(\.\d+)?"
_DOCUMENTS = {
    "the VGG Image Annotator's format": r'"shape_attributes"\s*:|"_via_settings"|region_shape_attributes',
    "Supervisely's format": r'"classTitle"\s*:',
    "Labelbox's format": r'"(Labeled Data|data_row)"\s*:',
    "VoTT's format": r'(?s)"asset"\s*:\s*\{.*"regions"\s*:',
    "V7 Darwin's format": r'"schema_ref"\s*:\s*"[^"]*darwin',
    "SuperAnnotate's format": r'(?s)"instances"\s*:\s*\[.*"classId"\s*:',
    "Label Studio's storage format": r'(?s)"from_name"\s*:.*"task"\s*:\s*\{',
    "a segmentation data set, with masks": r"\APixel Value, ?Class",
}
_LINES = {
    "KITTI's format": rf"[A-Za-z]\S*( +{_NUMBER}){{14,15}}",
    "ICDAR's format, with a box for each word": rf'({_NUMBER}, ?){{4}}.+|({_NUMBER} ){{4}}".*"',
    "a list of boxes in pixels": rf"\S+(\s+{_NUMBER}){{4,5}}|({_NUMBER}\s+){{4}}\D+",
}


def refuse(source: Source, files: list[Path]) -> None:
    """Returns only if none of the files is in such a format, or if the user has said what to learn."""
    if source.hints.task not in ("auto", "detection") or source.hints.answer_columns:
        return
    for file in with_suffix(files, ".json", ".ndjson", ".csv"):
        head = source.head(file)
        if name := next((name for name, pattern in _DOCUMENTS.items() if re.search(pattern, head)), None):
            raise UnusableData(f"{file} seems to be {name}, which cannot be read. {_AS_BOXES}")
    texts = (f for f in with_suffix(files, ".txt") if f.stem.removeprefix("gt_") in source.photo_names)
    heads = {file: lines for file in texts if (lines := source.head_lines(file))}
    for name, pattern in _LINES.items():
        found = [file for file, lines in heads.items() if all(re.fullmatch(pattern, line) for line in lines)]
        if 2 * len(found) > len(heads):
            raise UnusableData(
                f"{found[0]} seems to be {name}, which cannot be read. {_AS_BOXES} "
                "If the files hold text to learn, pass --task text."
            )
