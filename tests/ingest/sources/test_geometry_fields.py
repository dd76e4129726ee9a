"""Boxes, masks and keypoints of a user's data follow the image, or the recipe is refused."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import ingest
from ingest import transforms as T
from tests.support.layouts import parquet, png, write

IMAGE = np.zeros((20, 30, 3), np.uint8)
XYXY, XYWH, FLIPPED = [[2, 4, 8, 14]], [[2, 4, 6, 10]], [[22, 4, 28, 14]]
MASK = np.arange(20 * 30).reshape(20, 30) % 7 == 0
FLIP = [T.RandomHorizontalFlip(p=1)]


def batch_of(source, steps=FLIP):
    recipe, here = ingest.Recipe(steps, train=False), ingest.Pool(workers=0)
    with ingest.Loader(source, recipe, batch_size=len(source), pool=here) as loader:
        return next(iter(loader))


def theirs(boxes, format):
    return tv_tensors.BoundingBoxes(boxes, format=format, canvas_size=(20, 30))


@pytest.mark.parametrize(
    ("item", "options", "label"),
    [
        ({"image": IMAGE, "boxes": XYXY, "labels": [3]}, {}, 3),
        ({"image": IMAGE, "boxes": XYXY, "labels": [3]}, {"columns": ["boxes", "labels"]}, 3),
        ((IMAGE, {"boxes": torch.tensor(XYXY), "labels": torch.tensor([3])}), {}, 3),
        ({"image": IMAGE, "target": {"boxes": theirs(XYWH, "XYWH"), "labels": [3]}}, {}, 3),
        ((IMAGE, theirs([[5, 9, 6, 10]], "CXCYWH")), {}, 0),
        ({"image": IMAGE, "where": theirs(XYXY, "XYXY"), "label": 5}, {}, 0),
        ((IMAGE, [{"bbox": XYWH[0], "category_id": 3, "area": 60}]), {}, 3),
        (
            {"image": IMAGE, "bboxes": XYWH, "class_labels": ["b"]},
            {"box_format": "xywh", "classes": ["a", "b"]},
            1,
        ),
        (
            {"image": IMAGE, "labels": {"boxes": [[1 / 6, 0.45, 0.2, 0.5]], "class_labels": [3]}},
            {"box_format": "cxcywh"},
            3,
        ),
    ],
)
def test_boxes_follow(item, options, label):
    batch = batch_of(ingest.open([item], **options))
    np.testing.assert_allclose(batch["boxes"][0], FLIPPED, atol=1e-4)
    assert batch["box_labels"][0].tolist() == [label]


def test_torchvisions_whole_target_follows_as_in_torchvision():
    target = {
        "boxes": theirs(XYXY, "XYXY"),
        "labels": torch.tensor([1]),
        "masks": tv_tensors.Mask(MASK[None]),
        "keypoints": torch.tensor([[[3.0, 5.0]]]),
        "iscrowd": torch.tensor([1]),
        "area": torch.tensor([60]),
        "image_id": 7,
    }
    expected = v2.RandomHorizontalFlip(p=1)(target)
    batch = batch_of(ingest.open([(IMAGE, target)]))
    for name in "boxes", "masks":
        np.testing.assert_array_equal(batch[name][0], expected[name])
    assert batch["keypoints"][0].tolist() == [[[27, 5, 2]]]
    assert (batch["crowd"][0].tolist(), batch["image_id"].tolist()) == ([True], [7])
    assert "area" not in batch and "label" not in batch


def test_the_first_image_may_have_no_objects():
    items = [(IMAGE, []), (IMAGE, [{"bbox": XYWH[0], "category_id": 3}])]
    assert [boxes.tolist() for boxes in batch_of(ingest.open(items))["boxes"]] == [[], FLIPPED]


@pytest.mark.parametrize(
    "fields",
    [
        {"bboxes": XYXY, "labels": [1]},
        {"boxes": XYXY},
        {"gt_boxes": np.array(XYXY)},
        {"rois": XYXY},
        {"landmarks": np.zeros((5, 2))},
        {"keypoints": [[1, 2]], "label": 1},
        {"masks": MASK[None], "label": 1},
        {"depth": np.zeros((20, 30), np.float32), "label": 1},
        {"label": MASK.astype(np.float32)},
        {"target": {"annotation": {"object": [{"bndbox": {"xmin": "1"}}]}}},
        {"objects": {"bbox": XYWH, "category": [1]}},
        {"xmin": 1, "label": 1},
        {"nose_x": 1, "nose_y": 2},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_other_geometry_stops_a_recipe_that_moves_pixels(fields):
    source = ingest.open([{"image": IMAGE, **fields}])
    for steps in FLIP, [T.Resize(8)], [v2.RandomApply([v2.Lambda(lambda image: image)])]:
        with pytest.raises(ingest.ConfigError, match=r"(cannot|could not) follow"):
            batch_of(source, steps)
    assert len(batch_of(source, [T.ColorJitter(0.1)])["image"]) == 1
    alone = ingest.open([{"image": IMAGE, **fields, "n": 1}], label=False, columns=["n"])
    assert batch_of(alone)["n"].tolist() == [1]


def test_a_map_may_move_them_itself():
    def flip(sample, rng):
        return {**sample, "image": sample["image"][:, ::-1], "points": 30 - sample["points"]}

    source = ingest.open([{"image": IMAGE, "points": np.array([1, 2])}])
    assert batch_of(source, [T.Map(flip)])["points"].tolist() == [[29, 28]]


def test_fields_that_only_sound_like_geometry():
    fields = {"attention_mask": [1, 0], "box": 4, "mask_url": "x", "vector": np.zeros((2, 3))}
    fields |= {"x1": 0.5, "x2": 0.5, "box_count": 2, "objects": ["cat"]}
    assert batch_of(ingest.open([{"image": IMAGE, "label": 1, **fields}])).keys() > fields.keys()


@pytest.mark.parametrize(
    "options", [{"columns": ["bbox"]}, {"label": "bbox"}, {"columns": ["more"]}]
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_the_columns_of_a_table(tmp_path, name, options):
    row = {"bbox": XYXY[0], "more": {"keypoints": [1, 2]}}
    table = parquet({"image": [png()]} | {key: [value] for key, value in row.items()})
    write(tmp_path, "0.png", {"a.jsonl": json.dumps({"path": "0.png", **row}), "a.parquet": table})
    with pytest.raises(ingest.ConfigError, match="cannot follow"):
        batch_of(ingest.open(tmp_path / name, **options))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]], "labels": [1]}, "shares of the image's sides"),
        ({"boxes": [[9, 9, 2, 2]], "labels": [1]}, "ends before it starts; pass box_format="),
        ({"boxes": theirs([[5, 5, 2, 2, 45.0]], "XYWHR")}, "upright"),
        ({"label": 1, "segmentation": Image.fromarray(MASK)}, "label='segmentation'"),
    ],
)
def test_what_open_refuses(fields, message):
    with pytest.raises(ingest.IngestError, match=message):
        ingest.open([{"image": IMAGE, **fields}])
