"""Small detection data in which each class is a rectangle of its own colour, to compare with."""

import json

import numpy as np
from PIL import Image

NAMES = ["red", "green", "blue"]
COLOURS = np.eye(3, dtype=np.uint8) * 255
CATEGORY_IDS = [1, 3, 90]
POINTS = ["centre", "left_eye", "right_eye"]


def scenes(count=12):
    """Each is a name, pixels, and (class, x₀, y₀, x₁, y₁) for each object. The first has none."""
    rng = np.random.default_rng(0)
    for number in range(count):
        height, width = rng.integers(60, 100, 2).tolist()
        pixels, objects = np.zeros((height, width, 3), np.uint8), []
        for column, label in enumerate(rng.permutation(3)[: number % 4].tolist()):
            left, top = column * width // 3 + 1, int(rng.integers(1, height // 2))
            box = left, top, left + width // 4, top + int(rng.integers(12, height // 2))
            pixels[box[1] : box[3], box[0] : box[2]] = COLOURS[label]
            objects.append((label, *box))
        yield f"{100 + number}.png", pixels, objects


def outline(x0, y0, x1, y1):
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def points(x0, y0, x1, y1):
    """A face that looks at us has its left eye on the right."""
    return [(x0 + x1) / 2, y1 - 3, 2, x1 - 3, y0 + 3, 2, x0 + 3, y0 + 3, 1]


def write_images(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, pixels, objects in scenes():
        Image.fromarray(pixels).save(folder / name)
        yield name, pixels.shape[:2], objects


def write_coco(
    root, change=lambda index: None, images="train", path="annotations/instances_train.json"
):
    categories = zip(CATEGORY_IDS, NAMES, strict=True)
    index = {"images": [], "annotations": []}
    index["categories"] = [{"id": i, "name": n, "keypoints": POINTS} for i, n in categories]
    for name, (height, width), objects in write_images(root / images):
        image = {"id": int(name[:3]), "file_name": name, "height": height, "width": width}
        index["images"].insert(0, image)
        for label, x0, y0, x1, y1 in objects:
            one = {"image_id": image["id"], "category_id": CATEGORY_IDS[label], "iscrowd": 0}
            one |= {"bbox": [x0, y0, x1 - x0, y1 - y0], "keypoints": points(x0, y0, x1, y1)}
            index["annotations"].append(one | {"segmentation": [outline(x0, y0, x1, y1)]})
    change(index)
    (root / path).parent.mkdir(exist_ok=True)
    (root / path).write_text(json.dumps(index))
    return root


def write_yolo(root, form="boxes", images="images/train", settings="train: images/train\n"):
    labels = root / images.replace("images", "labels")
    labels.mkdir(parents=True)
    for name, (height, width), objects in write_images(root / images):
        lines = []
        for label, x0, y0, x1, y1 in objects:
            numbers = np.divide([x0 + x1, y0 + y1, 2 * (x1 - x0), 2 * (y1 - y0)], 2)
            numbers /= [width, height] * 2
            if form == "polygons":
                numbers = np.divide(outline(x0, y0, x1, y1), [width, height] * 4)
            elif form == "poses":
                numbers = [*numbers, *np.divide(points(x0, y0, x1, y1), [width, height, 1] * 3)]
            lines.append(" ".join(map(str, [label, *numbers])))
        if lines:
            (labels / name).with_suffix(".txt").write_text("\n".join(lines))
    if settings:
        (root / "data.yaml").write_text(f"{settings}names: {NAMES}\n")
    return root


def write_voc(root, images="JPEGImages", notes="Annotations"):
    (root / notes).mkdir(parents=True, exist_ok=True)
    for name, (height, width), objects in write_images(root / images):
        parts = [f"<size><width>{width}</width><height>{height}</height></size>"] + [
            f"<object><name>{NAMES[label]}</name><difficult>{int(label == 2)}</difficult><bndbox>"
            f"<xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox>"
            "<part><name>hand</name></part></object>"
            for label, x0, y0, x1, y1 in objects
        ]
        text = f"<annotation>{''.join(parts)}</annotation>"
        (root / notes / name).with_suffix(".xml").write_text(text)
    return root


def assert_is_the_scenes(source, ids=range(12)):
    everything = [*scenes()]
    assert len(source) == len(ids)
    for at, number in enumerate(ids):
        sample, (_, pixels, objects) = source[at], everything[number]
        objects = np.reshape(objects, (-1, 5)).astype(int)
        assert np.array_equal(sample["image"], pixels)
        assert np.allclose(sample["boxes"], objects[:, 1:], atol=1e-3)
        assert [source.classes[n] for n in sample["box_labels"]] == [
            NAMES[n] for n in objects[:, 0]
        ]
        if "masks" in sample:
            assert np.array_equal(sample["masks"], np.moveaxis(pixels, 2, 0)[objects[:, 0]] > 0)
        if "keypoints" in sample:
            expected = np.reshape([points(*box) for box in objects[:, 1:]], (-1, 3, 3))
            assert np.allclose(sample["keypoints"], expected, atol=1e-3)
