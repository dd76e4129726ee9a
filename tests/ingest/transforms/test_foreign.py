"""Other libraries' transforms, against those libraries' own results."""

import pickle
import random

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from timm.data import auto_augment, create_transform
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2

import ingest
from actors import operations as op
from actors.backends import cpu
from ingest import transforms as T
from ingest.transforms.foreign import translate
from ingest.transforms.policies import timm
from tests.support.helpers import batch_of, drawn, render

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC, NEAREST = v1.InterpolationMode.BICUBIC, v1.InterpolationMode.NEAREST
V1_END = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
V2_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
V2_END = [*V2_FLOAT, v2.Normalize(MEAN, STD)]
A_END = [A.Normalize(), A.ToTensorV2()]
SIZE = 40, 56
SHRINK = ingest.Recipe([T.Resize(75)], layout="channels_last")


@pytest.fixture(scope="module")
def images(data):
    """Of two shapes."""
    source = ingest.open(data / "imagenet", split="val").select([0, 10, 25])
    return [SHRINK(source[i])["image"] for i in range(3)]


def ours(transform, pixels, index=0, **more):
    return ingest.Recipe(transform)({"image": pixels, "index": index, **more})


def theirs(transform, pixels):
    if isinstance(transform, A.BaseCompose):
        return np.asarray(transform(image=pixels)["image"])
    return np.asarray(transform(Image.fromarray(pixels)))


def own_code(image):
    return image


USUAL = {
    "v1": v1.Compose([v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), *V1_END]),
    "v1 presets": v1.Compose(
        [
            v1.RandomCrop(32, 4),
            v1.TrivialAugmentWide(interpolation=BICUBIC),
            v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1), v1.GaussianBlur(5)], 0.8),
            v1.PILToTensor(),
            v1.ConvertImageDtype(torch.float),
            v1.Normalize(MEAN, STD),
            v1.RandomErasing(1, value="random"),
        ]
    ),
    "v2": v2.Compose(
        [v2.RandomResizedCrop(32), v2.RandAugment(), *V2_END, v2.RandomErasing(), v2.ToPureTensor()]
    ),
    "timm": create_transform(32, is_training=True, interpolation="random", grayscale_prob=0.2),
    "timm RandAugment": create_transform(
        32, True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25
    ),
    "timm weights": create_transform(
        32, True, auto_augment="rand-m7-tweights", re_prob=1, re_mode="pixel"
    ),
    "timm AutoAugment": create_transform(32, True, auto_augment="v0", use_prefetcher=True),
    "albumentations": A.Compose(
        [
            A.RandomResizedCrop((32, 32)),
            A.OneOf([A.HorizontalFlip(), A.ColorJitter(p=0.2)]),
            *A_END,
        ]
    ),
}


@pytest.mark.parametrize("name", USUAL)
def test_usual_training_chains_translate_wholly(images, name):
    translation = translate(USUAL[name], "array" if name == "albumentations" else "pil")
    assert (translation.untranslated, translation.returns) == ((), "tensor")
    stored = pickle.dumps(translation.steps)
    assert not any(library in stored for library in (b"torchv", b"timm.", b"albumentations."))
    found, expected = ours(USUAL[name], images[0])["image"], theirs(USUAL[name], images[0])
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)


FIXED = {
    "v1 evaluation": v1.Compose([v1.Resize(48), v1.CenterCrop(41), *V1_END]),
    "v2 evaluation": v2.Compose([v2.Resize(48, BICUBIC), v2.CenterCrop(41), *V2_END]),
    "timm evaluation": create_transform(48, interpolation="bicubic"),
    "weights": ResNet50_Weights.DEFAULT.transforms(),
    "Pillow always antialiases": v2.Compose([v2.Resize(20, antialias=False), *V2_FLOAT]),
    "tensors need not": v2.Compose([v2.ToImage(), v2.Resize(20, antialias=False), *V2_FLOAT]),
    "Pillow's nearest": v1.Compose([v1.Resize((23, 31), NEAREST), v1.PILToTensor()]),
    "floats first": v1.Compose([v1.ToTensor(), v1.Resize(30), v1.Normalize(MEAN, STD)]),
    "unscaled": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([120], [60])]),
    "unscaled alone": v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32)]),
    "uneven padding": v2.Compose(
        [v2.Resize(SIZE), v2.RandomCrop((46, 60), (1, 2, 3, 4), fill=(9, 0, 200)), *V2_FLOAT]
    ),
    "bicubic turn": v1.Compose([v1.RandomAffine((9, 9), None, (1.4, 1.4), 0, BICUBIC), *V1_END]),
    "albumentations": A.Compose([A.SmallestMaxSize(50), A.CenterCrop(47, 43), *A_END]),
    "its range": A.Compose([A.Resize(*SIZE, 2), A.Normalize(90, 50, 1), A.ToTensorV2()]),
    "its jitter": A.Compose([A.ColorJitter(0, (1.4, 1.4), 0, 0, p=1), *A_END]),
}
PARTLY = {
    "Lambda": v1.Compose([v1.Resize(30), v1.Lambda(lambda x: x.rotate(90)), *V1_END]),
    "Resize": v1.Compose([v1.Resize(30, v1.InterpolationMode.LANCZOS), v1.CenterCrop(9), *V1_END]),
    "RandomSolarize": v2.Compose([*V2_FLOAT, v2.RandomSolarize(0.5, 1), v2.Normalize(MEAN, STD)]),
    "Pad": v1.Compose([v1.ToTensor(), v1.Pad(3, 0.5)]),
    "Normalize": v1.Compose([*V1_END, v1.Pad(3)]),
    "ToDtype": v2.Compose([v2.ToImage(), v2.ToDtype(torch.int16, True)]),
    "own_code": v1.Compose([own_code, v1.Resize(30), v1.ToTensor(), lambda x: 2 * x, *V1_END[1:]]),
    "Mine": v1.Compose([type("Mine", (v1.CenterCrop,), {})(20), *V1_END]),
    "RandomApply": v1.Compose([v1.RandomApply([v1.Pad(2), own_code], 1), *V1_END]),
    "ResizeKeepRatio": create_transform(48, crop_mode="border"),
    "CLAHE": A.Compose([A.CLAHE((2, 2), p=1), A.VerticalFlip(1), A.Transpose(1), *A_END]),
}


@pytest.mark.parametrize("name", [*FIXED, *PARTLY])
def test_a_chain_without_chance_gives_its_librarys_result(images, name):
    transform = (FIXED | PARTLY)[name]
    left = [piece.name for piece in translate(transform).untranslated]
    assert left[:1] == ([name] if name in PARTLY else [])
    for pixels in images:
        found, expected = ours(transform, pixels)["image"], theirs(transform, pixels)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        levels = np.abs(found - expected.astype(float)).mean() / np.ptp(expected) * 255
        assert levels < (2 if name == "bicubic turn" else 0.6)


class Scripted:
    def __init__(self, is_negative):
        self.happens = lambda p: p == 1 or is_negative
        self.normal, self.integer = lambda mean, deviation: mean, lambda low, high: low


@pytest.mark.parametrize("name", timm.NAMES)
def test_each_of_timms_operations(images, name, monkeypatch):
    settings = {"interpolation": Image.BILINEAR, "translate_const": 20, "magnitude_max": 15}
    for magnitude, is_negative in ((2, True), (9, False), (13, True)):
        monkeypatch.setattr(random, "random", lambda: float(is_negative))  # noqa: B023
        transform = auto_augment.AugmentOp(name, 1, magnitude, settings)
        (step,) = translate(transform).steps
        operations = [*step.draw(op.Canvas(*images[0].shape[:2]), Scripted(is_negative))]
        found = cpu.run(operations, images[0].copy())
        assert np.abs(found - theirs(transform, images[0]).astype(float)).mean() < 1.2


@pytest.mark.parametrize("config", ["rand-m9-mstd0.5-inc1", "rand-m8-n3-mstd101-tweights-p0.7"])
def test_timms_rand_augment_keeps_its_distribution(config):
    transform, calls = auto_augment.rand_augment_transform(config), []
    recipe = ingest.Recipe(transform)
    for one in transform.ops:
        one.aug_fn = lambda image, *level, name=one.name, **_: calls.append((name, *level))
    random.seed(0), np.random.seed(0)
    for _ in range(3000):
        transform(None)
    operations = [operation for key in range(3000) for operation in drawn(recipe, key, 60, 80)]
    assert len(operations) == pytest.approx(len(calls), rel=0.05)
    warps = [o.matrix for o in operations if isinstance(o, op.Affine)]
    found = [m[0, 1] for m in warps if m[0, 1] and not m[1, 0]]
    expected = [call[1] for call in calls if call[0] == "ShearX"]
    assert len(found) == pytest.approx(len(expected), rel=0.2)
    assert stats.ks_2samp(found, expected).pvalue > 0.001


class Jitter:
    def __init__(self):
        self.own = np.random.default_rng()

    def __call__(self, image):
        draws = random.random(), np.random.rand(), torch.rand(()).item(), self.own.random()
        return np.array(draws, np.float32).reshape(2, 2, 1)


@pytest.mark.parametrize(
    "make",
    [
        Jitter,
        lambda: v1.Compose([v1.Resize(8), v1.ToTensor(), lambda x: x + torch.randn_like(x)]),
        lambda: A.Compose([A.Resize(8, 8), A.GaussNoise(p=1), A.RandomGamma()], p=0.999, seed=1),
        lambda: [T.Views([[T.Resize((8, 8)), A.GaussNoise(p=1)]] * 2)],
    ],
)
def test_what_is_called_draws_by_seed_epoch_and_sample(images, make):
    first, second = ingest.Recipe(make()), ingest.Recipe(make())
    cases = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]

    def results(recipe, cases):
        rows = (recipe({"image": images[0], "index": i}, seed=s, epoch=e) for i, s, e in cases)
        return [row["image"].tobytes() for row in rows]

    assert results(first, cases) == results(second, cases[::-1])[::-1] == results(first, cases)
    assert len(set(results(first, cases))) == 4


def test_foreign_steps_among_and_inside_ours(source):
    mixed = [v1.RandomResizedCrop(16), T.RandomApply([v2.ColorJitter(0.4)]), *V2_END, v2.MixUp()]
    plain = [T.RandomResizedCrop(16), T.RandomApply([T.ColorJitter(0.4)]), T.Normalize(MEAN, STD)]
    found, expected = (
        batch_of(source, ingest.Recipe(steps), range(4)) for steps in (mixed, [*plain, T.MixUp()])
    )
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


def blocks_and_their_map():
    labels = np.random.default_rng(0).integers(1, 250, (4, 5), np.uint8).repeat(16, 0).repeat(16, 1)
    return np.dstack([labels] * 3), labels


@pytest.mark.parametrize(
    "transform",
    [
        v1.RandomResizedCrop(48),
        [v2.RandomPerspective(p=1), v2.ElasticTransform(), v2.RandomHorizontalFlip(1)],
        v2.RandomRotation(40, fill=255),
        v2.Pad(9, {tv_tensors.Mask: 7, "others": 7}),
        [A.Affine(rotate=(20, 60), p=1), A.RandomRotate90(), A.Blur((3, 3), p=0)],
        [v1.ToTensor(), v1.RandomSolarize(2.0), v2.ConvertImageDtype(torch.uint8)],
    ],
)
def test_a_label_map_follows(transform):
    pixels, labels = blocks_and_their_map()
    for index in range(3):
        row = ours(transform, pixels, index, label=labels)
        assert (np.abs(row["image"][0] - row["label"]) <= 1).mean() > 0.75


def test_a_resized_label_map_is_its_librarys(images):
    labels = np.random.default_rng(0).integers(0, 9, images[0].shape[:2], np.uint8)
    expected = v2.Resize(SIZE)(tv_tensors.Mask(labels))
    assert np.array_equal(ours(v2.Resize(SIZE), images[0], label=labels)["label"], expected)
    expected = A.Resize(*SIZE)(image=images[0], mask=labels)["mask"]
    assert np.array_equal(ours(A.Resize(*SIZE), images[0], label=labels)["label"], expected)


@pytest.mark.parametrize(
    "transform", [v1.Lambda(own_code), v2.Lambda(own_code), v1.Resize(9, Image.LANCZOS), Jitter()]
)
def test_what_a_label_map_cannot_follow_is_refused(transform):
    pixels, labels = blocks_and_their_map()
    with pytest.raises(ingest.ConfigError, match="may move pixels, and takes no label map"):
        ours([transform], pixels, label=labels)


def test_mistakes_are_explained(source):
    with pytest.raises(ingest.ConfigError, match=r"wrap a function in ingest\.transforms\.Map"):
        ingest.Recipe([own_code])
    with pytest.raises(ingest.ConfigError, match="Lambda returned a list, not one image"):
        render(source, ingest.Recipe(v1.Lambda(lambda x: [x, x])), [0])
    with pytest.raises(ingest.SampleError, match=r"(?s)000\.jpg: Lambda raised Zero.*1 / 0"):
        render(source, ingest.Recipe(v1.Lambda(lambda x: 1 / 0)), [0])
