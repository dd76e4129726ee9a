"""Annotations as labelling tools write them. Each `as_` function gives the files of a split."""

import json

import numpy as np

from tests.support.scenes import NAMES, outline

LINE = "1 0.5 0.5 0.5 0.5\n"  # 1, 1, 3, 3 in a picture of 4×4
VOC = "<annotation><object><name>{}</name>{}</object></annotation>"
BOX = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>3</xmax><ymax>3</ymax></bndbox>"


def coco(categories, category_id=None, name="a.png", **fields):
    one = {"image_id": 1, "category_id": category_id or max(categories), "bbox": [1, 1, 2, 2]}
    listed = [
        {"id": i, "name": n, "supercategory": categories.get(0)} for i, n in categories.items()
    ]
    images = [{"id": 1, "file_name": name}]
    return json.dumps(
        {"images": images, "categories": listed, "annotations": [one | fields]}, ensure_ascii=False
    )


def cvat_shape(kind, name, box):
    x0, y0, x1, y1 = box
    if kind == "box":
        return f'<box label="{name}" xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"/>'
    if kind == "turned":
        x, y, across, down = (x0 + x1) / 2, (y0 + y1) / 2, (y1 - y0) / 2, (x1 - x0) / 2
        corners = f'xtl="{x - across}" ytl="{y - down}" xbr="{x + across}" ybr="{y + down}"'
        return f'<box label="{name}" {corners} rotation="270.00"/>'
    if kind == "mask":
        place = f'left="{x0}" top="{y0}" width="{x1 - x0}" height="{y1 - y0}"'
        return f'<mask label="{name}" rle="0, {(x1 - x0) * (y1 - y0)}" {place}/>'
    halves = (x0, y0, x1, y0 + 5), (x0, y0 + 5, x1, y1)
    texts = (";".join(f"{x},{y}" for x, y in np.reshape(outline(*h), (4, 2))) for h in halves)
    return "".join(f'<polygon label="{name}" points="{text}" group_id="1"/>' for text in texts)


def cvat(images, names=NAMES):
    labels = "".join(f"<label><name>{name}</name></label>" for name in names)
    meta = f"<version>1.1</version><meta><task><labels>{labels}</labels></task></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n{meta}{images}</annotations>'


def as_coco(split, names):
    return {
        f"annotations/instances_{split}2017.json": coco(dict(enumerate(names, 1))),
        f"{split}2017/a.png": None,
    }


def as_roboflow(split, names):
    return {
        f"{split}/_annotations.coco.json": coco(dict(enumerate(names, 1))),
        f"{split}/a.png": None,
    }


def as_cvat(split, names):
    image = f'<image name="a.png">{cvat_shape("box", names[-1], (1, 1, 3, 3))}</image>'
    return {f"{split}/annotations.xml": cvat(image, names), f"{split}/images/a.png": None}


def as_labelimg(split, names):
    line = f"{len(names) - 1}{LINE[1:]}"
    return {
        f"{split}/classes.txt": "\n".join(names),
        f"{split}/a.txt": line,
        f"{split}/a.png": None,
    }


def as_labelme(split, names):
    shapes = [{"label": name, "points": [[1, 1], [3, 1], [3, 3]]} for name in names]
    return {f"{split}/a.json": json.dumps({"shapes": shapes}), f"{split}/a.png": None}


def as_table(split, names):
    rows = "".join(f"\na.png,{name},1,1,3,3" for name in names)
    return {
        f"{split}/_annotations.csv": f"filename,class,xmin,ymin,xmax,ymax{rows}",
        f"{split}/a.png": None,
    }


def as_open_images(split, names):
    rows = "".join(f"\n{split}1,{name},.25,.75,.25,.75" for name in names)
    path = f"annotations/{'oidv6-' * (split == 'train')}{split}-annotations-bbox.csv"
    return {path: f"ImageID,LabelName,XMin,XMax,YMin,YMax{rows}", f"{split}/{split}1.png": None}
