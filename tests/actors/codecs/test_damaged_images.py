"""What a strict decoder refuses is a bad sample, whichever crop is drawn."""

import io
import shutil

import numpy as np
import pytest
import simplejpeg
import tifffile
from PIL import Image

import ingest
from actors import blocks
from actors.blocks.failures import BadSample
from actors.codecs import Jpeg, open_picture
from actors.codecs.transcode import rewrite
from actors.core import library, regions
from actors.operations import Crop
from ingest import transforms as T
from ingest.pipeline.tickets import CheckedSamples
from tests.support.chains import block_of, worker_of
from tests.support.helpers import decode_bytes, pipeline_of

CORNER = Crop(0, 0, 16, 16)
SMALL_CROP = [T.RandomResizedCrop(8, scale=(0.05, 0.1))]


@pytest.fixture
def photo(data):
    with Image.open(min(data.glob("imagenet/val/*/*"))) as image:
        return Image.fromarray(np.array(image.convert("RGB").resize((288, 208))))  # no metadata


@pytest.fixture(params=["1", "0"], ids=["core", "library"])
def either_decoder(request, monkeypatch):
    monkeypatch.setenv(library.VARIABLE, request.param)


def saved(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def with_lost_sectors(file, size=512):
    for at in np.linspace(1000, len(file) - 1500, 8, dtype=int):
        yield file[:at] + bytes(size) + file[at + size :]


def is_refused(decode, file, error=Exception):
    try:
        decode(file)
    except error:
        return True
    return False


def refused_by_libjpeg(file):
    damaged = with_lost_sectors(file, 500)  # less than a sector, so only the walk can find it
    refused = [one for one in damaged if is_refused(simplejpeg.decode_jpeg, one, ValueError)]
    assert len(refused) > 3
    return refused


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"subsampling": 0, "optimize": True}),
        ("RGB", {"progressive": True}),
        ("RGB", {"restart_marker_blocks": 2}),
        ("RGB", {"restart_marker_blocks": 7}),
        ("RGB", {"restart_marker_rows": 4}),
        ("L", {}),
        ("CMYK", {}),
    ],
)
def test_a_jpeg_with_a_lost_sector(photo, either_decoder, mode, options):
    recipes = [ingest.Recipe(SMALL_CROP, **o) for o in ({}, {"reduced_decode": True})]
    recipes.append(ingest.Recipe(SMALL_CROP, pixels="stored"))
    for key, file in enumerate(
        refused_by_libjpeg(saved(photo.convert(mode), quality=90, **options))
    ):
        for recipe in recipes:
            with pytest.raises(ingest.SampleError, match=r"Corrupt JPEG data|all zeros"):
                decode_bytes(file, recipe, key)


def test_a_lost_sector_is_found_even_if_libjpeg_takes_it(data):
    files = [path.read_bytes() for path in sorted(data.glob("imagenet/val/*/*"))]
    damaged = [f[: len(f) // 2] + bytes(512) + f[len(f) // 2 + 512 :] for f in files]
    assert not all(is_refused(simplejpeg.decode_jpeg, file) for file in damaged)
    assert all(is_refused(decode_bytes, file, ingest.SampleError) for file in damaged)


def test_zeros_that_are_a_flat_area_or_padding_pass(photo, either_decoder):
    flat, plain = saved(Image.new("RGB", (900, 900), "white"), optimize=True), saved(photo)
    for file in (flat, plain + bytes(2000), plain[:-2] + bytes(2000) + plain[-2:]):
        assert bytes(512) in file
        assert np.array_equal(decode_bytes(file), Image.open(io.BytesIO(file)))


def test_a_batch_back_end_refuses_what_the_cpu_one_does(photo, on):
    sound = [saved(photo, quality=90, progressive=progressive) for progressive in (False, True)]
    block = block_of([*sound, *refused_by_libjpeg(sound[0]), *refused_by_libjpeg(sound[1])])
    decoded = worker_of(block, lambda key, canvas: iter([CORNER]), on)(block)
    assert decoded[blocks.FAILURE].is_valid().to_pylist() == [False] * 2 + [True] * (len(block) - 2)


@pytest.mark.slow
def test_a_batch_back_end_checks_a_sound_file_once_and_a_bad_one_always(
    photo, tmp_path, monkeypatch, shared_ray
):
    sound = saved(photo, quality=90)
    for number, file in enumerate([refused_by_libjpeg(sound)[-1], sound, sound, sound]):
        (tmp_path / f"{number}.jpg").write_bytes(file)
    marked, mark = [], CheckedSamples.marked_in
    monkeypatch.setattr(
        CheckedSamples, "marked_in", lambda *a: marked.append(mark(*a)) or marked[-1]
    )
    source, recipe = ingest.open(tmp_path), ingest.Recipe(SMALL_CROP)
    pool = ingest.Pool("torch", device="cpu", placement="trainer")
    with ingest.Loader(source, recipe, batch_size=4, max_errors=1, pool=pool) as loader:
        for _ in range(200):
            (batch,) = loader
            assert sorted(batch["index"][batch["mask"]].tolist()) == [1, 2, 3]
    checked = []
    monkeypatch.setattr(Jpeg, "check", lambda jpeg: checked.append(bytes(jpeg.data)))
    pipeline_of(source, recipe, ("torch", "cpu")).plan(marked[-1])
    assert checked and sound not in checked


def test_a_harmless_warning_does_not_hide_damage(photo, either_decoder):
    for file in refused_by_libjpeg(saved(photo, quality=90)):
        scan = file.index(b"\xff\xda")
        for odd in (file[:scan] + b"\0\0" + file[scan:], file[:-2] + bytes(40) + file[-2:]):
            with pytest.raises(BadSample):
                open_picture(odd, exif=True).decode(CORNER)


def test_subsampling_that_only_pillow_decodes(data):
    file = (data / "odd/jpeg/fox410.jpg").read_bytes()
    assert regions.check(file) is regions.Status.OK
    with pytest.raises(BadSample, match="does not fit its header"):
        open_picture(file[:-5000] + file[-2:], exif=True).decode(CORNER)


@pytest.mark.skipif(not shutil.which("jpegtran"), reason="needs jpegtran")
def test_packing_checks_a_jpeg_once_and_later_damage_is_still_found(photo, either_decoder):
    file, jpegtran = saved(photo, quality=90), shutil.which("jpegtran")
    tiled, _ = rewrite(file, None, jpegtran, None)
    assert open_picture(tiled, exif=True).is_checked
    for damaged in refused_by_libjpeg(tiled):
        with pytest.raises(BadSample):
            open_picture(damaged, exif=True).decode(CORNER)
    for damaged in refused_by_libjpeg(file):
        for files in ((damaged, None), (file, damaged)):
            for tool in (jpegtran, None):
                with pytest.raises(BadSample):
                    rewrite(*files, tool, None)


@pytest.mark.parametrize("compression", ["tiff_adobe_deflate", "tiff_lzw", "packbits", "jpeg"])
def test_a_tiff_with_a_lost_sector(photo, compression):
    options = {"quality": 95} if compression == "jpeg" else {}
    file = saved(photo, "TIFF", compression=compression, **options)
    assert np.array_equal(decode_bytes(file), Image.open(io.BytesIO(file)))
    refused = [is_refused(decode_bytes, one, ingest.SampleError) for one in with_lost_sectors(file)]
    assert sum(refused) >= (5 if compression == "jpeg" else 8)  # JPEG has no checksum


@pytest.mark.parametrize("compression", ["zlib", "packbits"])
@pytest.mark.parametrize(
    "layout", [{"tile": (48, 64)}, {"rowsperstrip": 9}, {"planarconfig": "separate"}]
)
def test_sound_tiffs_of_every_layout_pass(photo, compression, layout):
    pixels = np.moveaxis(np.array(photo), 2, 0) if "planarconfig" in layout else np.array(photo)
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, photometric="rgb", compression=compression, **layout)
    assert np.array_equal(decode_bytes(file.getvalue()), photo)


@pytest.mark.parametrize("level", [0, 6])
def test_a_png_with_one_wrong_byte(photo, level):
    file = saved(photo, "PNG", compress_level=level)
    for at in range(len(file) - 60, len(file) - 12):
        with pytest.raises(ingest.SampleError):
            decode_bytes(file[:at] + bytes([file[at] ^ 1]) + file[at + 1 :])
