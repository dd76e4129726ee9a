"""The `ade20k` and `spade` recipes, and transforms on pairs."""

import cv2
import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2 import functional as F

import ingest
from actors import operations as op
from actors.backends import cpu
from actors.codecs import Bitmap
from actors.kinds.label_map import Indices
from actors.worker.render import render as render_sample
from actors.worker.sample import OpenSample
from ingest import transforms as T
from ingest.frameworks.torch.arrays import TorchLibrary
from ingest.order.hashing import augmentation_keys
from ingest.recipes import ade20k, spade
from ingest.recipes.contrastive import ElasticDeformation
from tests.support.helpers import IMAGES, batch_of, pipeline_of, raw_batch

MEAN, STD = 255 * np.array([0.485, 0.456, 0.406]), 255 * np.array([0.229, 0.224, 0.225])


@pytest.fixture(scope="module")
def val(data):
    return ingest.open(data / "ade20k", split="val")


def pair(source, i):
    name = source.name(i)
    labels = Image.open(name.replace("/images/", "/annotations/").replace(".jpg", ".png"))
    return Image.open(name).convert("RGB"), labels


def drawn(recipe, key, labels, fill=0):
    canvas = op.Canvas(*labels.shape)
    canvas.followers["label"] = Indices(labels, labels.shape, fill)
    picture = Bitmap(np.repeat(labels[..., None], 3, axis=2))
    return OpenSample(IMAGES.lead, picture, canvas, recipe.bind(IMAGES).draw(key, canvas))


def test_ade20k_evaluation_is_pillows(val):
    batch = batch_of(val, ade20k(train=False, layout="channels_last"))
    assert (batch["image"].dtype, batch["label"].dtype) == (np.float32, np.int64)
    for i in range(len(val)):
        image, labels = pair(val, i)
        expected = image.resize((512, 512), Image.Resampling.BILINEAR)
        assert np.abs(batch["image"][i] * STD + MEAN - expected).max() < 1.01
        nearest = np.array(labels.resize((512, 512), Image.Resampling.NEAREST), np.int64)
        assert np.array_equal(batch["label"][i], nearest - 1)


def test_spade_evaluation_is_within_a_level_of_opencvs(val):
    batch = batch_of(val, spade(train=False, image_shape=(200, 300)))
    assert batch["label"].dtype == np.uint8
    for i in range(len(val)):
        image, labels = map(np.array, pair(val, i))
        expected = cv2.resize(image, (300, 200), interpolation=cv2.INTER_CUBIC)
        error = np.abs(batch["image"][i].transpose(1, 2, 0) * 127.5 + 127.5 - expected)
        assert error.max() < 1.001 and error.mean() < 0.02
        assert np.array_equal(batch["label"][i], cv2.resize(labels, (300, 200), interpolation=0))


def test_ade20k_training_is_the_originals_at_the_drawn_parameters(val):
    recipe = ade20k(layout="channels_last")
    batch = batch_of(val, recipe, range(16))
    colours = {op.Brightness: F.adjust_brightness, op.Contrast: F.adjust_contrast}
    colours[op.Saturation] = F.adjust_saturation
    for i, key in enumerate(augmentation_keys(0, 0, np.arange(16)).tolist()):
        image, labels = pair(val, i)
        for o in drawn(recipe, key, np.array(labels)).operations:
            if type(o) is op.ResizeTo:
                image, labels = image.resize((o.width,) * 2, 2), labels.resize((o.width,) * 2, 0)
            elif type(o) is op.Crop:
                image, labels = (F.crop(p, o.top, o.left, 512, 512) for p in (image, labels))
            elif type(o) is op.Flip:
                image, labels = F.hflip(image), F.hflip(labels)
            elif type(o) is op.PadBy:
                sides = [o.left, o.top, o.right, o.bottom]
                assert o.right - o.left in (0, 1)
                image, labels = F.pad(image, sides, (123, 116, 103)), F.pad(labels, sides, 0)
            else:
                image = (
                    F.adjust_hue(image, o.turns)
                    if type(o) is op.Hue
                    else colours[type(o)](image, o.factor)
                )
        assert np.abs(batch["image"][i] * STD + MEAN - image).mean() < 2.5
        assert np.array_equal(batch["label"][i], np.array(labels, np.int64) - 1)


def test_ade20k_draws():
    samples = [drawn(ade20k(), key * 7919, np.ones((4, 4), np.uint8)) for key in range(1500)]
    sides = [sample.operations[0].height for sample in samples]
    assert scipy.stats.kstest(sides, "uniform", (256, 768)).pvalue > 1e-3
    kinds = [[type(o) for o in sample.operations] for sample in samples]
    assert all(
        (op.Crop in k, op.PadBy in k) == (s > 512, s < 512)
        for k, s in zip(kinds, sides, strict=True)
    )
    for kind in (op.Flip, op.Brightness, op.Contrast, op.Saturation, op.Hue):
        assert np.mean([kind in k for k in kinds]) == pytest.approx(0.5, abs=0.045)
    early = [k.index(op.Contrast) < k.index(op.Hue) for k in kinds if {op.Contrast, op.Hue} <= {*k}]
    assert np.mean(early) == pytest.approx(0.5, abs=0.09)


def test_the_crop_seeks_a_balance_of_classes():
    labels = np.ones((100, 100), np.uint8)
    labels[:, 80:], labels[:10] = 2, 0
    recipe = ade20k(base_size=100, final_size=20, min_resize_scale=1, max_resize_scale=1)
    lefts = np.array([drawn(recipe, key * 7919, labels).operations[1].left for key in range(1000)])
    # 9 of the 81 places have under 75% of either class, and there are 11 tries.
    assert np.mean((lefts > 65) & (lefts < 75)) == pytest.approx(1 - (72 / 81) ** 11, abs=0.045)


def test_spade_draws():
    samples = [drawn(spade(), key * 7919, np.ones((4, 4), np.uint8)) for key in range(600)]
    assert {(s.operations[0].height, s.operations[1].height) for s in samples} == {(286, 256)}
    assert {s.operations[1].top for s in samples} == {*range(31)}
    plain = drawn(spade(use_crop=False, use_flip=False), 0, np.ones((4, 4), np.uint8))
    assert [(o.height, o.width) for o in plain.operations] == [(256, 256)]


def test_padding_and_fillers_take_the_ignore_value(val):
    small = ade20k(base_size=21, final_size=40, min_resize_scale=1, max_resize_scale=1)
    with ingest.Loader(val.select([0]), small, batch_size=2, last="pad") as loader:
        (batch,) = loader
    border = np.ones((40, 40), bool)
    border[9:30, 9:30] = False
    assert (batch["label"][0][border] == -1).all() and (batch["label"][0][~border] >= 0).any()
    assert (batch["label"][1] == -1).all() and not batch["image"][1].any()
    assert np.allclose(batch["image"][0, :, 0, 0] * STD + MEAN, (123, 116, 103), atol=1e-3)


def test_the_device_path_equals_the_hosts(val):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for recipe in (ade20k(final_size=64), spade(image_shape=32)):
        raw = raw_batch(val, recipe, [0, 1], size=3)
        on_device, on_host = (
            pipeline_of(val, recipe).finisher(library)(raw)
            for library in (TorchLibrary(device), None)
        )
        for name in ("image", "label"):
            found = on_device[name].cpu().numpy()
            assert found.dtype == on_host[name].dtype and np.array_equal(found, on_host[name])


@pytest.mark.parametrize(("split", "count"), [("train", 6), ("val", 12)])
def test_folders_and_mds_give_identical_batches(data, split, count):
    def epochs(location):
        source = ingest.open(data / location, split=split).select(range(count))
        with ingest.Loader(source, ade20k(base_size=64, final_size=64), batch_size=3) as loader:
            return [{n: v.tobytes() for n, v in b.items()} for _ in range(2) for b in loader]

    assert epochs("ade20k") == epochs("mds/ade20k")


SIDES = st.tuples(st.integers(1, 60), st.integers(1, 60))
NEAREST = st.sampled_from(["nearest", "nearest-exact"])
STEPS = st.one_of(
    st.builds(T.Resize, SIDES, NEAREST),
    st.builds(T.RandomResizedCrop, SIDES, interpolation=NEAREST),
    st.builds(T.CenterCrop, SIDES),
    st.builds(T.RandomCrop, SIDES, st.integers(0, 3), st.just(True)),
    st.builds(T.Pad, st.lists(st.integers(0, 5), min_size=4, max_size=4)),
    st.builds(T.RandomRotation, st.integers(0, 180), expand=st.booleans()),
    st.builds(T.Pad, st.integers(0, 5), padding_mode=st.sampled_from(["edge", "reflect"])),
    st.just(T.RandomAffine(30, (0.2, 0.2), (0.5, 2), (-20, 20, -20, 20))),
    st.sampled_from([T.RandomHorizontalFlip(), T.RandomVerticalFlip()]),
    st.just(T.Map(lambda s, rng: {n: s[n].swapaxes(0, 1) for n in ("image", "label")})),
)


def paired(steps, labels, key, fill):
    sample = drawn(ingest.Recipe(steps), key, labels, fill)
    return render_sample(sample)["image"][..., 0], sample.canvas.followers["label"].array()


@settings(max_examples=400, deadline=None, derandomize=True)
@given(SIDES, st.lists(STEPS, max_size=6), st.integers(0, 2**63), st.sampled_from([-1, 255, 300]))
def test_a_label_painted_into_the_image_stays_with_it(size, steps, key, fill):
    labels = 2 * np.random.default_rng(key).integers(1, 100, size, np.uint8)
    image, moved = paired(steps, labels, key, fill)
    assert np.array_equal(image, np.where(moved == fill, 0, moved))
    assert set(np.unique(moved)) <= {*np.unique(labels), fill}


@pytest.mark.parametrize("key", range(10))
def test_smooth_kernels_agree_away_from_edges(key):
    labels = np.kron(np.random.default_rng(key).integers(1, 9, (3, 4)) * 28, np.ones((50, 50)))
    steps = [T.RandomRotation(40, "bilinear"), ElasticDeformation(), T.RandomResizedCrop(150)]
    image, moved = paired([*steps, T.Resize(170, "bicubic")], labels.astype(np.uint8), key, 0)
    assert set(np.unique(moved)) <= {*np.unique(labels), 0}
    assert np.mean(np.abs(image - moved.astype(int)) < 14) > 0.9


@pytest.mark.parametrize(
    ("step", "reference"),
    [
        (T.Pad([1, 2], (9, 8, 7)), lambda x: F.pad(x, [1, 2], [9, 8, 7])),
        (T.Pad([1, 2, 3, 4]), lambda x: F.pad(x, [1, 2, 3, 4])),
        (T.RandomRotation((25, 25)), lambda x: F.rotate(x, 25)),
        (T.RandomRotation((-70, -70), "bilinear"), lambda x: F.rotate(x, -70, 2)),
        (T.RandomGrayscale(1), lambda x: F.rgb_to_grayscale(x, 3)),
        (T.GaussianBlur((9, 3), 1.5), lambda x: F.gaussian_blur(x, [9, 3], [1.5, 1.5])),
    ],
)
def test_transforms_are_torchvisions(val, step, reference):
    image = np.array(pair(val, 0)[0])
    found = cpu.run(drawn(ingest.Recipe([step]), 0, image[..., 0]).operations, image.copy())
    expected = reference(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0).numpy()
    assert np.abs(found - expected.astype(float)).mean() < 0.6
