"""Pascal VOC: an XML file for each image."""

from collections import defaultdict
from functools import partial
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from mlx_stable.core.errors import BadRow
from mlx_stable.data import split_names, text_files
from mlx_stable.data.annotations.rows import Rows
from mlx_stable.data.boxes import Annotation, Box, declared_size

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_folder(folder: Path, files: list[Path], pictures: list[Path], encoding: str | None) -> Rows:
    rows = Rows(folder)
    listed = _listed_splits(files, encoding)
    pictures = [one for one in pictures if not one.parent.name.startswith("Segmentation")]
    by_stem = defaultdict(list)
    for picture in pictures:
        by_stem[picture.stem].append(picture)
    unlabelled, unlisted = set(pictures), []
    for path in (file for file in files if file.suffix.lower() == ".xml"):
        root = _parse(path, encoding)
        named = PureWindowsPath("" if isinstance(root, BadRow) else root.findtext("filename") or "")
        # Try the XML file's own name first: <filename> goes stale when files are renamed.
        found = by_stem.get(path.stem) or by_stem.get(named.stem) or []
        found.sort(key=lambda one: (one.parent != path.parent, rows.split_of(one) != rows.split_of(path)))
        unlabelled -= set(found[:1])
        if listed and path.stem not in listed:
            unlisted += found[:1]
            continue
        split = listed.get(path.stem) or next(filter(None, map(rows.split_of, [path, *found[:1]])), "train")
        image = found[0] if found else named.name or f"{path.stem}.jpg"
        rows.add(split, str(path.relative_to(folder)), image, partial(_annotation, root))
    rows.remark_on(unlisted, "an image that no list in ImageSets names is left out.")
    rows.remark_on(unlabelled, "an image with no XML file is left out. One with no object in it is a row.")
    return rows


def _listed_splits(files: list[Path], encoding: str | None) -> dict[str, str]:
    lists = {
        file.stem.casefold(): file
        for file in files
        if file.suffix == ".txt" and "ImageSets" in (file.parent.name, file.parent.parent.name)
        if file.parent.name in ("Main", "ImageSets")
    }
    listed: dict[str, str] = {}
    for name, split in {"trainval": "train", **split_names.SPLITS}.items():
        if name in lists:
            with text_files.open_text(lists[name], encoding) as file:
                listed |= dict.fromkeys(filter(None, map(str.strip, file)), split)
    return listed


def _parse(path: Path, encoding: str | None) -> ElementTree.Element | BadRow:
    try:
        root = ElementTree.parse(path, ElementTree.XMLParser(encoding=encoding)).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        return BadRow(f"the XML is not valid ({error}). Mend it, or name its encoding with --encoding.")
    return root if root.tag == "annotation" else BadRow("there is no <annotation>. Move the file elsewhere.")


def _annotation(root: ElementTree.Element | BadRow) -> Annotation:
    if isinstance(root, BadRow):
        raise root
    boxes = tuple(
        Box.from_numbers(one.findtext("name"), [one.findtext(f"bndbox/{name}") for name in _CORNERS], "xyxy")
        for one in root.findall("object")
    )
    return Annotation(boxes, declared_size(root.findtext("size/height"), root.findtext("size/width")))
