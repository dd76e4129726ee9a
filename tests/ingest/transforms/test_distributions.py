"""The rarer transforms against torchvision v2: its results, and the distributions of its draws."""

from itertools import chain

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import ingest
from actors import operations as op
from actors.backends import cpu
from ingest import transforms as T
from ingest.transforms.foreign import translate
from ingest.transforms.policies import learnt
from tests.support.helpers import drawn, render

SIDES = 45, 60
SHRINK = T.Resize(SIDES)
LEFT_OUT = {
    *("ConvertImageDtype", "PILToTensor", "ToDtype", "ToImage", "ToPILImage", "ToPureTensor"),
    *("ToTensor", "Lambda", "LinearTransformation", "UniformTemporalSubsample"),
    *("ClampBoundingBoxes", "ClampKeyPoints", "ConvertBoundingBoxFormat", "SanitizeKeyPoints"),
    "SetClampingMode",
}


@pytest.fixture(scope="module")
def val(data):
    return ingest.open(data / "imagenet", split="val").select([3, 20])


@pytest.fixture(scope="module")
def image(val):
    return torch.from_numpy(render(val, ingest.Recipe([SHRINK]))[0])


def made(operations, image):
    return cpu.run(operations, image.permute(1, 2, 0).numpy().copy()).transpose(2, 0, 1)


def error(found, expected):
    assert found.shape == expected.shape
    return np.abs(found - np.asarray(expected, float)).mean()


def test_we_have_every_transform_but_those_that_the_manual_lists():
    kinds = {name: kind for name, kind in vars(v2).items() if isinstance(kind, type)}
    names = {name for name, kind in kinds.items() if issubclass(kind, v2.Transform)}
    assert names - {*T.__all__} == LEFT_OUT


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([T.Identity()], v2.Identity()),
        ([T.JPEG(30)], v2.JPEG(30)),
        ([T.RandomResize(30, 31)], v2.RandomResize(30, 31)),
        ([T.RGB(), T.Grayscale(), T.RGB()], v2.Compose([v2.Grayscale(), v2.RGB()])),
        ([T.GaussianNoise(0.3, 0, clip=False)], v2.GaussianNoise(0.3, 0, clip=False)),
        ([T.FiveCrop((20, 31))], lambda x: torch.cat(v2.FiveCrop((20, 31))(x))),
        ([T.TenCrop(20, True)], lambda x: torch.cat(v2.TenCrop(20, True)(x))),
    ],
)
def test_results_without_chance(val, ours, theirs, backend):
    before, after = (
        render(val, ingest.Recipe([SHRINK, *steps]), on=(backend, "cpu")) for steps in ([], ours)
    )
    for pixels, found in zip(before, after, strict=True):
        assert error(found, theirs(torch.from_numpy(pixels))) < 0.6


@pytest.mark.parametrize("key", range(3))
def test_warps_with_the_same_parameters(image, key):
    (warp,) = drawn(ingest.Recipe([T.RandomPerspective(p=1, fill=90)]), key, *SIDES)
    corners = np.array([[0, 0], [0, 59], [44, 59], [44, 0]])
    moved = warp.mapping(SIDES).points(corners)
    assert np.allclose(moved, moved.round(), atol=1e-3)
    points = corners[:, ::-1].tolist(), moved[:, ::-1].round().tolist()
    assert error(made([warp], image), F.perspective(image, *points, fill=90)) < 1.2
    (warp,) = drawn(ingest.Recipe([T.ElasticTransform()]), key, *SIDES)
    field = torch.from_numpy(warp.shifts * 2 / SIDES[::-1])[None]
    assert error(made([warp], image), F.elastic(image, field)) < 0.6


@pytest.mark.parametrize(
    "theirs",
    [
        v2.AugMix(severity=8),
        v2.AutoAugment(v2.AutoAugmentPolicy.SVHN),
        v2.ElasticTransform((90, 30), (4, 2)),
        v2.GaussianNoise(0.02, 0.2),
        v2.JPEG((5, 60)),
        v2.RandomChannelPermutation(),
        v2.RandomOrder([v2.RandomInvert(1), v2.RandomRotation((20, 20))]),
        v2.RandomPerspective(0.7, 0.8),
        v2.RandomPhotometricDistort(),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_changes_are_distributed_as_torchvisions(image, theirs):
    assert not translate(theirs).untranslated
    torch.manual_seed(0)
    # A choice among 25 policies spreads widely.
    recipe, keys = ingest.Recipe(theirs), range(1500 if type(theirs) is v2.AutoAugment else 250)
    found = np.array([made(drawn(recipe, key, *SIDES), image) for key in keys], float)
    expected = np.array([theirs(image) for _ in keys], float)
    for measure in (np.abs, np.positive):
        sizes = [measure(some - image.numpy()).mean((1, 2, 3)) for some in (found, expected)]
        # Half a level covers rounding, where torchvision truncates.
        shifted = (stats.ks_2samp(sizes[0] + s, sizes[1]).pvalue for s in np.arange(-5, 6) / 10)
        assert max(shifted) > 0.001 or stats.wasserstein_distance(*sizes) < 1


@pytest.mark.parametrize("policy", v2.AutoAugmentPolicy)
def test_the_learnt_policies_are_torchvisions(policy):
    renamed = {"Color": "colour", "TranslateX": "shiftx", "TranslateY": "shifty"}
    found = [step for pair in learnt.pairs_of(policy.value) for step in pair]
    assert [(name.replace(" ", ""), p, level) for name, p, level in found] == [
        (renamed.get(name, name.lower()), p, level or 0)
        for pair in v2.AutoAugment(policy)._policies
        for name, p, level in pair
    ]


def test_each_learnt_operation_has_torchvisions_strength(image):
    ours, theirs = T.AutoAugment("cifar10"), v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10)
    steps = zip(chain(*ours._pairs), chain(*theirs._policies), strict=True)
    torch.manual_seed(0)
    for (name, _, level), (their_name, _, their_level) in dict(steps).items():
        ours._pairs, theirs._policies = [[(name, 1, level)]], [[(their_name, 1, their_level)]]
        found = made(drawn(ingest.Recipe([ours]), 0, *SIDES), image)
        assert min(error(found, theirs(image)) for _ in range(10)) < 1, name  # of either sign


def test_only_the_operations_without_a_kernel_stay_on_the_host(val):
    steps = [T.RandomPerspective(p=1), T.ElasticTransform(), T.AutoAugment(interpolation="bicubic")]
    steps += [T.RandomPhotometricDistort(p=1), T.GaussianNoise(), T.RGB()]
    pool = ingest.Pool("torch", device="cpu", workers=0)
    for more, share in (([], 1), ([T.AugMix()], 0), ([T.JPEG(50)], 0)):
        loader = ingest.Loader(val, ingest.Recipe([SHRINK, *steps, *more]), batch_size=2, pool=pool)
        assert len(list(loader)) == 1 and loader.stats()["device_share"] == share


def test_a_mixture_of_unchanged_images_is_the_image(image):
    assert np.array_equal(
        made([op.WeightedSum([0.3, 0.7], [[], [op.Solarize(256)]])], image), image
    )
