"""One set of boxes, written in each format."""

import json
from pathlib import Path

from PIL import Image, ImageDraw

from tests.helpers import COLOURS

WIDTH, HEIGHT = 200, 120
BOXES = [("red", 10, 20, 70, 60), ("blue", 120, 50, 190, 110)]
STORING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def photo(path, boxes, orientation=1):
    """Returns the size and the boxes of the pixels as they are stored, found by their colours."""
    picture = Image.new("RGB", (WIDTH, HEIGHT))
    for label, left, top, right, bottom in boxes:
        ImageDraw.Draw(picture).rectangle((left, top, right - 1, bottom - 1), fill=COLOURS[label])
    picture = picture.transpose(STORING[orientation]) if orientation > 1 else picture
    exif = Image.Exif()
    exif[0x0112] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, exif=exif)
    channels = dict(zip(COLOURS, picture.split(), strict=True))
    return picture.size, [(label, *channels[label].point(lambda v: v > 100).getbbox()) for label, *_ in boxes]


def write(kind, folder, photos, orientation=1, frame="upright"):
    """`photos` has each one's boxes, by split. Returns what --dataset takes."""
    folder = Path(folder)
    for split, own in photos.items():
        entries = []
        for number, boxes in enumerate(own):
            path = folder / ("images" if kind == "yolo" else "") / split / f"{number}.png"
            stored = photo(path, boxes, orientation)
            entries.append((path, *(stored if frame == "stored" else ((WIDTH, HEIGHT), boxes))))
        WRITERS[kind](folder, split, entries)
    return folder


def _coco(folder, split, entries):
    document = {"categories": [{"id": 7 + n, "name": name} for n, name in enumerate(COLOURS)]}
    document["images"] = [
        {"id": n, "file_name": path.name, "width": size[0], "height": size[1]}
        for n, (path, size, _) in enumerate(entries)
    ]
    document["annotations"] = [
        {"image_id": n, "category_id": 7 + list(COLOURS).index(label), "bbox": [a, b, c - a, d - b]}
        for n, (_, _, boxes) in enumerate(entries)
        for label, a, b, c, d in boxes
    ]
    (folder / split / "_annotations.coco.json").write_text(json.dumps(document))


def _voc(folder, split, entries):
    for path, size, boxes in entries:
        objects = "".join(
            f"<object><name>{label}</name><bndbox><xmin>{a}</xmin><ymin>{b}</ymin>"
            f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>"
            for label, a, b, c, d in boxes
        )
        size = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
        path.with_suffix(".xml").write_text(f"<annotation>{size}{objects}</annotation>")


def _yolo(folder, split, entries):
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {list(COLOURS)}")
    (folder / "labels" / split).mkdir(parents=True)
    for path, (width, height), boxes in entries:
        lines = (
            f"{list(COLOURS).index(label)} {(a + c) / 2 / width} {(b + d) / 2 / height} "
            f"{(c - a) / width} {(d - b) / height}\n"
            for label, a, b, c, d in boxes
        )
        (folder / "labels" / split / f"{path.stem}.txt").write_text("".join(lines))


def _objects(folder, split, entries):
    rows = (
        {
            "file_name": path.name,
            "objects": {
                "bbox": [[a, b, c - a, d - b] for _, a, b, c, d in boxes],
                "category": [label for label, *_ in boxes],
            },
        }
        for path, _, boxes in entries
    )
    (folder / split / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


WRITERS = {"coco": _coco, "voc": _voc, "yolo": _yolo, "objects": _objects}
