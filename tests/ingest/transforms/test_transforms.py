"""Transforms against torchvision v2: its functions at fixed parameters, and its own draws."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import ingest
from actors import operations as op
from actors.backends import cpu
from ingest import transforms as T
from ingest.transforms.policies import automatic
from tests.support import helpers
from tests.support.helpers import batch_of, pipeline_of, raw_batch, render

BILINEAR = v2.InterpolationMode.BILINEAR
SHRINK = T.Resize((90, 120), antialias=False)
NORMALIZE = T.Normalize([0.5], [0.25])
PAIRS = {
    "edge": (T.Pad([1, 2, 3, 4], padding_mode="edge"), v2.Pad([1, 2, 3, 4], 0, "edge")),
    "reflect": (T.Pad(7, padding_mode="reflect"), v2.Pad(7, 0, "reflect")),
    "symmetric": (T.Pad([3, 9], padding_mode="symmetric"), v2.Pad([3, 9], 0, "symmetric")),
    "fill": (T.Pad(4, (9, 80, 200)), v2.Pad(4, (9, 80, 200))),
    "crop": (T.RandomCrop((98, 128), 4, padding_mode="reflect"), v2.Pad(4, 0, "reflect")),
    "short side": (T.Resize(50), v2.Resize(50)),
    "centre": (T.CenterCrop((41, 130)), v2.CenterCrop((41, 130))),
    "flip": (T.RandomVerticalFlip(1), F.vertical_flip),
    "expand": (T.RandomRotation((33, 33), expand=True), lambda x: F.rotate(x, 33, expand=True)),
    "quarter": (T.RandomRotation((90, 90), expand=True), lambda x: F.rotate(x, 90, expand=True)),
    "pivot": (
        T.RandomRotation((-20, -20), BILINEAR, center=(10, 70)),
        lambda x: F.rotate(x, -20, BILINEAR, center=[10, 70]),
    ),
    "affine": (
        T.RandomAffine((17, 17), None, (1.3, 1.3), (12, 12, -8, -8), BILINEAR),
        lambda x: F.affine(x, 17, [0, 0], 1.3, [12, -8], BILINEAR),
    ),
    "affine fill": (
        T.RandomAffine((5, 5), scale=(0.7, 0.7), fill=(1, 2, 250), center=(30, 20)),
        lambda x: F.affine(x, 5, [0, 0], 0.7, [0, 0], fill=[1, 2, 250], center=[30, 20]),
    ),
    "hue": (T.ColorJitter(hue=(0.2, 0.2)), lambda x: F.adjust_hue(x, 0.2)),
    "grey": (T.Grayscale(), v2.Grayscale()),
    "grey contrast": (
        T.Compose([T.Grayscale(), T.ColorJitter(contrast=(1.5, 1.5)), T.Grayscale(3)]),
        lambda x: F.rgb_to_grayscale(F.adjust_contrast(F.rgb_to_grayscale(x), 1.5), 3),
    ),
    "blur": (T.GaussianBlur((5, 9), 1.7), v2.GaussianBlur((5, 9), 1.7)),
    "solarise": (T.RandomSolarize(130, 1), v2.RandomSolarize(130, 1)),
    "invert": (T.RandomInvert(1), F.invert),
    "posterise": (T.RandomPosterize(3, 1), v2.RandomPosterize(3, 1)),
    "autocontrast": (T.RandomAutocontrast(1), F.autocontrast),
    "equalise": (T.RandomEqualize(1), F.equalize),
    "sharpen": (T.RandomAdjustSharpness(1.9, 1), v2.RandomAdjustSharpness(1.9, 1)),
    "soften": (T.RandomAdjustSharpness(0.2, 1), v2.RandomAdjustSharpness(0.2, 1)),
}


@pytest.fixture
def val(data):
    return ingest.open(data / "imagenet", split="val").select(range(0, 30, 5))


def error(found, expected):
    assert found.shape == tuple(expected.shape)
    return np.abs(found - np.asarray(expected, float)).mean()


@pytest.mark.parametrize("backend", ["cpu", "dali", "torch"])
@pytest.mark.parametrize("name", PAIRS)
def test_fixed_parameters_match_torchvision(val, name, backend):
    ours, theirs = PAIRS[name]
    before, after = (
        render(val, ingest.Recipe(s), on=(backend, "cpu")) for s in ([SHRINK], [SHRINK, ours])
    )
    for image, found in zip(before, after, strict=True):
        assert error(found, theirs(torch.from_numpy(image))) < 1


class Scripted:
    """Chance that picks one operation, sign and magnitude."""

    def __init__(self, integers, negative):
        self.integer = lambda low, high: integers.pop(0)
        self.happens = lambda probability: negative


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
def test_every_operation_of_a_policy_matches_torchvision(val, name):
    image, theirs = render(val, ingest.Recipe([SHRINK]))[2], getattr(v2, name)()
    assert len(theirs._AUGMENTATION_SPACE) == len(automatic.OPERATIONS)
    for number, (kind, (magnitudes, signed)) in enumerate(theirs._AUGMENTATION_SPACE.items()):
        for level, negative in ((0, False), (9, True), (17, False), (29, True)):
            ours = T.RandAugment(1, level) if name == "RandAugment" else T.TrivialAugmentWide()
            chance = Scripted([number] if name == "RandAugment" else [level, number], negative)
            operations = list(ours.draw(op.Canvas(90, 120), chance))
            found = cpu.run(operations, image.transpose(1, 2, 0).copy()).transpose(2, 0, 1)
            levels = magnitudes(31, 90, 120)
            amount = (
                0 if levels is None else float(levels[level]) * (-1 if signed and negative else 1)
            )
            expected = theirs._apply_image_or_video_transform(
                torch.from_numpy(image), kind, amount, theirs.interpolation, theirs._fill
            )
            assert error(found, expected) < 1.2, (kind, level)


def drawn(step, count=1500):
    recipe = ingest.Recipe([step])
    return [helpers.drawn(recipe, key, 60, 80) for key in range(count)]


def test_erased_areas_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    theirs = [v2.RandomErasing().make_params([torch.zeros(3, 60, 80)]) for _ in range(1500)]
    ours = [operations[0].area for operations in drawn(T.RandomErasing(), 3000) if operations]
    assert 1400 < len(ours) < 1600
    for name, key in zip(("top", "left", "height", "width"), "ijhw", strict=True):
        values = [getattr(area, name) for area in ours], [params[key] for params in theirs]
        assert stats.ks_2samp(*values).pvalue > 0.001


def test_choices_follow_their_weights():
    choice = T.RandomChoice(
        [T.RandomInvert(1), T.Compose([T.Grayscale()] * 2), T.Pad(1)], [1, 3, 0]
    )
    lengths = np.bincount([len(operations) for operations in drawn(choice)])
    assert lengths[1:] / 1500 == pytest.approx([0.25, 0.75], abs=0.03)
    shifts = [ops[0].matrix[:, 2] for ops in drawn(T.RandomAffine(0, (0.1, 0.05)))]
    assert np.abs(shifts).max(0).tolist() == [8, 3]


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_erasing_after_normalize_belongs_to_the_sample(val, layout):
    plain = batch_of(val, ingest.Recipe([SHRINK, NORMALIZE], layout=layout))["image"]
    recipe = ingest.Recipe([SHRINK, NORMALIZE, T.RandomErasing(1)], layout=layout)
    erased = batch_of(val, recipe)["image"]
    for before, after in zip(plain, erased, strict=True):
        where = np.argwhere(before != after)
        assert len(where) == np.prod(np.ptp(where, axis=0) + 1) and not after[before != after].any()
    assert np.array_equal(batch_of(val, recipe, [4, 1])["image"], erased[[4, 1]])


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("mixer", [T.MixUp, T.CutMix])
def test_mixing_matches_torchvision_and_leaves_padding_out(source, mixer, layout):
    source = source.select([0, 30, 60, 90, 1])
    plain = batch_of(source, ingest.Recipe([SHRINK, NORMALIZE]))
    images, labels = torch.from_numpy(plain["image"]), torch.from_numpy(plain["label"])
    recipe = ingest.Recipe([SHRINK, NORMALIZE, mixer()], layout=layout)
    mixed = pipeline_of(source, recipe).finisher()(raw_batch(source, recipe, size=7))
    found = mixed["image"] if layout == "channels_first" else mixed["image"].transpose(0, 3, 1, 2)
    share = float(mixed["label"][1, 1])
    parameters = {"lam": share, "lam_adjusted": share, "labels": labels, "batch_size": 5}
    _, _, rows, columns = np.nonzero(found[:5] != plain["image"])
    parameters["box"] = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    theirs = getattr(v2, mixer.__name__)(num_classes=4)
    assert np.allclose(found[:5], theirs.transform(images, parameters), atol=1e-5)
    assert np.allclose(mixed["label"][:5], theirs.transform(labels, parameters), atol=1e-6)
    assert not found[5:].any() and not mixed["label"][5:].any() and 0 < share < 1
    if mixer is T.CutMix:
        assert 1 - share == pytest.approx((np.ptp(rows) + 1) * (np.ptp(columns) + 1) / 90 / 120)


def test_mixing_draws_by_batch_and_reaches_every_framework(source):
    either = T.RandomApply([T.RandomChoice([T.CutMix(), T.MixUp(alpha=0.4)])], p=0.7)
    recipe = ingest.Recipe([T.Resize((16, 16)), NORMALIZE, T.RandomErasing(), either])
    with ingest.Loader(source, recipe, batch_size=10) as loader:
        expected = list(loader)
        for view in (loader.torch(), loader.tensorflow()):
            loader.set_epoch(0)
            for found, batch in zip(view, expected, strict=True):
                assert all(np.array_equal(found[name], batch[name]) for name in batch)
    assert all(np.allclose(batch["label"].sum(1), 1) for batch in expected)
    assert (
        len({float(batch["label"].min(where=batch["label"] > 0, initial=1)) for batch in expected})
        > 3
    )


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda: [T.MixUp(), T.Pad(1)], "Pad cannot follow MixUp"),
        (lambda: [T.MixUp(), T.RandomErasing(), NORMALIZE], "RandomErasing cannot follow"),
        (lambda: [T.Views([[SHRINK]] * 2), NORMALIZE, T.CutMix()], "CutMix cannot follow Views"),
        (lambda: [T.RandomChoice([T.MixUp(), SHRINK])], "work on one image"),
        (lambda: [T.RandAugment(magnitude=31)], "magnitude must be below 31"),
    ],
)
def test_steps_that_cannot_go_together(steps, message):
    with pytest.raises(ingest.ConfigError, match=message):
        ingest.Recipe(steps())


def test_torchvisions_weights_get_their_own_preprocessing(val):
    weights = ResNet50_Weights.IMAGENET1K_V2
    for sample, found in enumerate(render(val, ingest.recipes.pretrained(weights))):
        expected = weights.transforms()(Image.open(val.name(sample)).convert("RGB"))
        assert error(found, expected) < 0.005


@pytest.mark.slow
def test_a_timm_model_predicts_as_with_its_own_transforms(data, resnet18):
    import timm

    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet18))
    agreeing = []
    for split in ("train", "val"):
        source = ingest.open(data / "imagenet", split=split)
        ours = torch.from_numpy(batch_of(source, ingest.recipes.pretrained(resnet18))["image"])
        files = (Image.open(source.name(i)).convert("RGB") for i in range(len(source)))
        for pair in zip(ours.split(16), torch.stack([*map(theirs, files)]).split(16), strict=True):
            agreeing += (resnet18(pair[0]).argmax(1) == resnet18(pair[1]).argmax(1)).tolist()
    assert len(agreeing) == 153 and np.mean(agreeing) >= 0.98
