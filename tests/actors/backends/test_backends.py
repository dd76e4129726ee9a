"""Whole recipes on each back end and device, against the `cpu` back end. No Ray."""

import logging

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ingest
from actors.backends.plans.device_plan import DevicePlan
from ingest import transforms as T
from ingest.frameworks.torch.arrays import TorchLibrary
from ingest.frameworks.torch.transfer import decode_for_trainer, send_to_trainer
from ingest.medical.config import Config
from ingest.pipeline.block import Rows
from tests.support.chains import on_a_fake_card
from tests.support.helpers import IMAGES, batch_of, pipeline_of, raw_batch, render, ticket_of


@pytest.fixture(scope="module")
def val(data):
    return ingest.open(data / "imagenet", split="val")


@pytest.fixture(scope="module")
def sources(data, val, source, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("volumes"), np.random.default_rng(0)
    for case in range(40):
        sides = rng.integers(10, 20, 3)
        np.save(folder / f"{case}_x.npy", rng.standard_normal((*sides, 2), np.float32))
        np.save(folder / f"{case}_y.npy", rng.integers(3, size=(*sides, 1), dtype=np.uint8))
    (folder / "config.pkl").write_bytes(Config([12, 12, 12], [1, 1, 1], 3, 2).pickled())
    pairs = ingest.open(data / "ade20k", split="val").select(range(8))
    photos, cuts = val.select(range(0, 30, 3)), source.select(range(12))
    return {"photos": photos, "cuts": cuts, "pairs": pairs, "volumes": ingest.open(folder)}


def uint8(recipe):
    return ingest.Recipe(recipe.bind(IMAGES).in_worker, layout="channels_last")


def planned(source, recipe, on):
    return pipeline_of(source, recipe, on).plan(ticket_of(source, recipe, range(len(source))))


def errors(source, recipe, on):
    pairs = zip(render(source, recipe, on=on), render(source, recipe), strict=True)
    return np.array([np.abs(found - expected.astype(float)).mean() for found, expected in pairs])


def loaded(source, recipe, backend="cpu", device="cpu"):
    """One batch of everything, and its device share."""
    pool = ingest.Pool(backend, device=device.partition(":")[0], workers=0)
    with ingest.Loader(source, recipe, batch_size=len(source), pool=pool) as loader:
        return next(iter(loader)), loader.stats()["device_share"]


R, CROP = ingest.recipes, T.RandomResizedCrop(48)
TRAINING = uint8(R.imagenet())
SMALL_VIEWS = [[T.RandomResizedCrop(16), T.Grayscale()], [T.CenterCrop(16), T.Grayscale()]]
CASES = {
    "imagenet": ("photos", uint8(R.imagenet(size=48))),
    "imagenet evaluation": ("photos", uint8(R.imagenet(size=48, train=False))),
    "keep_aspect": ("photos", uint8(R.imagenet(size=48, train=False, keep_aspect=True))),
    "simclr": ("photos", uint8(R.simclr(size=48, num_classes=8))),
    "simclr for medicine": (
        "cuts",
        uint8(R.simclr(size=48, num_classes=8, equalize_histogram=True, use_elastic_deform=True)),
    ),
    "simclr evaluation": ("photos", uint8(R.simclr(size=48, num_classes=8, train=False))),
    "ade20k": ("pairs", uint8(R.ade20k(base_size=64, final_size=64))),
    "spade": ("pairs", uint8(R.spade(image_shape=48))),
    "warped pairs": ("pairs", ingest.Recipe([CROP, T.RandomAffine(20, (0.1, 0.1)), T.Pad(3)])),
    "nnunet": ("volumes", R.nnunet()),
    "nnunet in 2D": ("volumes", R.nnunet(patch_size=(12, 12), slices=3)),
    "randaugment": ("photos", ingest.Recipe([CROP, T.RandAugment(), T.RandomErasing(1)])),
    "trivialaugment": ("photos", ingest.Recipe([CROP, T.TrivialAugmentWide()])),
    "named views": (
        "photos",
        ingest.Recipe([T.Resize(64), T.Views([[CROP]] * 2, small=SMALL_VIEWS)]),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_recipe_runs_wholly_in_the_back_end_and_conforms(sources, on, case, caplog):
    kind, recipe = CASES[case]
    (found, share), (expected, none) = (loaded(sources[kind], recipe, *at) for at in (on, ()))
    assert (share, none) == (1, 0) and "on the host" not in caplog.text
    assert [*found] == [*expected]
    for name, values in expected.items():
        assert (found[name].shape, found[name].dtype) == (values.shape, values.dtype)
        error = np.abs(found[name] - values.astype(float)).reshape(len(values), -1).mean(1).max()
        assert error <= (0 if name not in ("image", "small") else 1e-5 if kind == "volumes" else 2)


@pytest.mark.parametrize("case", CASES)
def test_a_recipe_neither_mixes_devices_nor_waits(sources, case):
    kind, recipe = CASES[case]
    pieces = on_a_fake_card(DevicePlan(planned(sources[kind], recipe, ["torch"]), "image"))
    assert sum(len(rows) for rows, arrays in pieces if arrays.is_cuda) == len(sources[kind])


def invert(sample, rng):
    return {"image": 255 - sample["image"]}


def test_a_map_lowers_the_share_with_one_warning(val, on, caplog):
    recipe = ingest.Recipe([CROP, T.RandomApply([T.Map(invert)])])
    pool = ingest.Pool(on[0], device=on[1].partition(":")[0], workers=0)
    with ingest.Loader(val, recipe, batch_size=5, shuffle=False, pool=pool) as loader:
        found = np.concatenate([batch["image"] for batch in loader])
    expected, plain = (np.array(render(val, r), float) for r in (recipe, ingest.Recipe([CROP])))
    assert np.abs(found - expected).mean((1, 2, 3)).max() < 2
    assert 0 < loader.stats()["device_share"] == (expected == plain).all((1, 2, 3)).mean() < 1
    (warning,) = (r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert warning.startswith("Map runs on the host")


def test_views_that_end_unlike_are_refused(val, on):
    recipe = ingest.Recipe([T.Views([[CROP], [T.RandomApply([T.CenterCrop(9)]), T.Resize(48)]])])
    with pytest.raises(ingest.ConfigError, match="the views of 'image' must end alike"):
        render(val, recipe, range(4), on=on)


def test_odd_files_conform(data, on):
    odd = ingest.open(data / "odd")
    refused = ("12.jpg", "hpredict_cmyk.tiff", "rgb32f_bw.tiff")
    refused += tuple(f"16bit.{kind}.tif" for kind in ("cropped", "MM.cropped", "deflate"))
    odd = odd.select(i for i in range(len(odd)) if not odd.name(i).endswith(refused))
    recipe = uint8(R.imagenet(size=64))
    (found, share), (expected, _) = loaded(odd, recipe, *on), loaded(odd, recipe)
    error = np.abs(found["image"] - expected["image"].astype(float)).mean((1, 2, 3))
    assert share == 1 and error.max() < 2, odd.name(int(found["index"][error.argmax()]))


def test_photographs_conform_at_full_size_and_do_not_depend_on_their_batch(val, on):
    assert errors(val, TRAINING, on).max() < 2
    together = render(val, TRAINING, on=on)
    for ids in ([7], [29, 3, 7]):
        assert np.array_equal(render(val, TRAINING, ids, on=on), [together[i] for i in ids])


def test_erasing_and_mixing_on_the_device_equal_the_hosts(val, on):
    last = [T.RandomErasing(0.7, value="random"), T.RandomErasing(), T.CutMix(), T.MixUp()]
    recipe = ingest.Recipe([*ingest.recipes.imagenet(size=48).steps, *last])
    raw = raw_batch(val, recipe, range(7), size=9)
    found = pipeline_of(val, recipe).finisher(TorchLibrary(torch.device(on[1])))(raw)
    expected = pipeline_of(val, recipe).finisher()(raw)
    assert np.allclose(found["image"].cpu(), expected["image"], atol=1e-5)
    assert np.array_equal(found["label"], expected["label"])


@pytest.mark.parametrize("decodes", [True, False], ids=["decoded there", "sent there"])
def test_handover_joins_device_rows_host_rows_and_fillers(data, on, decodes):
    odd = ingest.open(data / "odd")
    names = ("hopper_gray.jpg", "cymk.jpg", "monkey12.jpg", "testorig.jpg", "hopper.bmp")
    source = odd.select(next(i for i in range(len(odd)) if odd.name(i).endswith(n)) for n in names)
    recipe = R.imagenet(size=32)
    pipeline, block = pipeline_of(source, recipe, on), planned(source, recipe, on)
    if decodes:
        opened = decode_for_trainer(pipeline, block)
    else:
        opened = send_to_trainer(pipeline, on[1], pipeline.decode(block))
    raw = pipeline.collate(Rows(opened, range(5)), 6, source.name)
    assert raw.fields["image"].device == torch.device(on[1])
    images = (
        pipeline_of(source, recipe).finisher(TorchLibrary(torch.device(on[1])))(raw)["image"].cpu()
    )
    assert np.array_equal(images[:5], render(source, recipe, [0, 1, 0, 3, 4], on=on))
    assert not images[5].any() and raw.index.tolist() == [0, 1, -1, 3, 4, -1]


def test_a_plan_can_be_cut_into_smaller_blocks(sources):
    kind, recipe = CASES["randaugment"]
    pipeline = pipeline_of(sources[kind], recipe, on := ("torch", "cpu"))
    block = planned(sources[kind], recipe, on)
    tables = block, block.slice(4, 3)
    whole, part = (pipeline.open(pipeline.decode(table)).columns["image"] for table in tables)
    assert np.array_equal(part.take(range(3)), whole.take(range(4, 7)))


@pytest.mark.parametrize(
    "recipe", [R.imagenet(size=8), R.simclr(size=8)], ids=["imagenet", "simclr"]
)
def test_the_number_of_kernels_does_not_grow_with_the_batch(source, recipe):
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **(kwargs or {}))

    def calls(count):
        with Count() as counter:
            batch_of(source, recipe, np.arange(count) % 100, on=("torch", "cpu"))
        return counter.calls

    # Among more samples, more of the orders of colour steps occur.
    assert 0 < calls(250) <= 1.2 * calls(50)
