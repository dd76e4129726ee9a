"""The conformance matrix: operation × back end × device, against the `cpu` back end. No Ray."""

import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import IMAGES, batch_of, bound, drawn, raw_batch, render

import ingest
from actors import operations as op
from actors.backends import BATCH_BACKENDS, cpu
from actors.backends.batching import Batcher
from actors.failures import BackendBroken
from ingest import transforms as T
from ingest.batches.assembly import Rows, assemble
from ingest.batches.handover import decode_for_trainer
from ingest.batches.torch import TorchLibrary
from ingest.order.stream import Stream
from ingest.pool import installed_backends
from ingest.recipes import contrastive
from ingest.recipes.probing import suits_a_gpu
from ingest.runtime.tickets import TicketWriter


@pytest.fixture(params=[(b, d) for b in BATCH_BACKENDS for d in ("cpu", "cuda:0")], ids="-".join)
def on(request):
    backend, device = request.param
    if backend not in installed_backends():
        pytest.skip(f"{backend} is not installed")
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def val(data):
    return ingest.open(data / "imagenet", split="val")


def uint8(recipe):
    return ingest.Recipe(recipe.bind(IMAGES).in_worker, layout="channels_last")


def encoded(source):
    tickets = TicketWriter(source.catalog, Stream(len(source), 0, shuffle=False))
    return source.catalog.reader()(tickets(np.arange(len(source))))


def errors(source, recipe, on):
    pairs = zip(render(source, recipe, on=on), render(source, recipe), strict=True)
    return np.array([np.abs(found - expected.astype(float)).mean() for found, expected in pairs])


def invert(sample, rng):
    return {"image": 255 - sample["image"][rng.integers(9) :]}


SHRINK = T.Resize((96, 128), antialias=False)
TRAINING = uint8(ingest.recipes.imagenet())
# Each case, and the back ends that run all of it on the device.
CASES = {
    "decode": ([], "dali torch"),
    "crop": ([T.CenterCrop((90, 71)), T.CenterCrop(51)], "dali torch"),
    "pad": ([SHRINK, T.CenterCrop(140)], ""),
    "shrink": ([SHRINK], "dali torch"),
    "enlarge": ([T.CenterCrop(40), T.Resize((97, 131), antialias=False)], "dali torch"),
    "antialias": ([T.RandomResizedCrop(64)], "dali"),
    "bicubic": ([T.Resize((64, 64), "bicubic")], ""),
    "nearest": ([T.Resize((64, 64), "nearest")], ""),
    "flips": (
        [SHRINK, T.CenterCrop(77), T.RandomHorizontalFlip(), T.RandomVerticalFlip()],
        "dali torch",
    ),
    "flip, then crop": ([SHRINK, T.RandomHorizontalFlip(1), T.CenterCrop(77)], ""),
    "brightness": ([SHRINK, T.ColorJitter(brightness=0.8)], "dali torch"),
    "contrast": ([SHRINK, T.ColorJitter(contrast=0.8)], "dali torch"),
    "saturation": ([SHRINK, T.ColorJitter(saturation=0.8)], "dali torch"),
    "hue": ([SHRINK, T.ColorJitter(hue=0.3)], ""),
    "six colour steps": ([SHRINK, *[T.ColorJitter(0.2, 0.2, 0.2)] * 2], ""),
    "map": ([SHRINK, T.Map(invert), T.RandomResizedCrop(32)], ""),
    "rotation": ([SHRINK, T.RandomRotation(30, "bilinear")], ""),
    "affine": ([SHRINK, T.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10)], ""),
    "mirrored border": ([SHRINK, T.Pad(9, padding_mode="reflect")], ""),
    "solarise": ([SHRINK, T.RandomSolarize(128, p=1)], ""),
    "posterise": ([SHRINK, T.RandomPosterize(6, p=1)], ""),
    "autocontrast": ([SHRINK, T.RandomAutocontrast(1)], ""),
    "histograms": ([SHRINK, T.RandomEqualize(1)], ""),
    "sharpness": ([SHRINK, T.RandomAdjustSharpness(1.8, p=1)], ""),
    "one channel": ([SHRINK, T.Grayscale()], ""),
    "erasing": ([SHRINK, T.RandomErasing(1, value="random")], ""),
    "randaugment": ([SHRINK, T.RandAugment()], ""),
    "trivialaugment": ([SHRINK, T.TrivialAugmentWide()], ""),
    "deformation": ([SHRINK, contrastive.ElasticDeformation()], ""),
    "blur": ([SHRINK, T.GaussianBlur(9)], ""),
    "grey": ([SHRINK, T.RandomGrayscale(1)], ""),
    "equalisation": ([SHRINK, contrastive.EqualizeGrey()], ""),
    "colour distortion": ([SHRINK, contrastive.ColourDistortion(0.4, 0.4, 0.4, 0.1)], ""),
    "views": ([SHRINK, T.Views([[T.RandomCrop(50)]] * 2)], ""),
    "simclr": (uint8(ingest.recipes.simclr(size=64)).steps, ""),
    "spade": (uint8(ingest.recipes.spade(image_shape=64)).steps, ""),
    "imagenet training": (TRAINING.steps, "dali torch"),
    "imagenet evaluation": (uint8(ingest.recipes.imagenet(train=False)).steps, "dali torch"),
    "keep_aspect": (uint8(ingest.recipes.imagenet(train=False, keep_aspect=True)).steps, "dali"),
}


@pytest.mark.parametrize("case", CASES)
def test_conformance(val, on, case):
    steps, on_device = CASES[case]
    recipe = ingest.Recipe(steps)
    assert errors(val, recipe, on).max() < 2
    # Agreement would mean nothing if the host had done the work.
    _, kept = bound(recipe, val).worker(*on).decode(encoded(val), keep_on_device=True)
    assert sum(len(rows) for rows, _ in kept) == (len(val) if on[0] in on_device else 0)
    assert suits_a_gpu(bound(recipe, val), antialiases=on[0] == "dali") == (on[0] in on_device)


@pytest.mark.parametrize(
    "steps", [TRAINING.steps, ingest.recipes.ade20k(final_size=96).bind(IMAGES).in_worker]
)
def test_label_maps_are_equal(data, on, steps):
    source, recipe = ingest.open(data / "ade20k", split="train"), ingest.Recipe(steps)
    found, expected = batch_of(source, recipe, on=on), batch_of(source, recipe)
    assert np.array_equal(found["label"], expected["label"])
    assert np.abs(found["image"] - expected["image"].astype(float)).mean((1, 2, 3)).max() < 2


def test_the_matrix_covers_every_operation():
    recipes = [ingest.Recipe(steps) for steps, _ in CASES.values()]
    found = {type(o) for recipe in recipes for o in drawn(recipe, 1, 100, 100)}
    on_images = {kind for kind in cpu.KERNELS if kind.__module__ != op.Window.__module__}
    assert found == {*on_images, op.UserFunction, op.Fork}


@pytest.mark.parametrize("train", [True, False])
def test_photographs_and_odd_files_conform(data, on, train):
    odd = ingest.open(data / "odd")
    refused = ("12.jpg", "hpredict_cmyk.tiff", "rgb32f_bw.tiff")
    odd = odd.select(i for i in range(len(odd)) if not odd.name(i).endswith(refused))
    recipe = uint8(ingest.recipes.imagenet(train=train))
    for source in (odd, ingest.open(data / "imagenet", split="train")):
        found = errors(source, recipe, on)
        assert found.max() < 2, source.name(int(found.argmax()))


def test_erasing_and_mixing_on_the_device_equal_the_hosts(val, on):
    last = [T.RandomErasing(0.7, value="random"), T.RandomErasing(), T.CutMix(), T.MixUp()]
    recipe = ingest.Recipe([*ingest.recipes.imagenet(size=48).steps, *last])
    raw = raw_batch(val, recipe, range(7), size=9)
    found = bound(recipe, val).finisher(TorchLibrary(torch.device(on[1])))(raw)
    expected = bound(recipe, val).finisher()(raw)
    assert np.allclose(found["image"].cpu(), expected["image"], atol=1e-5)
    assert np.array_equal(found["label"], expected["label"])


def test_a_sample_does_not_depend_on_its_batch(val, on):
    together = render(val, TRAINING, on=on)
    for ids in ([7], [29, 3, 7], range(10, 21)):
        assert np.array_equal(render(val, TRAINING, ids, on=on), [together[i] for i in ids])


def test_a_corrupt_file_fails_alone_and_leaves_the_back_end_working(data, on, tmp_path):
    folder = shutil.copytree(data / "imagenet/val/dog", tmp_path / "dog")
    jpeg = bytearray(next(folder.iterdir()).read_bytes())
    (folder / "0_cut.jpg").write_bytes(jpeg[: len(jpeg) // 2])
    # A sound outline, but a scan that names tables that do not exist: only a decoder notices.
    jpeg[jpeg.rindex(b"\xff\xda") + 6] = 0xEE
    (folder / "1_tables.jpg").write_bytes(jpeg)
    source = ingest.open(folder)
    good = range(2, len(source))
    block = decode_for_trainer(bound(TRAINING, source).worker(*on), encoded(source))
    assert {row: failure["kind"] for row, failure in block.failures.items()} == {
        0: "sample",
        1: "sample",
    }
    assert np.array_equal(
        block.columns["image"].take(good).cpu(), render(source, TRAINING, good, on=on)
    )


def test_handover_joins_device_rows_host_rows_and_fillers(data, on):
    odd = ingest.open(data / "odd")
    names = ("hopper_gray.jpg", "cymk.jpg", "monkey12.jpg", "testorig.jpg", "hopper.bmp")
    source = odd.select(next(i for i in range(len(odd)) if odd.name(i).endswith(n)) for n in names)
    recipe = ingest.recipes.imagenet(size=32)
    block = decode_for_trainer(bound(recipe, source).worker(*on), encoded(source))
    raw = assemble(Rows(block, range(5)), 6, source.name)
    assert raw.fields["image"].device == torch.device(on[1])
    images = bound(recipe, source).finisher(TorchLibrary(torch.device(on[1])))(raw)["image"].cpu()
    assert np.array_equal(images[:5], render(source, recipe, [0, 1, 0, 3, 4], on=on))
    assert not images[5].any() and raw.index.tolist() == [0, 1, -1, 3, 4, -1]


def test_the_torch_back_end_launches_no_kernel_per_sample(val):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            # On the CPU alone, torchvision decodes file by file, and into strided memory.
            per_file = ("decode_jpeg", "clone", "view")
            self.calls += not any(name in str(function) for name in per_file)
            return function(*args, **(kwargs or {}))

    def calls(count):
        with Count() as counter:
            render(val, TRAINING, range(count), on=("torch", "cpu"))
        return counter.calls

    calls(1)  # starts the back end
    assert 0 < calls(3) == calls(30)


@pytest.mark.parametrize("backend", BATCH_BACKENDS)
def test_a_missing_device_is_an_error_unless_auto_chose_it(val, backend, caplog):
    with pytest.raises(BackendBroken, match=f"{backend} back end does not work on cuda:99"):
        Batcher(backend, "cuda:99")
    found = render(val, TRAINING, [0], on=(backend, "cuda:99", True))
    assert np.array_equal(found, render(val, TRAINING, [0])) and "CPU instead" in caplog.text


def test_the_trainer_can_fork_beside_a_decode_thread(val, on):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(render, val, TRAINING, [0], on=on).result()
        child = multiprocessing.get_context("fork").Process(target=int)
        child.start()
        child.join(30)
        child.kill()
        assert child.exitcode == 0
