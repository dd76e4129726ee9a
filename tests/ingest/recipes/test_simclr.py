"""Each operation against TensorFlow's own, and the draws against the specification."""

import shutil

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
import tensorflow as tf
from PIL import Image

import ingest
from actors import operations as op
from actors.backends import cpu
from ingest import transforms as T
from ingest.order import hashing
from ingest.recipes import simclr
from tests.support import helpers
from tests.support.helpers import batch_of, dealt


@pytest.fixture(scope="module")
def val(data):
    return ingest.open(data / "imagenet", split="val")


@pytest.fixture(scope="module")
def pictures(val):
    return [np.array(Image.open(val.name(i)).convert("RGB")) for i in range(0, 30, 4)]


def bicubic(image, size):
    return tf.compat.v1.image.resize_bicubic([image], [size, size])[0]


def blurred(image, sigma, radius):
    taps = tf.exp(-(tf.range(-radius, radius + 1.0) ** 2) / (2 * sigma**2))
    taps = tf.tile((taps / tf.reduce_sum(taps))[:, None, None, None], [1, 1, 3, 1])
    for kernel in (taps, tf.transpose(taps, [1, 0, 2, 3])):
        image = tf.nn.depthwise_conv2d([image], kernel, [1] * 4, "SAME")[0]
    return image


def equalised(image):
    levels = tf.cast(tf.round(tf.image.rgb_to_grayscale(image) * 255), tf.int32)
    cdf = tf.cumsum(tf.histogram_fixed_width(levels, [0, 256], 256)).numpy()
    table = np.round(255 * (cdf - cdf[cdf > 0][0]) / (cdf[-1] - 1)) / 255
    return np.repeat(table[levels], 3, axis=2)


def legacy(size):
    return op.ResizeTo(size, size, "bicubic", antialias=False, half_pixel=False)


REFERENCES = [
    (legacy(224), lambda x: bicubic(x, 224)),
    (legacy(125), lambda x: bicubic(x, 125)),
    (legacy(701), lambda x: bicubic(x, 701)),
    (op.Brightness(1.6), lambda x: x * 1.6),
    (op.ChannelContrast(0.3), lambda x: tf.image.adjust_contrast(x, 0.3)),
    (op.ChannelContrast(1.7), lambda x: tf.image.adjust_contrast(x, 1.7)),
    (op.HsvSaturation(0.3), lambda x: tf.image.adjust_saturation(x, 0.3)),
    (op.HsvSaturation(1.8), lambda x: tf.image.adjust_saturation(x, 1.8)),
    (op.Hue(-0.17), lambda x: tf.image.adjust_hue(x, -0.17)),
    (op.Hue(0.7), lambda x: tf.image.adjust_hue(x, 0.7)),
    (op.Grey(), lambda x: tf.tile(tf.image.rgb_to_grayscale(x), [1, 1, 3])),
    (op.Blur(0.1, 23, 23, False), lambda x: blurred(x, 0.1, 11)),
    (op.Blur(2.0, 23, 23, False), lambda x: blurred(x, 2.0, 11)),
    (op.Blur(2.0, 3, 3, False), lambda x: blurred(x, 2.0, 1)),
    (op.EqualizeGrey(), equalised),
    (
        op.Rotate(20, bilinear=True),
        lambda x: scipy.ndimage.rotate(x, 20, reshape=False, order=1, mode="grid-constant"),
    ),
]


@pytest.mark.parametrize(
    ("operation", "reference"), REFERENCES, ids=lambda x: repr(x).split(" at 0x")[0][:32]
)
def test_operations(pictures, operation, reference):
    for picture in pictures:
        expected = 255 * np.clip(reference(tf.constant(picture / 255, tf.float32)), 0, 1)
        error = np.abs(cpu.execute(operation, picture.copy()) - expected)
        assert error.mean() < 0.8 and np.percentile(error, 99.9) < 4


def views(recipe, count=3000, size=(300, 400)):
    for key in range(count):
        (fork,) = helpers.drawn(recipe, hashing.key(key), *size)
        yield [list(draw(op.Canvas(*size))) for draw in fork.views["image"]]


@pytest.mark.parametrize("size", [(300, 400), (32, 32), (100, 900)])
def test_crops_are_distributed_as_tensorflows(size):
    def tensorflows(number):
        return tf.image.stateless_sample_distorted_bounding_box(
            [*size, 3], [[[0.0, 0, 1, 1]]], [number, 1], 0.1, (3 / 4, 4 / 3), (0.08, 1), 100
        )[1][:2]

    expected = np.array([*tf.data.Dataset.range(3000).map(tensorflows).as_numpy_iterator()])
    firsts = [first[0] for first, _ in views(simclr(), size=size)]
    found = np.array([(c.height, c.width) if type(c) is op.Crop else size for c in firsts])
    for axis in (0, 1):
        assert scipy.stats.ks_2samp(found[:, axis], expected[:, axis]).pvalue > 1e-3


def test_chances_and_ranges():
    pairs = list(views(simclr(strength=1.5, equalize_histogram=True, rotation=30)))
    drawn = [operation for pair in pairs for view in pair for operation in view]
    shares = {op.Flip: 0.5, op.Hue: 0.8, op.Grey: 0.2, op.Blur: 0.5, op.EqualizeGrey: 0.5}
    for kind, share in {**shares, op.Rotate: 0}.items():
        assert sum(type(o) is kind for o in drawn) / 6000 == pytest.approx(share, abs=0.025)
    factors = dict.fromkeys(
        (op.Brightness, op.ChannelContrast, op.HsvSaturation), ("factor", 0, 2.2)
    )
    ranges = {**factors, op.Hue: ("turns", -0.3, 0.3), op.Blur: ("sigma", 0.1, 2)}
    for kind, (name, low, high) in ranges.items():
        values = [getattr(o, name) for o in drawn if type(o) is kind]
        assert scipy.stats.kstest(values, "uniform", (low, high - low)).pvalue > 1e-3
    assert len({tuple(type(o) for o in v if type(o) in {*factors, op.Hue}) for v, _ in pairs}) == 25
    assert {(o.height, o.width) for o in drawn if type(o) is op.Blur} == {(23, 23)}
    flips = np.array([[op.Flip(True) in view for view in pair] for pair in pairs])
    assert abs(np.corrcoef(flips.T)[0, 1]) < 0.06
    assert not any(type(o) is op.Blur for v, _ in views(simclr(use_blur=False), 50) for o in v)


def test_fine_tuning_rotates_and_keeps_colours(val):
    recipe = simclr(mode="finetune", rotation=10, size=32)
    drawn = [o for key in range(500) for o in helpers.drawn(recipe, key, 50, 50)]
    assert {type(o) for o in drawn} == {op.Rotate, op.Crop, op.ResizeTo, op.Flip}
    assert 9.8 < max(abs(o.degrees) for o in drawn if type(o) is op.Rotate) <= 10
    batch = batch_of(val, recipe, [0, 29])
    assert batch["label"].dtype == np.float32 and batch["label"].argmax(1).tolist() == [0, 7]


def test_evaluation_is_the_centre_square(val, pictures):
    batch = batch_of(val, simclr(train=False, size=64, num_classes=8), range(0, 30, 4))
    assert batch["label"].shape == (8, 8) and not batch["label"].any()
    for found, picture in zip(batch["image"], pictures, strict=True):
        side = round(0.875 * min(picture.shape[:2]))
        top, left = ((length - side + 1) // 2 for length in picture.shape[:2])
        expected = np.clip(bicubic(picture[top : top + side, left : left + side] / 255, 64), 0, 1)
        assert np.abs(found - np.tile(expected, 2)).mean() < 0.8 / 255


def test_elastic_deformation_is_smooth_and_small():
    ramp = np.dstack(np.meshgrid(*[np.arange(200, dtype=np.float32)] * 2))
    recipe = simclr(mode="finetune", use_elastic_deform=True)
    deforms = [helpers.drawn(recipe, key, 200, 200)[0] for key in range(20)]
    shifts = np.array([(cpu.execute(d, ramp) - ramp)[20:-20, 20:-20] for d in deforms])
    assert 0.7 * 4 < shifts.std() < 4 and np.abs(np.diff(shifts, axis=1)).max() < 0.8


def test_evaluation_masks_sum_to_70(data):
    source = ingest.open(data / "tfds/cifar_sample", split="validation")
    with ingest.Loader(source, simclr(train=False, size=32, mode="finetune"), batch_size=32) as it:
        batches = list(it)
    assert [batch["image"].shape for batch in batches] == [(32, 32, 32, 3)] * 3
    assert (
        sum(batch["mask"].sum() for batch in batches)
        == 70
        == sum(b["label"].sum() for b in batches)
    )
    assert not batches[2]["image"][6:].any() and batches[0]["image"].max() <= 1


@pytest.mark.parametrize("format", ["tfrecord", "mds zstd"])
def test_the_memory_cache_changes_nothing_and_then_needs_no_files(
    shared_ray, written, tmp_path, format
):
    folder = shutil.copytree(written(format), tmp_path / "copy")
    source = ingest.open(folder, shuffle_memory=100_000, classes=list("abcd"))

    def epochs(cache):
        with ingest.Loader(source, simclr(size=16, cache=cache), batch_size=20) as loader:
            for _ in range(12):
                yield [sample for batch in loader for sample in dealt([batch])]

    expected, cached = list(epochs(False)), epochs(True)
    assert next(cached) == expected[0]
    shutil.rmtree(folder)
    assert list(cached) == expected[1:]


def test_multi_crop(val):
    def view(size):
        return [T.RandomResizedCrop(size), T.ColorJitter(0.9, 0.9)]

    whole = [T.CenterCrop(100)]
    steps = [
        T.Views([view(100), whole, whole], local=[view(24)] * 4),
        T.Normalize([0, 0, 0.5], [1]),
    ]
    batch = batch_of(val, ingest.Recipe(steps), range(3))
    assert batch["image"].shape == (3, 9, 100, 100) and batch["local"].shape == (3, 12, 24, 24)
    alone = batch_of(val, ingest.Recipe([*whole, steps[1]]), range(3))["image"]
    assert np.array_equal(batch["image"][:, 3:], np.tile(alone, (2, 1, 1)))
    assert len({local.tobytes() for local in batch["local"].reshape(12, -1)}) == 12


def test_a_view_does_not_change_the_image_of_the_next(val):
    def paint(sample, rng):
        sample["image"][:] = 0
        return sample

    spoilers = [
        [T.ColorJitter(brightness=(0, 0))],
        [T.ColorJitter(contrast=(0, 0))],
        [T.Map(paint)],
    ]
    found = batch_of(val, ingest.Recipe([T.CenterCrop(9), T.Views([*spoilers, []])]), [0])["image"]
    assert np.array_equal(
        found[:, 9:], batch_of(val, ingest.Recipe([T.CenterCrop(9)]), [0])["image"]
    )
    with pytest.raises(ingest.ConfigError, match="must end alike"):
        batch_of(val, ingest.Recipe([T.Views([[T.CenterCrop(9)], [T.CenterCrop(8)]])]), [0])
    with pytest.raises(ingest.ConfigError, match="cannot follow Views"):
        ingest.Recipe([T.Views([[]]), T.CenterCrop(9)])
