"""A block that is made at once equals the one that is made sample by sample."""

import io
from dataclasses import replace
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import ingest
from actors import blocks
from actors.blocks.failures import BadSample, Unreadable
from actors.codecs import read_jpeg_header
from actors.core import many
from actors.worker import on_host, whole_block
from ingest import transforms as T
from ingest.pipeline.pipeline import Pipeline
from tests.support.helpers import IMAGES

RECIPES = {
    "training": ingest.recipes.imagenet(size=24),
    "evaluation": ingest.recipes.imagenet(size=24, train=False),
    "short side": ingest.recipes.imagenet(size=24, train=False, keep_aspect=True),
    "without exif": ingest.recipes.imagenet(size=24, exif=False),
    "crops that seldom fit": ingest.Recipe([T.RandomResizedCrop((9, 20), (0.8, 1.3), (0.4, 3))]),
    "padding": ingest.Recipe([T.RandomVerticalFlip(0.3), T.CenterCrop((33, 41))]),
    "every colour": ingest.Recipe(
        [T.ColorJitter(0.5, 0.5, 0.5, 0.4), T.RandomResizedCrop(16, interpolation="bicubic")]
    ),
}


def jpeg(rng, **options):
    pixels = rng.integers(256, size=(*rng.integers(1, 70, 2), 3), dtype=np.uint8)
    exif, file = Image.Exif(), io.BytesIO()
    exif.endian = rng.choice(["<", ">"])
    exif[0x010F], exif[0x0112] = "maker", int(rng.choice([1, 1, *range(10)]))
    options |= {"exif": exif} if rng.random() < 0.5 else {}
    Image.fromarray(pixels).save(file, **{"format": "JPEG", **options})
    return file.getvalue()


def mutated(rng, data):
    changed = bytearray(data)
    for at in rng.integers(min(len(data), 260), size=rng.integers(1, 4)):
        changed[at] = rng.choice([0, 1, 0xFF, 0xC0, 0xDA, 0xDD, 0xE1, rng.integers(256)])
    return bytes(changed)


def assert_same_both_ways(recipe, files, seed=0):
    failures = [None] * len(files)
    failures[3] = blocks.describe(Unreadable("gone"))
    encoded = pa.table(
        {
            "image": blocks.column_of(files, pa.large_binary()),
            "index": np.arange(len(files)),
            blocks.KEY: np.random.default_rng(seed).integers(2**64, size=len(files), dtype="u8"),
            blocks.FAILURE: blocks.failure_column(failures),
        }
    )
    worker = Pipeline(recipe.bind(IMAGES)).worker
    expected, _ = replace(worker, draw_block=None).decode(encoded)
    with (
        mock.patch.object(on_host, "fill", side_effect=AssertionError),
        mock.patch.object(whole_block, "render", wraps=whole_block.render) as alone,
    ):
        made, _ = worker.decode(encoded)
    times = [blocks.SECONDS, blocks.READ_SECONDS]
    assert made.drop_columns(times).to_pylist() == expected.drop_columns(times).to_pylist()
    return alone.call_count


@pytest.mark.parametrize("name", RECIPES)
def test_good_odd_and_bad_files(name):
    rng = np.random.default_rng(seed := [*RECIPES].index(name))
    files = [jpeg(rng) for _ in range(120)]
    files += [jpeg(rng, progressive=True), jpeg(rng, format="PNG"), b"", files[0][:-40]]
    files += [jpeg(rng, restart_marker_blocks=2), *(mutated(rng, file) for file in files[:20])]
    alone = assert_same_both_ways(RECIPES[name], [*rng.permutation(np.array(files, object))], seed)
    assert alone < (130 if name == "padding" else 40)


def test_real_files(data):
    paths = [*(data / "odd").glob("[je][px][ei][gf]/*"), *(data / "imagenet/val").glob("*/*")]
    files = [path.read_bytes() for path in sorted(paths) if path.stat().st_size < 150_000]
    assert assert_same_both_ways(RECIPES["training"], files) < len(files) - 20


def test_a_subclass_draws_for_itself():
    class Own(T.RandomHorizontalFlip):
        pass

    assert ingest.Recipe([T.CenterCrop(4), T.RandomHorizontalFlip()]).bind(IMAGES).draw_block
    assert not ingest.Recipe([T.CenterCrop(4), Own()]).bind(IMAGES).draw_block


def test_the_core_reads_a_header_as_python_does_or_not_at_all():
    rng = np.random.default_rng(0)
    sound = [jpeg(rng, restart_marker_blocks=n % 2, quality=100) for n in range(30)]
    files = [mutated(rng, file) for file in sound for _ in range(100)]
    files += [file[:700] + bytes(512) + file[700:] for file in sound]
    column = blocks.BytesReader(blocks.column_of(files, pa.large_binary()))
    found = many.jpeg_sizes(column.data, column.offsets, exif=True).T.tolist()
    answered = [(file, size) for file, size in zip(files, found, strict=True) if size[0]]
    assert len(answered) > 1000
    for file, size in answered:
        try:
            header = read_jpeg_header(file, exif=True)
        except BadSample as failure:
            pytest.fail(f"the core takes a file of which Python says: {failure}")
        tiled_at = header.scan_header_at if header.restart_interval else 0
        assert [header.height, header.width, tiled_at, header.orientation] == [*size, 1]
