"""`Loader(buckets=…)`, on files."""

import json
import math
import pickle
import re
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from PIL import Image, ImageOps

import ingest
from ingest import transforms as T
from ingest.sources.catalog import Chunk
from tests.support.helpers import SMALL, epoch_of, ids_of, ranks, write_photos
from tests.support.processes import BIN, REPOSITORY, run, started, wait_until
from tests.support.unreliable import free_port
from tests.support.videos import write_video
from tests.support.writers import write_parquet

SHAPES = [(16, 48), (24, 32), (32, 32), (32, 24), (48, 16)]
FIT = ingest.Recipe([T.FitBucket()])


def upright(path):
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def shape_for(image, shapes=SHAPES):
    return min(shapes, key=lambda s: abs(math.log(s[0] / s[1] * image.width / image.height)))


def real(batches):
    return [sample for sample in ids_of(batches) if sample >= 0]


@pytest.mark.parametrize("last", ["drop", "short", "pad"])
def test_all_ranks_have_each_steps_shape(source, last):
    seen = []
    with ranks(3, source, FIT, batch_size=4, buckets=SHAPES, last=last) as loaders:
        steps = [*zip(*loaders, strict=True)]
    for step in steps:
        (shape,) = {batch["image"].shape[2:] for batch in step}
        assert {shape_for(upright(source.name(sample))) for sample in real(step)} == {shape}
        assert last == "short" or all(len(batch["image"]) == 4 for batch in step)
        assert all((batch["label"][~batch["mask"]] < 0).all() for batch in step)
        seen += real(step)
    sizes = Counter(shape_for(upright(source.name(i))) for i in range(100)).values()
    assert min(sizes) < 12
    dropped = sum(size % 12 for size in sizes if size > 12) * (last == "drop")
    assert len(seen) == len({*seen}) == 100 - dropped
    assert {(len(one), one.stats()["dropped"]) for one in loaders} == {(len(steps), dropped)}


def test_every_executor_gives_the_same_stream_and_resumes_it(source, executor):
    options = {"global_batch_size": 6, "buckets": SHAPES}
    with ingest.Loader(source, FIT, pool=ingest.Pool(workers=0), **options) as alone:
        expected = epoch_of([alone])
        alone.set_epoch(0, step=3)
    with ranks(2, source, FIT, **options) as loaders:
        for loader in loaders:
            loader.load_state_dict(alone.state_dict())
        rest = epoch_of(loaders)
    assert rest == expected[-len(rest) :] and len(rest) >= len(expected) - 18


def test_a_look_and_a_resume_on_other_ranks_lose_nothing(source):
    with ingest.Loader(source, FIT, batch_size=7, buckets=SHAPES, last="short") as loader:
        next(iter(loader))
        seen = real(islice(loader, 5))
    larger = [(2 * height, 2 * width) for height, width in SHAPES]
    with ranks(2, source, FIT, batch_size=2, buckets=larger, last="short") as loaders:
        for other in loaders:
            other.load_state_dict(loader.state_dict())
        assert sorted(seen + [sample for sample, _ in epoch_of(loaders)]) == [*range(100)]
    with pytest.raises(ingest.ConfigError, match="had buckets, and this one has none"):
        ingest.Loader(source, SMALL, batch_size=7).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("train", [True, False])
def test_text_to_image_equals_pillow_at_the_corner_that_it_reports(data, train):
    names = sorted((data / "imagenet/val").glob("*/*"))[:10]
    names += sorted((data / "odd").glob("exif/Portrait_[368].jpg"))
    source, shapes = ingest.open([*map(str, names)]), ingest.buckets(128, 16)
    recipe, off_centre = ingest.recipes.text_to_image(train), 0
    with ingest.Loader(source, recipe, batch_size=3, buckets=shapes, last="short") as loader:
        rows = [{name: b[name][n] for name in b} for b in loader for n in range(len(b["index"]))]
    assert len(rows) == 13
    for row in rows:
        image = upright(source.name(row["index"]))
        assert row["original_size"].tolist() == [image.height, image.width]
        (height, width), (top, left) = shape_for(image, shapes), row["crop_corner"]
        scale = max(height / image.height, width / image.width)
        cover = image.resize([round(side * scale) for side in image.size], Image.BILINEAR)
        expected = np.asarray(cover)[top : top + height, left : left + width] / 127.5 - 1
        np.testing.assert_allclose(row["image"].transpose(1, 2, 0), expected, atol=1e-6)
        off_centre += (
            max(abs(cover.height - height - 2 * top), abs(cover.width - width - 2 * left)) > 1
        )
        assert np.array_equal(recipe(source[row["index"]], buckets=shapes)["image"], row["image"])
    assert bool(off_centre) == train


def test_a_mix_draws_the_same_samples_as_without_buckets(source, written):
    mixed = ingest.mix(
        [source.select(range(9)), ingest.open(written("parquet"), classes=source.classes)],
        weights=[1, 1],
    )
    options = {"batch_size": 3, "last": "short"}
    lengths = set()
    with (
        ingest.Loader(mixed, FIT, buckets=SHAPES, **options) as loader,
        ingest.Loader(mixed, SMALL, **options) as plain,
    ):
        for _ in range(4):
            steps, batches = len(loader), [*loader]
            assert len(batches) == steps and sorted(real(batches)) == sorted(real(plain))
            lengths.add(steps)
    assert len(lengths) > 1


def test_row_groups_are_loaded_once_although_rare_buckets_span_many(samples, tmp_path):
    folder = write_parquet(tmp_path / "set", samples * 4, per_group=10)
    source, loads = ingest.open(folder, shuffle_memory=300_000, lanes=1), []
    catalog = source.catalog
    assert catalog.chunk_bytes > 3 * 300_000
    catalog.chunks = [
        Chunk(c.size, lambda c=c: loads.append(c) or c.load()) for c in catalog.chunks
    ]
    with ingest.Loader(source, FIT, batch_size=8, buckets=SHAPES, last="short") as loader:
        loads.clear()
        batches = [*loader]
    assert sorted(real(batches)) == [*range(400)] and len(loads) < 2 * len(catalog.chunks)
    for batch in batches[::5]:
        alone = FIT(source[batch["index"][0]], buckets=SHAPES)
        assert np.array_equal(alone["image"], batch["image"][0])


def test_videos_lie_in_the_bucket_of_their_upright_shape(tmp_path):
    for n, sides in enumerate([(32, 96), (64, 64), (96, 32)] * 2):
        turn = (lambda stream: stream.set_display_rotation(90)) if n > 2 else None
        write_video(tmp_path / f"class/{n}.mp4", count=8, sides=sides, setup=turn)
    recipe = ingest.Recipe([T.UniformClips(2, clips=2), T.FitBucket()], train=False)
    batches = ingest.Loader(ingest.open(tmp_path), recipe, batch_size=4, buckets=SHAPES)
    assert {batch["video"].shape: sorted(batch["index"]) for batch in batches} == {
        (4, 3, 2, 16, 48): [0, 0, 5, 5],
        (4, 3, 2, 32, 32): [1, 1, 4, 4],
        (4, 3, 2, 48, 16): [2, 2, 3, 3],
    }


def test_label_maps_follow_the_fit(data):
    source = ingest.open(data / "ade20k", split="train")
    for batch in ingest.Loader(source, FIT, batch_size=2, buckets=SHAPES):
        assert batch["label"].shape[1:] == batch["image"].shape[2:]


@pytest.mark.parametrize("steps", [None, 7])
def test_a_copy_that_caches_balanced_row_groups_goes_on_alike(written, steps):
    source = ingest.balance(ingest.open(written("parquet")))
    options = {"batch_size": 8, "buckets": SHAPES, "steps_per_epoch": steps}
    loader = ingest.Loader(source, FIT, **options)
    caching = ingest.Loader(source, ingest.Recipe(FIT.steps, cache=True), **options)
    assert epoch_of([loader]) == epoch_of([caching])
    copy = pickle.loads(pickle.dumps(caching))
    for _ in range(2):
        assert epoch_of([loader]) == epoch_of([copy])


def test_a_bad_sample_is_raised_at_its_step_or_becomes_a_filler_of_its_shape(tmp_path):
    (write_photos(tmp_path, 8) / "class1/001.jpg").write_bytes(b"no image")
    source, options = ingest.open(tmp_path), {"batch_size": 1, "buckets": SHAPES}
    with pytest.raises(ingest.SampleError, match=r"001\.jpg"):
        [*ingest.Loader(source, FIT, **options)]
    batches = [*ingest.Loader(source, FIT, max_errors=1, **options)]
    assert [b["image"].shape for b in batches if not b["mask"].any()] == [(1, 3, 32, 32)]


@pytest.mark.slow
def test_the_torch_back_end_fits_the_same_crops(source):
    recipe, options = ingest.recipes.text_to_image(), {"batch_size": 16, "buckets": SHAPES}
    pool = ingest.Pool("torch", device="cpu", workers=0)
    theirs = ingest.Loader(source, recipe, pool=pool, **options)
    for one, other in zip(ingest.Loader(source, recipe, **options), theirs, strict=True):
        assert np.array_equal(one["crop_corner"], other["crop_corner"])
        assert np.abs(one["image"] - other["image"]).mean() < 2 / 127.5


@pytest.mark.slow
def test_tensorflow_resumes_within_an_epoch(source):
    loader = ingest.Loader(source, FIT, batch_size=8, buckets=SHAPES)
    expected = [*loader][3:]
    loader.set_epoch(0, step=3)
    dataset = loader.tensorflow()
    assert dataset.element_spec["image"].shape.as_list() == [8, 3, None, None]
    for one, other in zip(dataset.as_numpy_iterator(), expected, strict=True):
        assert np.array_equal(one["image"], other["image"])
    options = {"batch_size": 3, "buckets": SHAPES, "last": "short"}
    plain, theirs = (ingest.Loader(ingest.balance(source), FIT, **options) for _ in range(2))
    dataset = theirs.tensorflow()
    for _ in range(3):  # their lengths differ
        assert ids_of(dataset.as_numpy_iterator()) == ids_of(plain)


@pytest.mark.slow
def test_the_example_is_killed_on_two_ranks_and_resumes_on_three(data, tmp_path, local_workers):
    import torch

    checkpoint, epochs = tmp_path / "last.pt", 12

    def command(trainers):
        launcher = BIN / "torchrun", "--nproc-per-node", trainers, "--master-port", free_port()
        script = REPOSITORY / "examples/text_to_image.py", data / "coco", checkpoint
        return *launcher, "--master-addr", "127.0.0.1", *script, "--epochs", epochs

    def steps(output):
        found = re.findall(r"step (\d+) epoch (\d+) (\S+) loss (\S+) (\[.*\])", output)
        return [(int(n), int(e), shape, float(x), json.loads(ids)) for n, e, shape, x, ids in found]

    with started(*command(2)) as process:
        wait_until(lambda: checkpoint.exists() or process.poll() is not None)
        assert process.poll() is None, process.communicate()
    saved = torch.load(checkpoint)
    assert saved["loader"]["taken"], "it was not killed within an epoch"
    rows = [row for row in steps(process.communicate()[0]) if row[0] < saved["done"]]
    rows += steps(run(*command(3)).stdout)
    for epoch in range(epochs):
        assert sorted(i for row in rows if row[1] == epoch for i in row[4]) == [*range(16)]
    shapes = {(step, shape) for step, _, shape, _, _ in rows}
    assert len(shapes) == len(dict(shapes)) and len({*dict(shapes).values()}) > 2
    first, last = (sum(row[3] for row in rows if row[1] == epoch) for epoch in (1, epochs - 1))
    assert last < 0.8 * first


@pytest.mark.parametrize(
    ("recipe", "buckets", "message"),
    [
        (FIT, None, "FitBucket needs shapes"),
        (SMALL, SHAPES, "must bring each sample to its step's shape"),
        (ingest.Recipe([T.RandomApply([T.FitBucket()])]), SHAPES, "not inside another"),
        (FIT, 512, r"list of \(height, width\)"),
        (FIT, (512, 512), r"list of \(height, width\)"),
        (FIT, [], r"list of \(height, width\)"),
        (FIT, [(0, 8)], "at least 1"),
        (FIT, [(8, 8), (16, 16)], "same aspect ratio"),
        (FIT, [(8, n) for n in range(1, 300)], "can be 256 buckets"),
    ],
)
def test_mistakes_are_named(source, recipe, buckets, message):
    with pytest.raises(ingest.ConfigError, match=message):
        ingest.Loader(source, recipe, batch_size=4, buckets=buckets)
