"""albumentations' `Compose` with `bbox_params` and `keypoint_params`, in a recipe."""

import albumentations as A
import numpy as np
import pytest

import ingest
from tests.support.scenes import NAMES, write_coco


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"))


def made(transform, source):
    recipe = ingest.Recipe(transform, layout="channels_last")
    return [recipe(source[i]) for i in range(len(source))]


@pytest.mark.parametrize(
    "box_form, point_form",
    [("pascal_voc", "xy"), ("coco", "yx"), ("yolo", "xyas"), ("albumentations", "xyz")],
)
def test_every_field_follows_the_pixels(root, box_form, point_form):
    source = ingest.open(root, masks=True, keypoints=True)
    transform = A.Compose(
        [A.RandomCrop(50, 40), A.RandomRotate90(p=1), A.HorizontalFlip()],
        bbox_params=A.BboxParams(box_form, label_fields=["names", "ids"]),
        keypoint_params=A.KeypointParams(point_form, label_fields=["sides"]),
    )
    rows = made(transform, source)
    assert 0 < sum(len(row["boxes"]) for row in rows) < 18
    assert any(row["keypoints"].any() for row in rows)
    for row in rows:
        for at, label in enumerate(row["box_labels"]):
            mask = row["image"][..., NAMES.index(source.classes[label])] > 0
            (ys, xs), points = mask.nonzero(), row["keypoints"][at]
            assert np.array_equal(row["masks"][at], mask)
            expected = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            assert np.allclose(row["boxes"][at], expected, atol=1e-3)
            assert all(mask[int(y), int(x)] for x, y, visibility in points if visibility)


def test_its_own_filters_and_conversions_run(root):
    from albumentations.pytorch import ToTensorV2

    steps = [A.Resize(32, 48), A.Normalize([0.5] * 3, [0.5] * 3), ToTensorV2()]
    transform = A.Compose(steps, bbox_params=A.BboxParams("pascal_voc", min_area=120))
    source = ingest.open(root, masks=True)
    for i, row in enumerate(made(transform, source)):
        theirs = transform(image=source[i]["image"], bboxes=source[i]["boxes"])
        assert np.allclose(row["image"], theirs["image"].permute(1, 2, 0))
        assert np.allclose(row["boxes"], theirs["bboxes"], atol=1e-3)
        assert row["masks"].shape == (len(row["boxes"]), 32, 48)


def test_images_alone_go_through_it_too(root):
    source, wanted = (
        ingest.open(root, split="train", label=False),
        A.BboxParams("coco", label_fields=["labels"]),
    )
    row = made(A.Compose([A.HorizontalFlip(p=1)], bbox_params=wanted), source)[3]
    assert np.array_equal(row["image"], source[3]["image"][:, ::-1])


def test_keypoints_are_not_left_behind(root):
    transform = A.Compose([A.Transpose()], bbox_params=A.BboxParams("coco"))
    with pytest.raises(ingest.ConfigError, match="keypoint_params"):
        made(transform, ingest.open(root, keypoints=True))
