"""Sizes from a dataset's columns, or else from its headers."""

import io
import json
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

import ingest
from actors.kinds import Settings
from ingest.sources import image_sizes
from tests.support.buckets import serving
from tests.support.helpers import epoch_of, ranks

COUNT, TRIED = 40, 8
SIZES = [(20 + 9 * (n % 7), 50 - 3 * (n % 5)) for n in range(COUNT)]


def jpeg(height, width, orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.new("RGB", (width, height)).save(file, "JPEG", exif=exif)
    return file.getvalue()


def beside(folder, images):
    for n, image in enumerate(images):
        (folder / f"{n:02}.jpg").write_bytes(image)
    return [f"{n:02}.jpg" for n in range(COUNT)]


def parquet(folder, images, stated):
    heights, widths = zip(*stated, strict=True)
    table = pa.table({"image": images, "Width": widths, "Height": heights})
    pq.write_table(table, folder / "0.parquet", row_group_size=4)


def csv(folder, images, stated):
    rows = (
        f"{name}, {w},{h},a" for name, (h, w) in zip(beside(folder, images), stated, strict=True)
    )
    (folder / "metadata.csv").write_text("\n".join(["file_name,width,height,text", *rows]))


def coco(folder, images, stated, kind="captions"):
    for name in ("annotations", "train2017"):
        (folder / name).mkdir()
    names = beside(folder / "train2017", images)
    listed = [
        {"id": n, "file_name": names[n], "height": h, "width": w} for n, (h, w) in enumerate(stated)
    ]
    note = {"caption": "a"} if kind == "captions" else {"bbox": [1, 1, 5, 5], "category_id": 1}
    notes = [{"id": n, "image_id": n, **note} for n in range(COUNT)]
    content = {"images": listed[::-1], "annotations": notes, "categories": [{"id": 1, "name": "a"}]}
    (folder / f"annotations/{kind}_train2017.json").write_text(json.dumps(content))


def coco_objects(folder, images, stated):
    coco(folder, images, stated, "instances")


def img2dataset(folder, images, stated):
    for shard, rows in enumerate([range(25), range(25, COUNT)]):
        with tarfile.open(folder / f"{shard:05}.tar", "w") as tar:
            for n in rows:
                for ending, data in (("jpg", images[n]), ("txt", b"a")):
                    (member := tarfile.TarInfo(f"{n:09}.{ending}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        listed = [{"key": f"{n:09}", "height": stated[n][0], "width": stated[n][1]} for n in rows]
        failed = {"key": f"9{shard}", "height": None, "width": None}
        pq.write_table(
            pa.Table.from_pylist([failed, *listed[::-1]]), folder / f"{shard:05}.parquet"
        )


@pytest.fixture
def headers_read(monkeypatch):
    counts, read = [], image_sizes._sizes_in
    monkeypatch.setattr(image_sizes, "_TRIED_SAMPLES", TRIED)
    monkeypatch.setattr(image_sizes, "_PROBED_FILES", 0)
    monkeypatch.setattr(image_sizes, "_sizes_in", lambda *a: counts.append(len(a[-1])) or read(*a))
    return counts


def sizes_of(source, **settings):
    found = image_sizes.image_sizes(source.catalog, Settings(**settings))
    return [*map(tuple, found.tolist())]


@pytest.mark.parametrize("write", [parquet, csv, coco, coco_objects, img2dataset])
@pytest.mark.parametrize("case", ["true", "before resizing", "before turning", "before cropping"])
def test_columns_are_used_only_if_they_give_the_upright_shapes(tmp_path, headers_read, write, case):
    stated = {
        "true": SIZES,
        "before resizing": [(10 * h + 3, 10 * w) for h, w in SIZES],
        "before turning": [(w, h) for h, w in SIZES],
        "before cropping": [(h, w + 9) for h, w in SIZES],
    }[case]
    write(tmp_path, [jpeg(w, h, 6) if "turning" in case else jpeg(h, w) for h, w in SIZES], stated)
    source = pickle.loads(pickle.dumps(ingest.open(tmp_path)))
    is_usable = case in ("true", "before resizing")
    assert sizes_of(source) == (stated if is_usable else SIZES)
    assert sum(headers_read) == TRIED + COUNT * (not is_usable)
    assert sizes_of(source.select(range(COUNT)[::-2])) == sizes_of(source)[::-2]


@pytest.mark.parametrize("cell", ["", "unknown", "0", "12.5", "1e99"])
def test_a_cell_without_a_size_leads_to_the_headers(tmp_path, headers_read, cell):
    csv(tmp_path, [jpeg(*size) for size in SIZES], [*SIZES[:-1], (cell, 7)])
    assert sizes_of(ingest.open(tmp_path)) == SIZES


def test_headers_are_read_once_until_a_file_changes(tmp_path, headers_read):
    beside(tmp_path, [jpeg(*size, orientation=8) for size in SIZES])
    turned = [size[::-1] for size in SIZES]
    assert sizes_of(ingest.open(tmp_path)) == turned == sizes_of(ingest.open(tmp_path))
    assert sum(headers_read) == COUNT
    assert sizes_of(ingest.open(tmp_path), exif=False) == SIZES
    (tmp_path / "00.jpg").write_bytes(jpeg(300, 7))
    assert sizes_of(ingest.open(tmp_path)) == [(300, 7), *turned[1:]]


def test_of_a_jpeg_only_the_start_is_read(tmp_path, monkeypatch):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(500, 700, 3), dtype="u1"))
    noise.save(tmp_path / "a.jpg", quality=95)
    noise.save(tmp_path / "b.jpg", icc_profile=bytes(200_000))
    noise.crop((0, 0, 9, 8)).save(tmp_path / "c.png")
    (tmp_path / "d.jpg").write_bytes(jpeg(30, 20, orientation=6))
    (tmp_path / "e.jpg").write_bytes(b"\xff\xd8\xff")
    whole, read = [], image_sizes._sizes_in
    monkeypatch.setattr(image_sizes, "_sizes_in", lambda *a: whole.append(len(a[-1])) or read(*a))
    assert sizes_of(ingest.open(tmp_path)) == [(500, 700), (500, 700), (8, 9), (20, 30), (0, 0)]
    assert whole == [3]


def test_a_manifests_missing_file_is_named(tmp_path):
    csv(tmp_path, [jpeg(*size) for size in SIZES], SIZES)
    source = ingest.open(tmp_path)
    (tmp_path / "03.jpg").unlink()
    options = {"batch_size": 1, "buckets": [(8, 8)]}
    with pytest.raises(ingest.IngestError, match=r"03\.jpg"):
        [*ingest.Loader(source, ingest.recipes.text_to_image(), **options)]


def test_every_odd_file_has_the_size_that_it_decodes_to(data):
    source = ingest.open(data / "odd", label=False, allow_incomplete=True)
    sizes, compared = sizes_of(source), 0
    for sample, size in enumerate(sizes):
        if size[0] and not source.name(sample).endswith((".tif", ".tiff")):
            with Image.open(source.name(sample)) as image:
                assert size == ImageOps.exif_transpose(image).size[::-1], source.name(sample)
            compared += 1
    assert compared > 180


@pytest.mark.slow
def test_shards_in_a_bucket_give_the_same_steps_as_on_disk(written, monkeypatch):
    recipe = ingest.recipes.text_to_image()
    options = {"batch_size": 3, "buckets": ingest.buckets(32, 8), "last": "short"}
    with serving() as bucket:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        for name in ("tar", "parquet"):
            streams = []
            for location in (bucket.upload(written(name), name), written(name)):
                with ranks(2, ingest.open(location), recipe, **options) as loaders:
                    streams.append(epoch_of(loaders))
            assert streams[0] == streams[1]
            assert np.array_equal(sorted(sample for sample, _ in streams[0]), range(100))
