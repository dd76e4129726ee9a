import math
from collections import Counter

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torchvision.transforms import v2

import ingest
from actors import operations as op
from actors.backends import cpu
from ingest import transforms as T
from ingest.order import hashing
from tests.support import helpers
from tests.support.helpers import pipeline_of, render

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def normalised(pixels):
    return ((pixels - 255 * MEAN) / (255 * STD)).transpose(2, 0, 1)


def drawn(recipe, height, width, sample):
    return helpers.drawn(recipe, hashing.key(hashing.AUGMENTATION, 0, 0, sample), height, width)


def specified_jitter(x, operation):
    f, grey = operation.factor, (x @ [0.299, 0.587, 0.114])[..., None]
    other = {op.Brightness: 0, op.Contrast: round(grey.mean()), op.Saturation: grey}
    return np.clip(np.round(f * x + (1 - f) * other[type(operation)]), 0, 255)


def specified_crop(rng, rows, columns):
    for _ in range(10):
        a, r = rng.uniform(0.08, 1), math.exp(rng.uniform(math.log(0.75), math.log(1.333)))
        w = round(math.sqrt(rows * columns * a * r))
        h = round(w / r)
        if w <= columns and h <= rows:
            return rng.integers(rows - h + 1), rng.integers(columns - w + 1), h, w
    h, w = (rows, round(rows * 1.333)) if columns > rows else (round(columns / 0.75), columns)
    return (rows - h) // 2, (columns - w) // 2, h, w


@pytest.fixture
def val(data):
    return ingest.open(data / "imagenet", split="val")


@pytest.mark.parametrize(("size", "resized"), [((224, 224), (256, 256)), ((112, 56), (128, 64))])
def test_evaluation_matches_opencv(val, size, resized):
    top, left = (resized[0] - size[0]) // 2, (resized[1] - size[1]) // 2
    for i, image in enumerate(render(val, ingest.recipes.imagenet(train=False, size=size))):
        pixels = cv2.resize(cv2.imread(val.name(i))[..., ::-1], resized[::-1])
        assert image.dtype == np.float32
        expected = normalised(pixels[top : top + size[0], left : left + size[1]])
        np.testing.assert_allclose(image, expected, atol=1e-6)


def test_keep_aspect_matches_torchvisions_preset(val):
    from torchvision.models import ResNet18_Weights

    preset = ResNet18_Weights.IMAGENET1K_V1.transforms()
    for i, image in enumerate(render(val, ingest.recipes.imagenet(train=False, keep_aspect=True))):
        expected = preset(Image.open(val.name(i)).convert("RGB")).numpy()
        assert np.abs(image - expected).max() < 1.01 / 255 / STD.min()


def test_training_executes_what_was_drawn(val):
    recipe = ingest.recipes.imagenet()
    for i, image in enumerate(render(val, recipe)):
        x = cv2.imread(val.name(i))[..., ::-1]
        crop, _, *rest = drawn(recipe, *x.shape[:2], i)
        x = cv2.resize(x[crop.top :, crop.left :][: crop.height, : crop.width], (224, 224))
        for operation in rest:
            x = x[:, ::-1] if isinstance(operation, op.Flip) else specified_jitter(x, operation)
        error = np.abs(image - normalised(x)) * 255 * STD[:, None, None]
        # A tie rounded the other way can grow by 1.4 in each later step.
        assert error.max() < 3.1 and error.mean() < 0.2


@pytest.mark.parametrize("shape", [(375, 500), (32, 32), (60, 600), (900, 50)])
def test_crops_follow_the_specified_distribution(shape):
    recipe, rng = ingest.recipes.imagenet(), np.random.default_rng(0)
    crops = [drawn(recipe, *shape, sample)[0] for sample in range(4000)]
    ours = np.array([(crop.top, crop.left, crop.height, crop.width) for crop in crops])
    reference = np.array([specified_crop(rng, *shape) for _ in range(4000)])
    assert (ours[:, :2] + ours[:, 2:] <= shape).all() and ours.min() >= 0
    for measure in (*(lambda c, i=i: c[:, i] for i in range(4)), lambda c: c[:, 3] / c[:, 2]):
        assert stats.ks_2samp(measure(ours), measure(reference), method="asymp").pvalue > 0.001


def test_flips_and_colours_follow_the_specified_distribution():
    samples = [drawn(ingest.recipes.imagenet(), 100, 100, sample)[2:] for sample in range(3000)]
    flips = sum(isinstance(operations[0], op.Flip) for operations in samples)
    assert stats.binomtest(flips, len(samples)).pvalue > 0.001
    orders = Counter(tuple(map(type, operations[-3:])) for operations in samples)
    assert len(orders) == 6 and stats.chisquare(list(orders.values())).pvalue > 0.001
    kinds = (op.Brightness, op.Contrast, op.Saturation)
    factors = [[o.factor for sample in samples for o in sample if type(o) is k] for k in kinds]
    assert all(stats.kstest(f, stats.uniform(0.6, 0.8).cdf).pvalue > 0.001 for f in factors)
    assert np.abs(np.corrcoef(factors) - np.eye(3)).max() < 0.06


MODES = v2.InterpolationMode


@pytest.mark.parametrize(
    ("name", "arguments", "tolerance"),
    [
        ("Resize", {"size": 40}, 0.3),
        ("Resize", {"size": [200]}, 0.3),
        ("Resize", {"size": 40, "max_size": 50}, 0.3),
        ("Resize", {"size": None, "max_size": 50}, 0.3),
        ("Resize", {"size": (30, 70), "antialias": False}, 0.3),
        ("Resize", {"size": (30, 70), "interpolation": MODES.BICUBIC}, 0.3),
        ("Resize", {"size": (30, 70), "interpolation": MODES.BICUBIC, "antialias": False}, 0.3),
        ("Resize", {"size": (32, 64), "interpolation": MODES.NEAREST}, 0),
        ("Resize", {"size": (32, 64), "interpolation": MODES.NEAREST_EXACT}, 0),
        ("CenterCrop", {"size": 33}, 0),
        ("CenterCrop", {"size": (101, 170)}, 0),
        ("RandomHorizontalFlip", {"p": 1}, 0),
        ("RandomVerticalFlip", {"p": 1}, 0),
        # torchvision truncates where we round.
        ("ColorJitter", {"brightness": (1.3, 1.3)}, 0.7),
        ("ColorJitter", {"contrast": (1.6, 1.6)}, 1.2),
        ("ColorJitter", {"saturation": (0.3, 0.3)}, 1.2),
        ("ColorJitter", {"hue": (-0.2, -0.2)}, 0.7),
    ],
)
def test_transforms_match_torchvision(source, name, arguments, tolerance):
    recipe = ingest.Recipe([getattr(T, name)(**arguments)])
    for i, image in enumerate(render(source, recipe, range(12))):
        original = v2.functional.pil_to_tensor(Image.open(source.name(i)))
        expected = getattr(v2, name)(**arguments)(original).numpy()
        assert (image.shape, image.dtype) == (expected.shape, np.uint8)
        assert np.abs(image.astype(int) - expected).mean() <= tolerance


def test_colour_after_a_crop_touches_only_the_crop():
    image = np.full((6, 6, 3), 100, np.uint8)
    image[2:4, 2:4] = 10
    result = cpu.execute(op.Contrast(0.5), cpu.execute(op.Crop(2, 2, 2, 2), image))
    assert np.array_equal(result, np.full((2, 2, 3), 10))


def test_layouts_and_devices_hold_the_same_values(source):
    from ingest.frameworks.torch.arrays import TorchLibrary

    first = ingest.recipes.imagenet(size=(20, 30))
    expected = np.stack(render(source, first, range(5)))
    last = render(source, ingest.recipes.imagenet(size=(20, 30), layout="channels_last"), range(5))
    assert np.array_equal(np.stack(last).transpose(0, 3, 1, 2), expected)
    raw = helpers.raw_batch(source, first, range(4), size=5)
    on_device = pipeline_of(source, first).finisher(TorchLibrary(torch.device("cpu")))(raw)["image"]
    assert np.array_equal(on_device[:4], expected[:4]) and not on_device[4].any()
    assert on_device.is_contiguous(memory_format=torch.channels_last)


def test_steps_after_a_map_see_its_output(source):
    top_left_grey = T.Map(
        lambda sample, rng: {"image": sample["image"][:20, :10, 1] / np.float32(2)}
    )
    recipe = ingest.Recipe([top_left_grey, T.CenterCrop(4), T.RandomHorizontalFlip(1)])
    expected = np.array(Image.open(source.name(0)))[8:12, 3:7, 1][:, ::-1] / 2
    assert np.array_equal(render(source, recipe, [0])[0], expected[None])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda sample, rng: 1 / 0, ingest.SampleError, "000.jpg: Map raised ZeroDivisionError"),
        (lambda sample, rng: None, ingest.ConfigError, "must return a dict"),
        (lambda sample, rng: {**sample, "mask": 1}, ingest.ConfigError, "cannot set 'mask'"),
        (lambda sample, rng: {**sample, "x": object()}, ingest.ConfigError, "use numbers"),
        (lambda sample, rng: {"image": np.zeros(3)}, ingest.ConfigError, "H,W,C"),
        (lambda sample, rng: {"image": sample["image"] / 2}, ingest.ConfigError, "uint8 RGB"),
    ],
)
def test_a_faulty_map_is_explained(source, function, error, message):
    with pytest.raises(error, match=message):
        render(source, ingest.Recipe([T.Map(function), T.Resize(8), T.ColorJitter(0.1)]), [0])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ingest.Recipe([v2.Resize]),
        lambda: ingest.Recipe([T.Normalize([0], [1]), T.CenterCrop(3)]),
        lambda: ingest.Recipe([], layout="NCHW"),
        lambda: ingest.recipes.imagenet(size=0),
        lambda: T.Resize(3, interpolation="lanczos"),
        lambda: T.Resize(None),
        lambda: T.RandomResizedCrop(3, scale=(1, 0.5)),
        lambda: T.RandomHorizontalFlip(2),
        lambda: T.ColorJitter(hue=0.7),
        lambda: T.Normalize([0], [0]),
    ],
)
def test_wrong_arguments_are_refused_at_once(mistake):
    with pytest.raises(ingest.ConfigError):
        mistake()
