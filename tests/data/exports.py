"""One sign, written as each tool saves it. Its box is `stop` at 20, 30, 80, 50 on a photo of 100 by 80."""

import json
from pathlib import Path

from tests.helpers import command, picture, read_jsonl

SIZE = (100, 80)
SIGN = [("stop", 20, 30, 80, 50)]
PHOTO = object()


def write(files, folder="set"):
    """Each value is PHOTO, text, bytes, or anything else as JSON."""
    for number, (name, content) in enumerate(files.items()):
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if content is PHOTO:
            picture(number, SIZE).save(path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


class Checked:
    def __init__(self, dataset, **options):
        Path("dump.jsonl").unlink(missing_ok=True)
        self.status, self.result = command("check", dataset=dataset, dump="dump.jsonl", **options)
        self.error = self.result.get("error", "")
        self.rows = [] if self.error else read_jsonl("dump.jsonl")
        self.learned = [row["learned"][0] for row in self.rows]
        self.images = [name for row in self.rows for name in row["images"]]
        self.splits = [row["split"] for row in self.rows]
        self.warnings, self.problems = (
            "\n".join(one["message"] for one in self.result.get(kind, ()))
            for kind in ("warnings", "problems")
        )

    @property
    def boxes(self):
        """Each row's boxes in whole pixels, also where the format has fractions."""

        def in_pixels(box):
            scale = SIZE * 2 if max(box) <= 1 else (1,) * 4
            return [round(number * side) for number, side in zip(box, scale, strict=True)]

        return [[(one["label"], *in_pixels(one["box"])) for one in json.loads(text)] for text in self.learned]


def voc(inside="", filename="sign.png", wrapper=("", "")):
    box = "<bndbox><xmin>20</xmin><ymin>30</ymin><xmax>80</xmax><ymax>50</ymax></bndbox>"
    one = f"<object><name>stop</name>{inside}{box}</object>".join(wrapper)
    return f"<annotation><filename>{filename}</filename>{one}</annotation>"


def coco(*names, **annotation):
    annotation = annotation or {"category_id": 1, "bbox": [20, 30, 60, 20]}
    return {
        "images": [{"id": n, "file_name": name, "width": 100, "height": 80} for n, name in enumerate(names)],
        "categories": [{"id": 1, "name": "stop"}],
        "annotations": [{"image_id": n} | annotation for n in range(len(names))],
    }


def cvat(*insides, attributes=""):
    start = '<image name="{}.png" width="100" height="80" ' + attributes + ">"
    images = "".join(f"{start.format(n or 'sign')}{inside}</image>" for n, inside in enumerate(insides))
    return f"<?xml version='1.0'?>\n<annotations>\n<version>1.1</version>{images}</annotations>"


def labelme(*shapes, **keys):
    listed = [{"label": "stop", "shape_type": kind, "points": points} for kind, points in shapes]
    size = {"imageWidth": 100, "imageHeight": 80}
    return {"flags": {}, "shapes": listed, "imagePath": "sign.png", "imageData": None} | size | keys


ORIGINAL = {"original_width": 100, "original_height": 80}
REGION = {"x": 20, "y": 37.5, "width": 60, "height": 25, "rotation": 0, "rectanglelabels": ["stop"]}
CVAT_BOX = '<box label="stop" xtl="20" ytl="30" xbr="80" ybr="50"/>'
CREATE_ML_BOX = {"label": "stop", "coordinates": {"x": 50, "y": 40, "width": 60, "height": 20}}


def task(image="/data/upload/1/sign.png", **controls):
    """A task of Label Studio's full JSON."""
    results = [ORIGINAL | {"from_name": name, "value": value} for name, value in controls.items()]
    return {"data": {"image": image}, "annotations": [{"id": 1, "result": results}]}


def csv_cell(value):
    return '"' + json.dumps(value).replace('"', '""') + '"'


BOX_EXPORTS = {
    "Pascal VOC": {"sign.xml": voc()},
    "COCO": {"annotations.json": coco("sign.png")},
    "YOLO": {"sign.txt": "0 0.5 0.5 0.6 0.25\n", "classes.txt": "stop\n"},
    "DOTA": {"labelTxt/sign.txt": "imagesource:x\ngsd:0.1\n20 30 80 30 80 50 20 50 stop 0\n"},
    "CVAT": {"annotations.xml": cvat(CVAT_BOX)},
    "LabelMe": {"sign.json": labelme(("rectangle", [[80, 50], [20, 30]]))},
    "Create ML": {"annotations.json": [{"image": "sign.png", "annotations": [CREATE_ML_BOX]}]},
    "Label Studio": {"export.json": [task(label=REGION)]},
    "Label Studio, short": {"min.json": [{"id": 1, "image": "sign.png", "label": [REGION | ORIGINAL]}]},
    "Label Studio, CSV": {
        "export.csv": "annotation_id,annotator,id,image,label,lead_time\n"
        f"1,1,1,/data/upload/1/0a1b2c3d-sign.png,{csv_cell([REGION | ORIGINAL])},2.5\n"
    },
    "a table of boxes": {
        "_annotations.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n"
        "sign.png,100,80,stop,20,30,80,50\n"
    },
    "prefix and suffix rows": {
        "_annotations.train.jsonl": {
            "image": "sign.png",
            "prefix": "detect stop",
            "suffix": "<loc0384><loc0205><loc0640><loc0819> stop",
        }
    },
}
