"""What a transform declares is true of what it draws."""

import pytest

import ingest
from actors import operations as op
from actors.kinds import Image, LabelMap
from actors.kinds.schema import Schema
from actors.worker.sample import Chain
from ingest import transforms as T
from ingest.extend import Rng

R = ingest.recipes
CROP, FLIP = T.CenterCrop(24), T.RandomHorizontalFlip()
VARIES = None, None
CASES = [
    (R.imagenet(size=40).steps, (40, 40)),
    (R.simclr(size=40, use_elastic_deform=True).steps, (40, 40)),
    (R.ade20k(base_size=32, final_size=40).steps, (40, 40)),
    (R.spade(image_shape=(30, 40)).steps, (30, 40)),
    ([T.Resize(30)], VARIES),
    ([T.Resize((20, 40)), T.Resize(30), T.Pad((1, 2))], (34, 62)),
    ([CROP, T.RandAugment(), T.RandomAffine(9), T.RandomPerspective(), T.AugMix()], (24, 24)),
    ([CROP, T.RandomRotation(30, expand=True)], VARIES),
    ([CROP, T.RandomZoomOut()], VARIES),
    ([T.RandomApply([CROP])], VARIES),
    ([T.RandomChoice([CROP, T.RandomCrop((24, 20), pad_if_needed=True)])], (24, None)),
    ([T.RandomOrder([CROP, FLIP])], (24, 24)),
    ([T.RandomOrder([CROP, T.Resize(30)])], VARIES),
    ([T.Letterbox(30), T.ColorJitter(0.3), T.RandomErasing()], (30, 30)),
    ([T.LargeScaleJitter(30), T.JPEG(50), T.GaussianBlur(3)], (30, 30)),
    ([T.Resize(60), T.FiveCrop(20)], (20, 20)),
]


@pytest.mark.parametrize(("steps", "size"), CASES)
def test_declared_sizes_and_geometry_are_those_drawn(steps, size):
    recipe = ingest.Recipe(steps).bind(Schema({"image": Image()}), classes=2)
    assert recipe.sizes["image"] == size
    seen = set()
    for key in range(24):
        canvas = op.Canvas(50 + 7 * key, 230 - 5 * key)
        chain = Chain(canvas, recipe.draw(key, canvas))
        if isinstance(chain.pause, op.Fork):
            Chain(canvas, chain.pause.views["image"][0](canvas))
        seen.add(canvas.sides)
    sides = [{*axis} for axis in zip(*seen, strict=True)]
    assert tuple(axis.pop() if len(axis) == 1 else None for axis in sides) == size
    for step in (step for step in recipe.in_worker if not step.moves_pixels):
        drawn = (o for key in range(24) for o in step.draw(canvas, Rng(key)))
        assert not any(isinstance(operation, op.Geometry) for operation in drawn)


def test_user_code_may_give_any_size():
    recipe = ingest.Recipe([CROP, T.RandomApply([T.Map(lambda sample, rng: sample)])])
    bound = recipe.bind(Schema({"image": Image(), "label": LabelMap()}))
    assert bound.calls_user_code and bound.sizes["image"] == VARIES
