"""Each argument of a translated transform has torchvision's effect, also beside the others."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import ingest
from ingest import transforms as T
from ingest.transforms.foreign import translate
from tests.support.helpers import batch_of

COARSE = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
PICTURE = Image.fromarray(COARSE).resize((61, 48), Image.BICUBIC)
KERNELS = [v2.InterpolationMode.NEAREST, v2.InterpolationMode.BILINEAR]
FILLS, CENTERS = [0, 200, (10, 120, 250)], [None, (0, 0), (13, 40), (70, 5)]
CHOICES = {
    "RandomRotation": {
        "degrees": [(30, 30), (-100, -100)],
        "interpolation": KERNELS,
        "expand": [False, True, True],
        "center": CENTERS,
        "fill": FILLS,
    },
    "RandomAffine": {
        "degrees": [0, (25, 25)],
        "scale": [None, (0.7, 0.7)],
        "shear": [None, (10, 10), (10, 10, -20, -20)],
        "interpolation": KERNELS,
        "center": CENTERS,
        "fill": FILLS,
    },
    "Pad": {
        "padding": [3, (2, 5), (1, 2, 3, 4)],
        "padding_mode": ["constant", "edge", "reflect", "symmetric"],
    },
    "Resize": {
        "size": [20, [30]],
        "interpolation": [*KERNELS, v2.InterpolationMode.BICUBIC],
        "max_size": [None, 33],
        "antialias": [True, False],
    },
    "GaussianBlur": {"kernel_size": [5, (3, 9)], "sigma": [1.5, (3, 3)]},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize("on_tensors", [False, True])
@pytest.mark.parametrize("name", CHOICES)
def test_random_combinations_of_arguments(library, on_tensors, name):
    rng = random.Random(0)
    for _ in range(25):
        options = {key: rng.choice(values) for key, values in CHOICES[name].items()}
        chain = [getattr(library, name)(**options), library.PILToTensor()]
        transform = library.Compose(chain[::-1] if on_tensors else chain)
        assert not translate(transform).untranslated
        found = ingest.Recipe(transform)({"image": np.asarray(PICTURE), "index": 0})["image"]
        expected = transform(PICTURE).numpy()
        assert found.shape == expected.shape, options
        assert np.abs(found.astype(int) - expected).mean() < 3, options


def test_a_quarter_turn_that_expands_only_swaps_the_sides():
    recipe = ingest.Recipe([T.RandomRotation((90, 90), expand=True)], layout="channels_last")
    assert np.array_equal(
        recipe({"image": np.asarray(PICTURE), "index": 0})["image"], np.rot90(PICTURE)
    )


@pytest.mark.parametrize(
    "last",
    [
        [T.Normalize([0.5], [0.2])],
        [T.Normalize([0.5], [0.2]), T.RandomErasing(1), T.RandomChoice([T.MixUp(), T.CutMix()])],
        [T.FiveCrop(4), T.OneHot()],
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.MixUp(num_classes=4)],
    ],
)
def test_a_compose_may_hold_a_whole_recipe(source, last):
    crop = T.RandomResizedCrop(8)
    expected = batch_of(source, ingest.Recipe([crop, *last]), range(4))
    for steps in (T.Compose([crop, *last]), [T.Compose([crop]), T.Compose([T.Compose(last)])]):
        np.testing.assert_equal(batch_of(source, ingest.Recipe(steps), range(4)), expected)


def test_a_compose_does_not_hide_a_step_that_is_out_of_place():
    ending = T.Compose([T.Resize(8), T.Normalize([0], [1])])
    with pytest.raises(ingest.ConfigError, match="work on one image, not Normalize"):
        T.RandomApply([ending])
    with pytest.raises(ingest.ConfigError, match="CenterCrop cannot follow Normalize"):
        ingest.Recipe([ending, T.CenterCrop(4)])
